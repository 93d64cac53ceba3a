"""What counters give the defaults and what they cost, on two logs that are split by time.

RECSYS_DATA_DIR=/path/to/sets python -m benchmarks.quality.counters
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
from benchmarks.peers.click_logs import settings_of
from benchmarks.quality.recipes import summary_of
from recsys.config import compose
from recsys.data import DataSettings, prepare

LOGS = "kuairand", "movietweetings"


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
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    flags.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    given = flags.parse_args()
    seeds = range(given.seeds)
    for log in given.logs:
        settings = settings_of(log, Path())
        ratio = preparation_ratio(settings)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["RECSYS_CACHE_DIR"], folder = f"{scratch}/cache", Path(scratch)
            sides = {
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
