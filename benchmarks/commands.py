"""Each command's seconds from the shell, beside `import torch`.

    python -m benchmarks.commands [--logs small large] [--json]

The logs are generated CSV files of clicks with a user, an item and a time. Half of their other
columns are ids, and half numbers. Each command runs once, after kernels have been compiled.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import print_json, print_table, seconds_of

LOGS = {"small": (2000, 8), "large": (10**6, 8), "wide": (20_000, 50), "wider": (20_000, 500)}
"""Rows, and other columns."""
_DATA = "data=file data.path=log.csv data.user=user data.item=item data.time=time device=cpu"
_RANKING = f"{_DATA} data.label=clicked"
_ONCE = "trainer.epochs=1 trainer.refit=false"
COMMANDS = {
    "inspect": "inspect log.csv data.label=clicked",
    "prepare": f"prepare {_RANKING}",
    "plan": f"plan {_RANKING}",
    "train, one epoch": f"train {_RANKING} {_ONCE} run_dir=run",
    "evaluate": "evaluate run",
    "compare": "compare run run",
    "explain": "explain run",
    "report": "report run",
    "export": "export run exported",
    "predict, a run": "predict run log.csv --output a.parquet",
    "predict, an export": "predict exported log.csv --output b.parquet",
    "train two_tower, one epoch": f"train {_RANKING} {_ONCE} model=two_tower run_dir=towers",
    "export two_tower": "export towers vectors",
    "recommend": "recommend vectors --output lists.parquet",
    "vectors": "vectors vectors item --output items.parquet",
}


def write_log(path: Path, rows: int, others: int) -> None:
    random, logits = np.random.default_rng(rows + others), np.zeros(rows)
    columns: dict[str, np.ndarray] = {}
    counts = {"user": rows // 20, "item": rows // 50}
    counts |= {f"kind_{it}": 5 * (1 + it % 7) ** 2 for it in range(others // 2)}
    for place, (name, count) in enumerate(counts.items()):
        ids = (count * random.random(rows) ** 2).astype(int)
        logits += random.normal(size=count)[ids] / (1 + place)
        columns[name] = np.char.add("x", ids.astype(str))
    columns |= {f"amount_{it}": random.lognormal(size=rows).round(2) for it in range(others // 2)}
    clicked, times = (logits + random.logistic(size=rows) > 1).astype(int), 7 * np.arange(rows)
    csv.write_csv(pa.table({"clicked": clicked, "time": 1_700_000_000 + times, **columns}), path)


def time_commands(rows: int, others: int, names: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "log.csv"), rows, others)
        environment = os.environ | {"RECSYS_CACHE_DIR": f"{folder}/cache"}

        def seconds(*arguments: str) -> float:
            def run() -> None:
                command = [sys.executable, *arguments]
                done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
                if done.returncode:
                    raise RuntimeError(done.stderr.decode())

            return seconds_of(run)

        found = {"import torch": seconds("-c", "import torch")}
        return found | {name: seconds("-m", "recsys", *COMMANDS[name].split()) for name in names}


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    flags.add_argument("--json", action="store_true", help="end with one line of JSON")
    given, names = flags.parse_args(), list(COMMANDS)
    time_commands(20_000, 8, [name for name in names if name.startswith("train")])
    found = {log: time_commands(*LOGS[log], names) for log in given.logs}
    rows = [{"command": it} | {log: found[log][it] for log in found} for it in found[given.logs[0]]]
    print_table("Seconds", rows)
    if given.json:
        print_json(found)


if __name__ == "__main__":
    main()
