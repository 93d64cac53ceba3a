"""The defaults beside LightGBM, on the same counters and rows of two logs that are split by time.

Set RECSYS_DATA_DIR to the folder that holds the data sets, and give LightGBM an environment:

    python -m venv ../lightgbm && ../lightgbm/bin/pip install lightgbm scikit-learn
    python -m benchmarks.peers.counters ../lightgbm/bin/python
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

from benchmarks.harness import print_table
from benchmarks.peers.__main__ import result_of
from benchmarks.peers.click_logs import write_arrays
from benchmarks.quality.recipes import summary_of
from recsys.config import compose
from recsys.data import DataSettings, prepare

LOGS = {
    "kuairand": "path={}/kuairand/log.parquet label=is_click user=user_id item=video_id "
    "time=time_ms ignore=[is_like,long_view]",
    "movietweetings": "path={}/movietweetings/ratings.dat columns=[user,movie,rating,time] "
    "label=rating label_at_least=8 user=user item=movie time=time",
}
"""Nothing is named but the label, the user, the item, the time and the other outcomes."""


def settings_of(log: str) -> list[str]:
    keys = LOGS[log].format(os.environ["RECSYS_DATA_DIR"]).split()
    return ["data=file", *(f"data.{it}" for it in keys)]


def preparation_ratio(settings: list[str]) -> float:
    """The time with counters over that without, from an empty cache."""

    def seconds(*more: str) -> float:
        data = compose([*settings, *more]).data
        assert isinstance(data, DataSettings)
        with tempfile.TemporaryDirectory() as os.environ["RECSYS_CACHE_DIR"]:
            start = time.perf_counter()
            prepare(data, progress=False)
            return time.perf_counter() - start

    return median(seconds() / seconds("data.counters=none") for _ in range(5))


def row_of(side: str, results: list[dict[str, Any]]) -> dict[str, str]:
    row = {"side": side}
    for split in ("valid", "test", "test_frozen"):
        values = [it[split] for it in results if split in it]
        row[split] = f"{mean(values):.4f} ± {stdev(values):.4f}" if values else ""
    return row


def ours(settings: list[str], seed: int, runs: Path) -> dict[str, float]:
    summary = summary_of(" ".join([*settings, "trainer.refit=false"]), seed, runs)
    return {it: summary[it]["auc"] for it in ("valid", "test", "test_frozen") if it in summary}


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("python", help="the interpreter that has LightGBM")
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    flags.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    given = flags.parse_args()
    script, seeds = str(Path(__file__).with_name("lightgbm_side.py")), range(given.seeds)
    for log in given.logs:
        settings = settings_of(log)
        ratio = preparation_ratio(settings)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["RECSYS_CACHE_DIR"], folder = f"{scratch}/cache", Path(scratch)
            write_arrays(settings, folder)
            commands = [[given.python, script, scratch, str(seed)] for seed in seeds]
            sides = {
                "LightGBM": [result_of(it, folder / f"{it[-1]}.json") for it in commands],
                "defaults": [ours(settings, it, folder) for it in seeds],
                "no counters": [
                    ours([*settings, "data.counters=none"], it, folder) for it in seeds
                ],
            }
        title = (
            f"{log}: AUC over {len(seeds)} seeds. Counters make preparation {ratio:.2f}x as long"
        )
        print_table(title, [row_of(*it) for it in sides.items()])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
