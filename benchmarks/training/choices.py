"""A training step, loader included, as it is by default and with each choice for speed changed.

    python -m benchmarks.training.choices [--device cuda] [--shapes small mlperf sasrec] [--json]

`small` is the default model on 26 single ids. `mlperf` is MLPerf's DLRM-DCNv2, with its bags and
fewer rows. `sasrec` reads histories of up to 200 events. On a CPU, a GPU's choices are left out.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.data.loader import MLPERF
from benchmarks.training.recsys_trainer import IDS, NUMBERS
from recsys.app.training import open_trainer
from recsys.config import compose
from recsys.training.device import on_device

SHAPES = {
    "small": ["trainer.batch_size=4096", "model.dropout=0.1"],
    "mlperf": [
        *("trainer.batch_size=8192", "embedding_dim=128", "optimizer=adagrad"),
        *("model.cross_layers=3", "model.rank=512", "model.structure=stacked"),
        *("model.bottom=[512,256,128]", "model.hidden=[1024,1024,512,256]"),
    ],
    "sasrec": ["trainer.batch_size=4096", "embedding_dim=64", "model=sasrec"],
}
_WAITING = {"recsys.training.dense.DenseOptimizer.can_halt": False}
_NOT_AHEAD = {
    f"recsys.sharding.tables.ShardedTables.{it}": lambda *_: None for it in ("announce", "prefetch")
}
_UNFUSED = {"recsys.kernels.triton.trial._has_triton": lambda: False}
_UNPADDED = {"recsys.models.layers.linear.SMALLEST_PADDED": 2**62}
# Overrides, and what is patched. Those that are slow to start come last.
CHOICES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "the defaults": ([], {}),
    "batches ready on the device": ([], {}),
    "fp32": (["trainer.precision=fp32"], {}),
    "bf16": (["trainer.precision=bf16"], {}),
    "backend=triton": (["backend=triton"], {}),
    "a wait for each loss": ([], _WAITING),
    "no ids a step ahead": ([], _NOT_AHEAD),
    "no dense kernels": ([], _UNFUSED),
    "no padding": ([], _UNPADDED),
    "none of these five": (
        ["trainer.precision=fp32"],
        _WAITING | _NOT_AHEAD | _UNFUSED | _UNPADDED,
    ),
    "trainer.compile": (["trainer.compile=true"], {}),
}
_ON_A_CPU = "the defaults", "batches ready on the device", "bf16", "trainer.compile"


def write_log(shape: str, path: Path, count: int, rows: int) -> list[str]:
    """Returns the settings that read it."""
    generator = np.random.default_rng(0)
    settings = ["data=file", f"data.path={path}", "data.infer=false", "data.counters=none"]
    columns: dict[str, Any]
    if shape == "sasrec":
        columns = {"user": generator.integers(count // 150, size=count)}
        columns["item"] = harness.draw_ids(count, rows // 10, True, generator)
        columns["time"] = 1_700_000_000 + generator.integers(600, size=count).cumsum()
        settings += ["data.user=user", "data.item=item", "data.time=time", "data.repeats=true"]
        settings += ["data.features.past={kind:history,max_length:200}", "data.sequence=past"]
    else:
        columns = {name: generator.normal(size=count) for name in NUMBERS}
        columns["label"] = generator.integers(2, size=count)
        settings += ["data.label=label", f"data.numbers=[{','.join(NUMBERS)}]"]
        for name, size in zip(IDS, MLPERF if shape == "mlperf" else [1] * 26, strict=True):
            ids = harness.draw_ids(count * size, rows, True, generator)
            offsets, kind = np.arange(count + 1) * size, "id" if size == 1 else "list"
            columns[name] = ids if size == 1 else pa.ListArray.from_arrays(offsets, ids)
            longest = f",max_length:{size}" * (size > 1)
            settings.append(f"data.features.{name}={{kind:{kind},hash_rows:{rows}{longest}}}")
        settings += ["data.valid_fraction=0", "data.test_fraction=0"]
    pq.write_table(pa.table(columns), path)
    return settings


def step_ms(settings: list[str], choice: str, rounds: int, steps: int) -> float:
    overrides, patches = CHOICES[choice]
    with contextlib.ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        by_key = {it.partition("=")[0]: it for it in (*settings, *overrides)}
        config = compose([*by_key.values(), f"run_dir={folder}/run"])
        step = stack.enter_context(open_trainer(config)).step
        coming: Iterator[Any] = step.batches(0, (rounds + 1) * steps)
        if choice == "batches ready on the device" and step.loader:
            ready = list(on_device(step.loader.batches(0, steps), step.device))
            places = range((rounds + 1) * steps)
            coming = ((n + 1, ready[n % steps], ready[(n + 1) % steps]) for n in places)

        def train() -> None:
            for loss, _ in [step.take(*next(coming)) for _ in range(steps)]:
                loss.read()

        return harness.milliseconds(harness.take_turns({"": train}, rounds)[""], steps)


def measure(shape: str, folder: Path, given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    on_gpu = given.device == "cuda"
    count, rows = (1500, 500) if given.quick else (100_000, 1_000_000 if on_gpu else 100_000)
    settings = [*write_log(shape, folder / f"{shape}.parquet", count, rows), *SHAPES[shape]]
    settings += [f"device={given.device}", *["trainer.batch_size=64"] * given.quick]
    steps, first = 20 if on_gpu and not given.quick else 3, None
    for choice in CHOICES if on_gpu else _ON_A_CPU:
        is_compiled = choice == "trainer.compile"
        if first and given.compile == ("no" if is_compiled else "only"):
            continue
        took = step_ms(settings, choice, given.rounds, steps)
        first = first or took
        yield {"shape": shape, "choice": choice, "ms": took, "speedup": first / took}


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    flags.add_argument("--compile", choices=("too", "no", "only"), default="too")
    given, cases = flags.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RECSYS_CACHE_DIR"] = folder
        for shape in given.shapes:
            for row in measure(shape, Path(folder), given):
                print("{shape}, {choice}: {ms:.2f} ms, {speedup:.2f}x".format(**row), flush=True)
                cases.append(row)
    if given.json:
        harness.print_json({"cases": cases})


if __name__ == "__main__":
    main()
