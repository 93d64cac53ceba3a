"""All that training changes, as a checkpoint's tensors and values."""

from typing import Any

import torch
from torch import Tensor

from recsys.errors import UserError
from recsys.runs.checkpoint.blocks import stored_dtype
from recsys.runs.checkpoint.manifest import Checkpoint
from recsys.runs.checkpoint.state import backlog_parts, dense_parts, table_parts
from recsys.runs.checkpoint.tensors import Parts, load_tensors
from recsys.sharding import ShardedTables
from recsys.training.dense import DenseOptimizer


def snapshot(
    tables: ShardedTables, optimizer: DenseOptimizer
) -> tuple[dict[str, Parts], dict[str, Any]]:
    """The live tensors, not copies, and the other values."""
    tensors, described = optimizer_snapshot(optimizer)
    values = {"table_step": tables.step, "dense_optimizer": described}
    return table_parts(tables) | backlog_parts(tables) | dense_parts(tables) | tensors, values


def optimizer_snapshot(optimizer: DenseOptimizer) -> tuple[dict[str, Parts], dict[str, Any]]:
    """Its tensors, and for each parameter and state either a tensor's key or a plain value."""
    tensors: dict[str, Parts] = {}
    described: dict[str, dict[str, Any]] = {}
    for parameter, state in optimizer.state().items():
        described[parameter] = {}
        for name, value in state.items():
            if isinstance(value, Tensor):
                key = f"dense_optimizer.{parameter}.{name}"
                tensors[key] = Parts.whole(value)
                described[parameter][name] = {"tensor": key}
            elif value is None or isinstance(value, int | float | str):
                described[parameter][name] = {"value": value}
            else:
                raise UserError(
                    f"dense_optimizer keeps a {type(value).__name__} as its state {name!r}. "
                    "A checkpoint can hold only tensors, numbers and strings."
                )
    return tensors, described


def restore_optimizer(checkpoint: Checkpoint, optimizer: DenseOptimizer) -> None:
    """The manifest says what to load, since a fresh optimizer has no state. All ranks must call."""
    tensors: dict[str, Parts] = {}

    def place(entry: dict[str, Any]) -> Any:
        if "value" in entry:
            return entry["value"]
        key = entry["tensor"]
        tensor = torch.empty(checkpoint.tensors[key].shape, dtype=stored_dtype(checkpoint, key))
        tensors[key] = Parts.whole(tensor)
        return tensor

    state = {
        parameter: {name: place(entry) for name, entry in entries.items()}
        for parameter, entries in checkpoint.values["dense_optimizer"].items()
    }
    load_tensors(tensors, checkpoint)
    optimizer.load_state(state)
