"""What `trainer.refit` gains on the future: the last tenth of a log, which no run reads.

Set RECSYS_DATA_DIR to the folder that holds movietweetings.
"""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
from pathlib import Path

import recsys
from recsys.app.scoring import evaluate

NAMED = ("label=rating", "label_at_least=8", "user=user", "item=movie", "time=time")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seeds", type=int, default=3)
    seeds = range(flags.parse_args().seeds)
    text = Path(os.environ["RECSYS_DATA_DIR"], "movietweetings/ratings.dat").read_text()
    rows = sorted((line.split("::") for line in text.splitlines()), key=lambda row: int(row[3]))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, its in (("past.csv", rows[:90_000]), ("future.csv", rows[90_000:])):
            Path(name).write_text("\n".join(["user,movie,rating,time", *map(",".join, its), ""]))
        settings = ["data=file", "data.path=past.csv", "data.counters=none"]
        settings += [f"data.{it}" for it in NAMED]
        for choice in ("data.split=random", "trainer.refit=false", "trainer.refit=null"):
            reported, future = [], []
            for seed in seeds:
                export = f"export-{choice[-4:]}-{seed}"
                with contextlib.redirect_stdout(io.StringIO()):
                    run = [*settings, choice, f"seed={seed}", f"export.path={export}"]
                    reported.append(recsys.train(run)["test"]["auc"])
                    future.append(evaluate(export, "future.csv")["auc"])
            print(
                f"{choice:20} reported {statistics.mean(reported):.4f}  on the future "
                f"{statistics.mean(future):.4f} ({min(future):.4f} to {max(future):.4f})"
            )


if __name__ == "__main__":
    main()
