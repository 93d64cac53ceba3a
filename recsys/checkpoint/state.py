"""A sharded model as a checkpoint's named tensors."""

import torch

from recsys.checkpoint.load import LocalShards, load_tensors, load_whole
from recsys.checkpoint.manifest import Checkpoint
from recsys.errors import UserError
from recsys.optim.lazy import Clocks
from recsys.sharding import ShardedTables

AVERAGE = "average."
"""In place of `dense.`, it begins the name of a dense tensor's moving average."""
_CLOCKS = "clocks."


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


def reader_key(table: str) -> str:
    """The name, in a checkpoint, of the program that catches a table's idle rows up."""
    return f"readers.{table}"


def backlog_parts(tables: ShardedTables) -> dict[str, LocalShards]:
    """What catches lagging rows up, so that the weights can be read without their rule."""
    found = {}
    for shard in tables.shards:
        if backlog := shard.backlog():
            found[backlog_key(shard.table)] = torch.from_numpy(backlog.matrices)
        if lazy := shard.lazy:
            text = bytearray(lazy.reader(shard.cols, training=False).to_json(), "ascii")
            found[reader_key(shard.table)] = torch.frombuffer(text, dtype=torch.uint8)
            found[f"{_CLOCKS}{shard.table}"] = torch.tensor(lazy.now, dtype=torch.float64)
    return {key: LocalShards.whole(tensor) for key, tensor in found.items()}


def dense_parts(tables: ShardedTables) -> dict[str, LocalShards]:
    """The model's dense weights and buffers, by their names in a checkpoint."""
    return {
        f"dense.{name}": LocalShards.whole(value) for name, value in tables.dense_state().items()
    }


def load_served_dense(checkpoint: Checkpoint, tables: ShardedTables) -> None:
    """Load the dense weights that evaluation saw, which may be averages. All ranks must call."""
    check_nothing_left(checkpoint, dense := dense_parts(tables))
    averages = {key: key.replace("dense.", AVERAGE, 1) for key in dense}
    stored = {key: it if it in checkpoint.tensors else key for key, it in averages.items()}
    load_tensors({stored[key]: part for key, part in dense.items()}, checkpoint)


def restore(checkpoint: Checkpoint, tables: ShardedTables) -> None:
    """Load the dense weights and all that the tables hold, in place. All ranks must call."""
    dense = dense_parts(tables)
    check_nothing_left(checkpoint, dense)
    load_tensors((parts := table_parts(tables)) | dense, checkpoint)
    for piece in (it for it in tables.pieces() if it.tensor.numel()):
        # Shards of the same rows and other columns each have a copy of those rows' clocks.
        loaded = parts[table_key(piece.table, piece.name)].boxes[tuple(piece.offsets)]
        if loaded.data_ptr() != piece.tensor.data_ptr():
            piece.tensor.copy_(loaded)
    clocks = load_whole([key for key in checkpoint.tensors if key.startswith(_CLOCKS)], checkpoint)
    for shard in tables.shards:
        if lazy := shard.lazy:
            steps, rates, age = clocks[f"{_CLOCKS}{shard.table}"].tolist()
            shard.rule = lazy.at(Clocks(int(steps), rates, int(age)))
    tables.step = checkpoint.values["table_step"]
    tables.loaded()


def check_nothing_left(checkpoint: Checkpoint, dense: dict[str, LocalShards]) -> None:
    """Refuse a checkpoint that holds a dense tensor which the model lacks."""
    left = [key for key in checkpoint.tensors if key.startswith("dense.") and key not in dense]
    if left:
        raise UserError(
            f"The checkpoint {checkpoint.folder} holds {left[0]}, which this model lacks."
        )
