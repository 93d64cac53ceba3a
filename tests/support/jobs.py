"""Small runs through the config, and what they leave behind."""

import contextlib
import io
from pathlib import Path

import torch

from recsys import app, cli
from recsys.checkpoint.load import LocalShards, load_tensors, stored_dtype
from recsys.checkpoint.manifest import Checkpoint
from tests.support.ranks import run_ranks

SMALL_DATA = ["data.rows=3000", "data.users=60", "data.items=40"]
SMALL = [
    "device=cpu",
    "model.hidden=[8]",
    "embedding_dim=8",
    "trainer.batch_size=101",
    "trainer.patience=null",
]


def train(ranks, *jobs):
    """The summaries of several runs, one after the other in one process group."""
    return run_ranks(ranks, _train, jobs)[0]


def _train(jobs):
    return [app.train([*SMALL, *(SMALL_DATA * ("data=file" not in job)), *job]) for job in jobs]


def commands(ranks, *lines):
    """For each rank and each command line: (exit status, output, error output)."""
    return run_ranks(ranks, _commands, lines)


def _commands(lines):
    results = []
    for line in lines:
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = cli.main([str(word) for word in line])
        results.append((status, out.getvalue(), err.getvalue()))
    return results


def last_tensors(summary):
    """Every tensor of a run's last checkpoint, whole."""
    newest = max(Path(summary["run_dir"], "checkpoints").glob("step-*"))
    checkpoint = Checkpoint.open(newest)
    assert checkpoint.step == summary["steps"]
    tensors = {
        key: torch.empty(entry.shape, dtype=stored_dtype(checkpoint, key))
        for key, entry in checkpoint.tensors.items()
    }
    load_tensors({key: LocalShards.whole(tensor) for key, tensor in tensors.items()}, checkpoint)
    return tensors
