"""A checkpoint's weights as evaluation saw them, for a model that doesn't have their rules."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from recsys import distributed
from recsys.checkpoint.load import check_shapes, load_tensors, read_box
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.state import (
    backlog_key,
    load_served_dense,
    reader_key,
    table_key,
    table_parts,
)
from recsys.embedding import Dtypes
from recsys.errors import UserError
from recsys.kernels.rules.program import Bound
from recsys.optim.backlog import SLOW, STAMP
from recsys.optim.ensemble_rowwise_adagrad import EVENT_SETTINGS, EnsembleRowwiseAdagrad
from recsys.sharding import Piece, ShardedTables


def weight_dtypes(source: Checkpoint, table: str) -> Dtypes:
    """What holds a table's weights exactly. Rows that are caught up have fp32's digits."""
    stored = source.tensors.get(table_key(table, "weight"))
    small = stored is not None and stored.dtype == "bfloat16" and not _lags(source, table)
    return Dtypes(weights="bf16" if small else "fp32")


def load_weights(source: Checkpoint, tables: ShardedTables) -> None:
    """Fill a model whose tables are frozen. Each rank reads its own shards. All ranks must call."""
    load_served_dense(source, tables)
    weights = table_parts(tables)
    check_shapes(weights, source)
    lagging = [name for name in tables.shapes if _lags(source, name)]
    for name in lagging:
        rule = source.identity[f"tables.{name}.optimizer"]
        is_told = backlog_key(name) in source.tensors or not _has_stamps(source, name)
        if not is_told and rule != EnsembleRowwiseAdagrad.__name__:
            raise UserError(
                f"Table {name} of {source.folder} can be read only with its own optimizer, {rule}. "
                f"Start a run with that and init_from={source.folder}, and use the new run."
            )
        del weights[table_key(name, "weight")]
    load_tensors(weights, source)

    def catch_up() -> None:
        for piece in tables.pieces():
            if piece.table in lagging:
                copy_rows(source, "weight", piece, backlog_of(source, piece.table))

    distributed.together(catch_up)
    tables.loaded()


def backlog_of(source: Checkpoint, table: str) -> Tensor | None:
    """For each stamp the matrix that catches a row up, if the table's stored rows lag."""
    if not _has_stamps(source, table):
        return None
    if (key := backlog_key(table)) in source.tensors:
        return read_box(source, key)
    # The matrices are optional in a checkpoint, and follow from the ensemble's settings.
    settings = {
        name: source.identity[f"tables.{table}.optimizer.{name}"] for name in EVENT_SETTINGS
    }
    timeline = EnsembleRowwiseAdagrad(**settings).new_timeline()
    return torch.from_numpy(timeline.after(source.values["table_step"]).matrices)


def _lags(source: Checkpoint, table: str) -> bool:
    return _has_stamps(source, table) or reader_key(table) in source.tensors


def _has_stamps(source: Checkpoint, table: str) -> bool:
    return table_key(table, STAMP) in source.tensors


def copy_rows(
    source: Checkpoint,
    origin: str,
    piece: Piece,
    catch_up: Tensor | None,
    new_rows: np.ndarray | None = None,
) -> None:
    """Fill `piece` from its table's stored array `origin`, with its idle steps, a block at a time.

    `catch_up` is from `backlog_of`. `new_rows` gives each stored row's place, or -1 for none.
    """
    key, reader = table_key(piece.table, origin), None
    if reader_key(piece.table) in source.tensors and origin != STAMP:
        reader = Bound.from_json(read_box(source, reader_key(piece.table)).numpy().tobytes())
    width = source.tensors[table_key(piece.table, "weight")].shape[1]

    def stored(name: str, rows: slice) -> Tensor:
        return read_box(source, table_key(piece.table, name), [rows, *columns][: 2 - bool(reader)])

    def after_events(name: str, rows: slice) -> Tensor:
        if name != "weight" or catch_up is None:
            return stored(name, rows)
        matrices = catch_up[stored(STAMP, rows).long()]
        return matrices[:, :1] * stored(name, rows) + matrices[:, 1:2] * stored(SLOW, rows)

    def present(rows: slice) -> Tensor:
        if reader is None:
            return after_events(origin, rows)
        arrays = {it: after_events(it, rows).float() for it in reader.inputs(origin)}
        values = reader.result(origin, {k: v.view(len(v), -1) for k, v in arrays.items()}, width)
        return values[:, columns[0] if columns else 0]

    target, (top, *left) = piece.tensor.detach(), piece.offsets
    columns = [slice(at, at + target.shape[1]) for at in left]
    edges = {source.tensors[key].shape[0]}
    for box in source.tensors[key].chunks:
        edges.update(range(box.offsets[0], box.offsets[0] + box.sizes[0], box.block_rows))
    for start, stop in pairwise(sorted(edges)):
        rows = np.arange(start, stop) if new_rows is None else new_rows[start:stop]
        (mine,) = np.nonzero((rows >= top) & (rows < top + len(target)))
        if not len(mine):
            continue
        values = present(slice(start, stop))
        places = torch.from_numpy(rows[mine] - top).to(target.device)
        target[places] = values[torch.from_numpy(mine)].to(target)
