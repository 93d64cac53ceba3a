"""Each rank's peak memory, and the seconds, of the commands that search a large catalog.

    python -m benchmarks.training.large_catalog [--items 10000000] [--ranks 1 2] [SETTING ...]

In the generated log each item has one training example, a brand and a price. Training takes 5
steps, and then ranks all items for the held-out users of the validation and of the test split.
Anonymous memory is a rank's own. PSS adds its share of the mapped files, which can be paged out.
It runs on CPUs under Linux.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

_DATA = (
    "data=file data.path=train.parquet data.valid_path=valid.parquet data.test_path=test.parquet "
    "data.user=user data.item=item data.time=time data.min_count=1 data.counters=none "
    "data.joins=[{path:items.parquet,key:item}] model=two_tower device=cpu"
)
COMMANDS = {
    "train": "train {settings} trainer.max_steps=5 trainer.refit=false run_dir={run}",
    "evaluate": "evaluate {run}",
    "recommend": "recommend {run} --output {run}.parquet {users}",
    "export": "export {run} {run}-export",
}


def write_log(folder: Path, items: int, asking: int) -> None:
    random, ids = np.random.default_rng(0), np.arange(items)
    sides = {"brand": np.char.add("b", (ids % 97).astype("U2")), "price": random.random(items)}
    parquet.write_table(pa.table({"item": ids, **sides}), folder / "items.parquet")
    parts = {"train": (ids % max(items // 50, asking), random.permutation(items))}
    for name in ("valid", "test"):
        parts[name] = np.arange(asking), random.integers(items, size=asking)
    for place, (name, (user, item)) in enumerate(parts.items()):
        times = 1_700_000_000 + place * items + np.arange(len(user))
        log = pa.table({"user": user, "item": item, "time": times})
        parquet.write_table(log, folder / f"{name}.parquet")


def measure(folder: Path, ranks: int, command: str) -> None:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"RECSYS_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    anonymous: dict[int, int] = {}
    pss, turn, began = 0, 0, time.perf_counter()
    with (folder / "output.txt").open("w") as output:
        arguments = [sys.executable, *launcher, "-m", "recsys", *command.split()]
        job = psutil.Popen(arguments, cwd=folder, env=environment, stdout=output, stderr=output)
        while job.poll() is None:
            with suppress(psutil.Error):
                for rank in job.children():
                    info = rank.memory_info()
                    anonymous[rank.pid] = max(anonymous.get(rank.pid, 0), info.rss - info.shared)
                    # Finding the PSS walks through all pages.
                    pss = pss if turn % 20 else max(pss, rank.memory_full_info().pss)
            turn += 1
            time.sleep(0.05)
    if job.returncode:
        raise SystemExit((folder / "output.txt").read_text())
    each, seconds = [round(it / 1e9, 2) for it in anonymous.values()], time.perf_counter() - began
    print(
        f"{command.split()[0]:<10} ranks {ranks}  anonymous GB {each}  "
        f"largest PSS {pss / 1e9:.2f} GB  {seconds:.0f} s",
        flush=True,
    )


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--items", type=int, default=10**6)
    flags.add_argument("--users", type=int, default=256, help="who are searched for")
    flags.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    flags.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    flags.add_argument("settings", nargs="*", help="such as model.negatives=1024")
    given = flags.parse_args()
    settings = " ".join([_DATA, *given.settings])
    users = " ".join(f"--user {it}" for it in range(given.users))
    with tempfile.TemporaryDirectory() as name:
        write_log(folder := Path(name), given.items, given.users)
        measure(folder, 1, f"prepare {settings}")
        for ranks in given.ranks:
            for it in (it for it in COMMANDS if it == "train" or it in given.commands):
                command = COMMANDS[it].format(settings=settings, run=f"run{ranks}", users=users)
                measure(folder, ranks, command)


if __name__ == "__main__":
    main()
