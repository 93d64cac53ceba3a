"""What is learnt from a log in time order. Settings are chosen before the measured periods."""

import contextlib
import io
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import parquet

from benchmarks.stream.logs import PERIODS, Log
from recsys.app import train
from recsys.app.scoring import predict
from recsys.data.schema_inference.leaks import auc_of
from recsys.runs.record import read_metrics_log

COLUMNS = [
    *("data=file", "data.label=label", "data.infer=false", "data.features.user.kind=id"),
    "data.features.item.kind=id",
    "data.features.tags={kind:list,separator:'|',pooling:sum}",
]
_DEFAULTS = ["data=file", "data.label=label", "data.user=user", "data.item=item", "data.time=time"]
_MODEL = ["model=fm", "init=normal", "embedding_dim=8"]
_LINEAR = ["model=logistic_regression"]
_RATES = [[*_MODEL, f"optimizer.lr={lr}"] for lr in (0.1, 0.2, 0.4)]
_STEPS = 12_500
"""Of the stream that stands beside Vowpal Wabbit. It sets the size of a batch."""
_TUNING = 2
_VW = [f"-l {rate} {more}" for rate, more in product((0.25, 0.5, 1, 2), ("", "-q ut", "--lrq ut4"))]


@contextlib.contextmanager
def _trained(*settings: str, columns: list[str] = COLUMNS) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        yield train([*columns, *settings, f"run_dir={run}"])


def _batches_of(size: int) -> list[str]:
    """An id's first step then follows its gradient, which is a mean over the batch."""
    return [f"trainer.batch_size={size}", f"optimizer.eps={0.5 / size}"]


def _prepared(log: Log, *settings: str) -> tuple[float, float]:
    """Eight periods train, shuffled, until the ninth stops gaining. The last one tests."""
    parts = {"path": (0, 8), "valid_path": (8, 9), "test_path": (9, 10)}
    paths = [f"data.{key}={log.files(*span)}" for key, span in parts.items()]
    with _trained(*paths, *_batches_of(1024), "trainer.patience=1", *settings) as summary:
        return summary["valid"]["auc"], summary["test"]["auc"]


def _streamed(
    log: Log, start: int, stop: int, *settings: str, columns: list[str] = COLUMNS
) -> float:
    """The progressive AUC of the periods from `start` on."""
    window = f"trainer.progressive_rows={sum(map(len, log.periods[start:stop]))}"
    more = [f"data.path={log.files(0, stop)}", window, "trainer.log_every=100000"]
    more.append("data.shuffle_rows=1")  # The rows are in time order, with or without `data.time`.
    with _trained("data.stream=true", *more, *settings, columns=columns) as summary:
        return read_metrics_log(Path(summary["run_dir"]))[-1]["progressive"]["auc"]


def _best_stream(log: Log, choices: list[list[str]], *settings: str) -> float:
    best = max(choices, key=lambda choice: _streamed(log, 1, _TUNING, *choice, *settings))
    return _streamed(log, _TUNING, PERIODS, *best, *settings)


def by_tables(log: Log, device: str) -> list[dict[str, str]]:
    rows = {name: log.distinct(name, PERIODS) + 1 for name in ("user", "item")}
    growing, every_id = "data.vocabulary=growing", "data.min_count=1"
    tenth = [f"tables.{name}.capacity={count // 10}" for name, count in rows.items()]
    kinds = {
        "fixed vocabulary": [every_id],
        "growing, room for all": [
            growing,
            every_id,
            *(f"tables.{t}.capacity={rows[t]}" for t in rows),
        ],
        "growing, a tenth, lru": [growing, *tenth],
        "growing, a tenth, lfu": [growing, *tenth, "tables.*.evict=lfu"],
        "hashed into a tenth": [f"data.features.{t}.hash_rows={rows[t] // 10}" for t in rows],
    }
    found = []
    for kind, settings in kinds.items():
        settings, choices = [*settings, f"device={device}"], _RATES
        if tenth[0] in settings:
            choices = [[*rate, f"data.min_count={count}"] for rate in _RATES for count in (2, 6)]
        _, tested = max(_prepared(log, *choice, *settings) for choice in choices)
        row = {"tables": kind, "prepared, test": f"{tested:.4f}", "stream, progressive": ""}
        if not kind.startswith("fixed"):
            auc = _best_stream(log, choices, *_batches_of(128), *settings)
            row["stream, progressive"] = f"{auc:.4f}"
        found.append(row)
    return found


