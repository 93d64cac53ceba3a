"""A sharded model and its dense optimizer as a checkpoint's named tensors and values."""

from typing import Any

import torch
from torch import Tensor, nn

from recsys.errors import UserError
from recsys.sharding import ShardedTables
from recsys.training.checkpoint.blocks import stored_dtype
from recsys.training.checkpoint.manifest import Checkpoint
from recsys.training.checkpoint.storage import Parts, load_tensors
from recsys.training.dense import DenseOptimizer


def table_key(table: str, piece: str) -> str:
    return f"tables.{table}.{piece}"


def table_parts(tables: ShardedTables) -> dict[str, Parts]:
    """This rank's live weights and optimizer state."""
    state = {table_key(*name): Parts(tuple(shape)) for name, (shape, _) in tables.layout().items()}
    for piece in tables.pieces():
        if piece.tensor.numel():
            boxes = state[table_key(piece.table, piece.name)].boxes
            boxes[tuple(piece.offsets)] = piece.tensor.detach()
    return state


def dense_parts(tables: ShardedTables) -> dict[str, Parts]:
    return {f"dense.{name}": Parts.whole(value) for name, value in tables.dense_state().items()}


def snapshot(
    tables: ShardedTables, optimizer: DenseOptimizer
) -> tuple[dict[str, Parts], dict[str, Any]]:
    """All that training changes: the live tensors, not copies, and the other values."""
    tensors, described = optimizer_snapshot(optimizer)
    values = {"table_step": tables.step, "dense_optimizer": described}
    return table_parts(tables) | dense_parts(tables) | tensors, values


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


def restore(checkpoint: Checkpoint, tables: ShardedTables) -> None:
    """Load the dense weights and all that the tables hold, in place. All ranks must call."""
    dense = dense_parts(tables)
    check_nothing_left(checkpoint, dense)
    load_tensors(table_parts(tables) | dense, checkpoint)
    tables.step = checkpoint.values["table_step"]
    tables.loaded()


def check_nothing_left(checkpoint: Checkpoint, dense: dict[str, Parts]) -> None:
    left = [key for key in checkpoint.tensors if key.startswith("dense.") and key not in dense]
    if left:
        raise UserError(
            f"The checkpoint {checkpoint.folder} holds {left[0]}, which this model lacks."
        )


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


def load_weights(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Load a sharded model for scoring. Each rank reads its own shards only. All ranks must call.

    Optimizer state that the model has no room for is left out, so its tables may be frozen. Only
    a table that was trained with the ensemble needs its rule, which brings its rows up to date.
    """
    tables = ShardedTables(model)
    for name in tables.shapes:
        if (
            table_key(name, "stamp") in checkpoint.tensors
            and (name, "stamp") not in tables.layout()
        ):
            raise UserError(
                f"Table {name} of {checkpoint.folder} was trained with the ensemble, "
                "and can be read only with the same optimizer."
            )
    restore(checkpoint, tables)
