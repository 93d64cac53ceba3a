"""A sharded model as a checkpoint's named tensors."""

import torch

from recsys.checkpoint.load import LocalShards, load_tensors
from recsys.checkpoint.manifest import Checkpoint
from recsys.errors import UserError
from recsys.sharding import ShardedTables


def table_key(table: str, array: str) -> str:
    """The name, in a checkpoint, of one of a table's arrays."""
    return f"tables.{table}.{array}"


def table_parts(tables: ShardedTables) -> dict[str, LocalShards]:
    """This rank's live weights and optimizer state."""
    state = {
        table_key(*name): LocalShards(tuple(shape)) for name, (shape, _) in tables.layout().items()
    }
    for piece in tables.pieces():
        if piece.tensor.numel():
            boxes = state[table_key(piece.table, piece.name)].boxes
            boxes[tuple(piece.offsets)] = piece.tensor.detach()
    return state


def backlog_key(table: str) -> str:
    """The name, in a checkpoint, of a table's ensemble backlog."""
    return f"backlogs.{table}"


def backlog_parts(tables: ShardedTables) -> dict[str, LocalShards]:
    """What catches lagging rows up, so that the weights can be read without their rule."""
    return {
        backlog_key(shard.table): LocalShards.whole(torch.from_numpy(backlog.matrices))
        for shard in tables.shards
        if (backlog := shard.backlog())
    }


def dense_parts(tables: ShardedTables) -> dict[str, LocalShards]:
    """The model's dense weights and buffers, by their names in a checkpoint."""
    return {
        f"dense.{name}": LocalShards.whole(value) for name, value in tables.dense_state().items()
    }


def restore(checkpoint: Checkpoint, tables: ShardedTables) -> None:
    """Load the dense weights and all that the tables hold, in place. All ranks must call."""
    dense = dense_parts(tables)
    check_nothing_left(checkpoint, dense)
    load_tensors(table_parts(tables) | dense, checkpoint)
    tables.step = checkpoint.values["table_step"]
    tables.loaded()


def check_nothing_left(checkpoint: Checkpoint, dense: dict[str, LocalShards]) -> None:
    """Refuse a checkpoint that holds a dense tensor which the model lacks."""
    left = [key for key in checkpoint.tensors if key.startswith("dense.") and key not in dense]
    if left:
        raise UserError(
            f"The checkpoint {checkpoint.folder} holds {left[0]}, which this model lacks."
        )
