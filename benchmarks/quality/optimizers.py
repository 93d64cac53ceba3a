"""Where each rule and step mode pays: its gain over tuned rowwise Adagrad, in five cases.

    RECSYS_DATA_DIR=/path/to/sets python -m benchmarks.quality.optimizers --runs FOLDER

Every side gets four trials, judged on seed 0's validation figure. The best then runs on three
seeds. A cell is the mean gain in the test figure, with its 95% interval over the paired seeds.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.harness import print_table
from benchmarks.peers.click_logs import settings_of
from benchmarks.quality.recipes import summary_of
from benchmarks.stream.logs import clicks, movietweetings
from recsys.runs.record import read_metrics_log

SEEDS, _T_OF_THREE = range(3), 4.303
_ENSEMBLE = "optimizer=ensemble_rowwise_adagrad optimizer.step_mode"
_IDS = "data=file data.label=label data.user=user data.item=item data.counters=none"
_STREAM = "data.stream=true data.shuffle_rows=1 trainer.batch_size=256"


class Case(NamedTuple):
    arguments: str
    rates: tuple[float, ...] = (0.025, 0.05, 0.1, 0.2)
    """Rowwise Adagrad's."""


def drifting(rows: int) -> pa.Table:
    """The same 2,000 users and 500 items all along, whose biases are new after a tenth of it."""
    random, moment = np.random.default_rng(0), np.arange(rows) * 200 // rows
    logits, columns = np.zeros(rows), {}
    for name, count in {"user": 2000, "item": 500}.items():
        ids, biases = (
            (count * random.random(rows) ** 2).astype(int),
            random.normal(size=(200, count)),
        )
        for at in range(1, 200):
            biases[at] = 0.95 * biases[at - 1] + (1 - 0.95**2) ** 0.5 * biases[at]
        logits += biases[moment, ids]
        columns[name] = np.char.add(name[0], ids.astype(str))
    return pa.table({"label": (logits + random.logistic(size=rows) > 1).astype(int), **columns})


def case_of(name: str, folder: Path) -> Case:
    if name == "epochs":
        log = " ".join(settings_of("movielens_sampled", folder))
        model = "model=mlp_ensemble model.members=1 model.norm=batch init=normal init.std=0.0001"
        rates = 0.002, 0.005, 0.02, 0.05
        return Case(f"{log} {model} trainer.epochs=40".replace('"', ""), rates)
    if name == "sequences":
        log = "data=movielens_interactions"
        model = "model=sasrec model.layers=1 model.top_k=[20] embedding_dim=32 model.negatives=256"
        return Case(f"{log} {model} trainer.epochs=6 trainer.watch=ndcg@20")
    path = folder / f"{name}.parquet"
    if not path.exists() and name == "stream":
        with tempfile.TemporaryDirectory() as scratch:
            periods = movietweetings(Path(scratch, "log"), False).periods
        parquet.write_table(pa.concat_tables(periods), path)
    elif not path.exists():
        parquet.write_table((drifting if name == "drift" else clicks)(10**6), path)
    if name == "pass":
        return Case(f"{_IDS} data.path={path} data.ignore=[time] trainer.epochs=1")
    rows = parquet.read_metadata(path).num_rows
    window = f"trainer.progressive_rows={rows // 4} trainer.log_every={rows // 1024}"
    log = _IDS if name == "drift" else _IDS.replace("counters=none", "time=time")
    return Case(f"{log} data.path={path} {_STREAM} {window}", (0.05, 0.1, 0.2, 0.4))


def sides(lr: float) -> dict[str, list[str]]:
    """Four trials each, about the rate that suits rowwise Adagrad."""

    def grid(key: str, values: tuple[float, float], factors: tuple[float, float]) -> list[str]:
        return [f"{key}={v} optimizer.lr={lr * f:g}" for v, f in product(values, factors)]

    coefficient, rmsprop = "optimizer.step_ema_coef", "optimizer=rowwise_rmsprop optimizer.lr"
    return {
        "scaling": grid(f"{_ENSEMBLE}=scaling {coefficient}", (0.005, 0.05), (1, 2)),
        "nesterov": grid(f"{_ENSEMBLE}=nesterov {coefficient}", (-0.3, -0.6), (0.5, 1)),
        "ema": grid(f"{_ENSEMBLE}=ema {coefficient}", (0.3, 0.6), (1, 2)),
        "half_life": grid("optimizer.half_life", (200, 2000), (0.5, 1)),
        "average": grid("trainer.average", (0.9, 0.98), (1, 2)),
        "muon": grid("dense_optimizer=muon dense_optimizer.lr", (0.001, 0.003), (0.5, 1)),
        "rmsprop": [
            f"{rmsprop}={rate} optimizer.weight_decay={decay}"
            for rate, decay in ((0.001, 0.05), (0.003, 0.001), (0.01, 0.00001), (0.03, 0.00001))
        ],
    }


def figures(arguments: str, seed: int, runs: Path) -> tuple[float, float]:
    """Validation and test. A stream's are the progressive AUC of its third and last quarter."""
    summary = summary_of(f"{arguments} trainer.refit=false", seed, runs)
    if "progressive" not in summary:
        return summary["valid"][summary["watched"]], summary["test"][summary["watched"]]
    lines = read_metrics_log(Path(summary["run_dir"]))
    return lines[2]["progressive"]["auc"], lines[-1]["progressive"]["auc"]


def tuned(case: Case, trials: list[str], runs: Path) -> tuple[str, list[float]]:
    best = max(trials, key=lambda it: figures(f"{case.arguments} {it}", 0, runs)[0])
    return best, [figures(f"{case.arguments} {best}", seed, runs)[1] for seed in SEEDS]


def compare(case: Case, runs: Path) -> list[dict[str, str]]:
    best, plain = tuned(case, [f"optimizer.lr={lr}" for lr in case.rates], runs)
    rows = [{"side": "rowwise_adagrad", "test": f"{mean(plain):.4f}", "gain": "", "chosen": best}]
    for side, trials in sides(float(best.partition("=")[2])).items():
        best, tests = tuned(case, trials, runs)
        gains = [it - other for it, other in zip(tests, plain, strict=True)]
        gain = f"{mean(gains):+.4f} ± {_T_OF_THREE * stdev(gains) / len(gains) ** 0.5:.4f}"
        rows.append({"side": side, "test": f"{mean(tests):.4f}", "gain": gain, "chosen": best})
    return rows


def main() -> None:
    names = ["pass", "stream", "drift", "epochs", "sequences"]
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--cases", nargs="+", choices=names, default=names)
    flags.add_argument("--runs", type=Path, help="keep the runs here, and reuse finished ones")
    given = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.cases:
            runs = (given.runs or Path(scratch)).resolve() / name
            runs.mkdir(parents=True, exist_ok=True)
            print_table(name, compare(case_of(name, runs), runs))


if __name__ == "__main__":
    main()
