"""The time of a whole recommendation, with every retriever and the ranker, on one core."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import recsys
from benchmarks.harness import print_table
from recsys.training.recommending import choosing, ranking

START = 1_700_000_000


def log_of(items: int, events: int) -> pa.Table:
    """Zipf items, each at least once, for users who have 20 events on average and some hundreds."""
    random = np.random.default_rng(0)
    drawn = (items ** random.random(events - items)).astype(int)
    users = (events // 20 * random.random(events) ** 2).astype(int)
    chosen = random.permutation(np.append(np.arange(items), drawn))
    return pa.table({"user": users, "item": chosen, "time": START + np.arange(events)})


def keeping_every_stage(train: ranking.Examples, *others: Any) -> tuple[Any, float]:
    """The slowest case, whatever helps on this log."""
    return ranking.train_ranker(train, *others)[0], float(train.items.shape[2])


def export(log: pa.Table, folder: Path) -> None:
    parquet.write_table(log, folder / "log.parquet")
    settings = ["experiment=recommender", "data=file", f"data.path={folder}/log.parquet"]
    settings += [f"data.{it}={it}" for it in log.column_names]
    settings += ["data.valid_fraction=0.002", "data.test_fraction=0", "trainer.max_steps=10"]
    settings += ["trainer.refit=false", f"run_dir={folder}/run", f"export.path={folder}/export"]
    with (
        patch.object(choosing, "train_ranker", keeping_every_stage),
        patch.object(choosing, "_RANKER_REQUESTS", 1000),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        recsys.train(settings)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--items", type=int, default=100_000)
    flags.add_argument("--folder", type=Path, help="keep the export here, and reuse it")
    given = flags.parse_args()
    log, rows = log_of(given.items, 10 * given.items), []
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := given.folder or Path(scratch)) / "export").exists():
            folder.mkdir(exist_ok=True)
            export(log, folder)
        scorer = recsys.Scorer.load(folder / "export")
        for case in ("as exported", "after each event"):
            seconds = []
            for number, event in enumerate(log[-1000:].to_pylist()):
                if case != "as exported":
                    scorer.observe([event | {"time": START + len(log) + number}])
                start = time.thread_time()
                scorer.recommend({"user": event["user"]})
                seconds.append(time.thread_time() - start)
            p50, p99 = 1000 * np.quantile(seconds, [0.5, 0.99])
            rows.append({"case": case, "p50 ms": p50, "p99 ms": p99})
    print_table(f"10 of {given.items:,} items, in CPU time", rows)


if __name__ == "__main__":
    main()
