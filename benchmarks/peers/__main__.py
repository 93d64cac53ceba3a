"""`experiment=small_log` beside FuxiCTR's DCNv2 and FinalNet, on the same rows of four logs.

Set RECSYS_DATA_DIR to the folder that holds the data sets, and give FuxiCTR an environment:

    python -m venv ../fuxictr && ../fuxictr/bin/pip install torch==2.13.0 fuxictr==2.3.10
    python -m benchmarks.peers ../fuxictr/bin/python --results peers
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.harness import print_json, print_table
from benchmarks.peers.click_logs import LOGS, settings_of, write_arrays

OURS, PEERS = "small_log", ("DCNv2", "FinalNet")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")

Result = dict[str, Any]


def result_of(command: list[str], kept: Path) -> Result:
    """The last line that a side prints. It runs only if no earlier call has kept that line."""
    if not kept.exists():
        done = subprocess.run(
            command, env=os.environ | _ONE_THREAD, stdout=subprocess.PIPE, text=True, check=True
        )
        kept.write_text(done.stdout.splitlines()[-1])
    return json.loads(kept.read_text())


def run_peer(
    python: str, name: str, arrays: Path, seeds: range, penalties: list[float]
) -> list[Result]:
    def one(penalty: float, seed: int) -> Result:
        script = Path(__file__).with_name("fuxictr_side.py")
        command = [python, *map(str, (script, arrays, name, penalty, seed))]
        return result_of(command, arrays / f"{name}-{penalty}-{seed}.json") | {"penalty": penalty}

    chosen = max(penalties, key=lambda penalty: one(penalty, 0)["valid"])
    return [one(chosen, seed) for seed in seeds]


def run_ours(settings: list[str], folder: Path, seeds: range) -> list[Result]:
    command = [sys.executable, "-m", "benchmarks.peers.our_side", f"experiment={OURS}", *settings]
    return [
        result_of([*command, "device=cpu", f"seed={s}"], folder / f"{OURS}-{s}.json") for s in seeds
    ]


def row_of(side: str, results: list[Result]) -> dict[str, Any]:
    row: dict[str, Any] = {"side": side, "penalty": str(results[0].get("penalty", ""))}
    for part in ("valid", "test"):
        values = [result[part] for result in results]
        row[f"{part} AUC"] = f"{mean(values):.4f} ± {stdev(values):.4f}"
    return row | {key: float(mean(r[key] for r in results)) for key in ("epochs", "seconds")}


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("python", help="the interpreter that has FuxiCTR")
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    flags.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    flags.add_argument(
        "--penalties",
        type=float,
        nargs="+",
        default=[0.05],
        help="the peers' L2 penalties on tables; of several, seed 0's validation AUC chooses",
    )
    flags.add_argument("--results", type=Path, help="keep results here, and reuse finished ones")
    flags.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = flags.parse_args()
    if options.seeds < 2:
        flags.error("--seeds must be 2 or more, to give a spread")
    seeds, found = range(options.seeds), {}
    with tempfile.TemporaryDirectory() as scratch:
        for log in options.logs:
            folder = (options.results or Path(scratch)).resolve() / log
            folder.mkdir(parents=True, exist_ok=True)
            settings = settings_of(log, folder)
            write_arrays(settings, folder)
            found[log] = {
                name: run_peer(options.python, name, folder, seeds, options.penalties)
                for name in PEERS
            }
            found[log][OURS] = run_ours(settings, folder, seeds)
            title = f"{log}: means over {len(seeds)} seeds; seconds of CPU time on one thread"
            print_table(title, [row_of(*side) for side in found[log].items()])
    if options.json:
        print_json(found)


if __name__ == "__main__":
    main()
