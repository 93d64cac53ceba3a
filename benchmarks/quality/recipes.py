"""The results tables of the docs: each row trained with several seeds on public data.

Set RECSYS_DATA_DIR to the folder that holds the data sets.
"""

import argparse
import contextlib
import hashlib
import io
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import print_json
from recsys.app import train

_CENSUS_LINEAR = "data=census_income model=logistic_regression dense_optimizer.lr=0.01"

# Each table's rows, as the arguments of `recsys train`.
TABLES: dict[str, list[str]] = {
    "recipes": [
        "experiment=movietweetings_linear",
        "experiment=movietweetings_no_history",
        "experiment=movietweetings",
        "experiment=adult",
        "experiment=movielens_retrieval",
    ],
    "next_item": ["experiment=amazon_toys", "experiment=amazon_toys model=hstu"],
    "tasks": [
        "experiment=census_income",
        "experiment=census_income data.labels.never_married=null",
        "experiment=census_income data.labels.income=null",
    ],
    "defaults": [
        "data=movietweetings data.counters=none",
        "data=movielens data.counters=none",
        "data=movielens data.counters=none model=logistic_regression",
        "data=adult",
        "data=census_income",
        f"{_CENSUS_LINEAR} data.labels.never_married=null",
        f"{_CENSUS_LINEAR} data.labels.income=null",
    ],
    "precision": [
        f"data={data} data.counters=none model.hidden=[512,256] trainer.precision={precision}"
        for data in ("adult", "movietweetings", "movielens")
        for precision in ("fp32", "bf16")
    ],
}


def summary_of(arguments: str, seed: int, runs: Path) -> dict[str, Any]:
    folder = runs / f"{hashlib.blake2b(arguments.encode(), digest_size=6).hexdigest()}-{seed}"
    if not (folder / "summary.json").exists():
        with contextlib.redirect_stdout(io.StringIO()):
            train([*arguments.split(), f"seed={seed}", f"run_dir={folder}"])
    return json.loads((folder / "summary.json").read_text())


def figures_of(summaries: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Each seed's value of the figures that the tables show."""
    shown = re.compile(r"(.*/)?auc|logloss|(recall|ndcg)@[12]0")
    return {
        f"{part} {name}": [summary[part][name] for summary in summaries]
        for part in ("valid", "test")
        for name in summaries[0][part]
        if shown.fullmatch(name)
    }


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    flags.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    flags.add_argument("--runs", type=Path, help="keep the runs here, and reuse finished ones")
    flags.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = flags.parse_args()
    if options.seeds < 2:
        flags.error("--seeds must be 2 or more, to give a spread")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.runs or Path(scratch)
        for table in options.tables:
            print(f"\n{table}: mean ± standard deviation over {options.seeds} seeds")
            for row in TABLES[table]:
                results[row] = figures_of([summary_of(row, s, runs) for s in range(options.seeds)])
                print(row)
                for name, values in results[row].items():
                    mean, spread = statistics.mean(values), statistics.stdev(values)
                    print(f"    {name:<24} {mean:.4f} ± {spread:.4f}", flush=True)
    if options.json:
        print_json(results)


if __name__ == "__main__":
    main()
