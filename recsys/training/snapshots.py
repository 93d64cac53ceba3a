"""All that training changes, as a checkpoint's tensors and values."""

from typing import Any

from torch import Tensor

from recsys.checkpoint.load import Parts, load_whole
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.state import backlog_parts, dense_parts, table_parts
from recsys.errors import UserError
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
    described = checkpoint.values["dense_optimizer"]
    entries = [entry for state in described.values() for entry in state.values()]
    tensors = load_whole([entry["tensor"] for entry in entries if "tensor" in entry], checkpoint)
    optimizer.load_state(
        {
            parameter: {
                name: tensors[entry["tensor"]] if "tensor" in entry else entry["value"]
                for name, entry in state.items()
            }
            for parameter, state in described.items()
        }
    )
