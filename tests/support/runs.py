"""Tiny real runs, and reading what they leave behind."""

import json
import os
import signal
import warnings

import numpy as np
import torch

from recsys import distributed
from recsys.app.training import open_trainer
from recsys.checkpoint.load import LocalShards, load_tensors, stored_dtype
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.store import CheckpointStore
from recsys.config import compose
from recsys.errors import UserError

TRAIN_ROWS = 72
"""Five steps an epoch, the last one short."""


def write_log(path, ids=("user", "item"), rows=90, first_id=0, seed=0):
    """A click log whose number `x` tells the rows apart. Returns the settings that train on it."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(first_id, first_id + 14, (rows, len(ids)))
    labels = (codes[:, 0] % 2) ^ (rng.random(rows) < 0.25)
    lines = [",".join(["y", "x", *ids])] + [
        ",".join([str(label), f"{x:.6f}", *(f"id{code}" for code in row)])
        for label, x, row in zip(labels, rng.normal(size=rows), codes, strict=True)
    ]
    path.write_text("\n".join(lines) + "\n")
    return [
        *("data=file", f"data.path={path}", "data.label=y", "data.min_count=1"),
        *(f"data.ids=[{','.join(ids)}]", "data.numbers=[x]"),
        *("model=dcn_v2", "model.hidden=[8]", "model.cross_layers=1", "model.dropout=0.2"),
        *("embedding_dim=8", "device=cpu", "trainer.batch_size=16", "trainer.patience=null"),
    ]


def config_of(settings, folder, *more):
    """A later setting replaces an earlier one of the same key."""
    by_key = {setting.partition("=")[0]: setting for setting in (*settings, *more)}
    return compose([*by_key.values(), f"run_dir={folder}"])


class SignalledStep:
    """A training step before whose `number`-th turn the last rank alone gets a signal."""

    def __init__(self, step, number, signal_number):
        self._step, self._number, self._signal = step, number, signal_number

    def __getattr__(self, name):
        return getattr(self._step, name)

    def take(self, number, *batches, **options):
        if number == self._number and distributed.rank() == distributed.world_size() - 1:
            os.kill(os.getpid(), self._signal)
        return self._step.take(number, *batches, **options)


def run(settings, folder, *more, signal_at=None, number=signal.SIGTERM):
    """The summary, or the `UserError` or `SystemExit` that ended the run. It draws no report."""
    try:
        with open_trainer(config_of(settings, folder, *more)) as trainer:
            trainer.step = SignalledStep(trainer.step, signal_at, number)
            return trainer.fit()
    except (UserError, SystemExit) as end:
        return end


def steps_saved(folder):
    return CheckpointStore(folder).steps()


def checkpoint_at(folder, step=None):
    return Checkpoint.open(CheckpointStore(folder).folder(step or steps_saved(folder)[-1]))


def tensors_of(checkpoint):
    """Every tensor, whole."""
    tensors = {
        key: torch.empty(stored.shape, dtype=stored_dtype(checkpoint, key))
        for key, stored in checkpoint.tensors.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load_tensors(
            {key: LocalShards.whole(tensor) for key, tensor in tensors.items()}, checkpoint
        )
    return tensors


def assert_same_end(folder, other):
    ours, theirs = checkpoint_at(folder), checkpoint_at(other)
    assert (ours.step, ours.values) == (theirs.step, theirs.values)
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)


def lines_of(folder):
    """`metrics.jsonl` without its timings."""
    lines = [json.loads(text) for text in (folder / "metrics.jsonl").read_text().splitlines()]
    for line in lines:
        line.get("train", {}).pop("rows_per_second", None)
    return lines


def flip_a_bit(path, position=5):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