def online(log: Log, device: str, vw: str | None) -> list[dict[str, str]]:
    """Each side scores the periods after the first two, having seen only earlier rows."""
    settings, first = ["data.min_count=1", f"device={device}"], len(log.periods[0])
    size = max(8, PERIODS * first // _STEPS)
    choices = [
        [*model, f"optimizer.lr={lr}"] for model in (_MODEL, _LINEAR) for lr in (0.2, 0.4, 0.8)
    ]
    aucs = {
        "ours, defaults": _streamed(log, _TUNING, PERIODS, f"device={device}", columns=_DEFAULTS),
        f"ours, ids alone, in batches of {size}": _best_stream(
            log, choices, *_batches_of(size), *settings
        ),
    }
    rate = max(choices, key=lambda it: _auc(log, 1, _retrained(log, 1, *it, *settings)))
    periods = [_retrained(log, period, *rate, *settings) for period in range(_TUNING, PERIODS)]
    aucs["ours, retrained each period"] = _auc(log, _TUNING, np.concatenate(periods))
    for side, delay in {"row by row": 1, f"in batches of {size}": size}.items() if vw else ():
        tried = {flags: _vowpal(str(vw), log, _TUNING, flags, delay)[first:] for flags in _VW}
        best = max(tried, key=lambda flags: _auc(log, 1, tried[flags]))
        scores = _vowpal(str(vw), log, PERIODS, best, delay)[_TUNING * first :]
        aucs[f"Vowpal Wabbit, {side} ({best.strip()})"] = _auc(log, _TUNING, scores)
    return [{"side": side, "AUC": f"{auc:.4f}"} for side, auc in aucs.items()]


def _auc(log: Log, start: int, scores: np.ndarray) -> float:
    labels = np.concatenate([period["label"].to_numpy() for period in log.periods[start:]])
    return auc_of(scores, labels[: len(scores)] > 0)


def _retrained(log: Log, period: int, *settings: str) -> np.ndarray:
    """A period's scores from a fresh model of all before it, stopped on a random twentieth."""
    parts = [
        f"data.path={log.files(0, period)}",
        "data.split=random",
        "data.valid_fraction=0.05",
        "data.test_fraction=0",
    ]
    with _trained(*parts, *_batches_of(1024), "trainer.patience=1", *settings) as summary:
        output = Path(summary["run_dir"], "scores.parquet")
        predict(summary["run_dir"], log.folder / f"period-{period}.csv", output)
        return parquet.read_table(output)["score"].to_numpy()


def _vowpal(python: str, log: Log, stop: int, flags: str, delay: int) -> np.ndarray:
    """It scores `delay` rows and then learns from them, one by one, with 2**22 weights."""
    rows = [row for period in log.periods[:stop] for row in period.to_pylist()]
    texts = [f"|u {it['user']} |i {it['item']} |t {it['tags'].replace('|', ' ')}\n" for it in rows]
    lines = []
    for start in range(0, len(rows), delay):
        some = range(start, min(start + delay, len(rows)))
        lines += [
            *(texts[i] for i in some),
            *(f"{2 * rows[i]['label'] - 1} {texts[i]}" for i in some),
        ]
    examples, scores = log.folder.with_suffix(".vw"), log.folder.with_suffix(".scores")
    examples.write_text("".join(lines))
    usual = ["--quiet", "--loss_function", "logistic", "-b", "22", "-d", examples, "-p", scores]
    subprocess.run([python, "-m", "vowpalwabbit", *map(str, usual), *flags.split()], check=True)
    return np.loadtxt(scores)[[line.startswith("|") for line in lines]]
