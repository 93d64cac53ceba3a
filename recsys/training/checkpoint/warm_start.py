"""Starting a new run from an old one's weights and state, whose ids sat in other rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys import comm
from recsys.data.vocabulary import Carried
from recsys.errors import UserError
from recsys.optim import EnsembleRowwiseAdagrad
from recsys.optim.backlog import Timeline
from recsys.sharding import Piece, ShardedTables
from recsys.training.checkpoint.blocks import Block, blocks
from recsys.training.checkpoint.manifest import Checkpoint, DamagedCheckpointError
from recsys.training.checkpoint.state import (
    check_nothing_left,
    dense_parts,
    restore_optimizer,
    table_key,
)
from recsys.training.checkpoint.storage import load_tensors
from recsys.training.dense import DenseOptimizer

_ENSEMBLE_KEYS = {"step_mode", "step_ema", "step_swap", "step_start", "step_ema_coef", "ema_reset"}


@dataclass(frozen=True)
class _Transfer:
    """How one table gets from the old run to the new."""

    carried: Carried | None
    """None where every row stays in its place."""
    origins: dict[str, str]
    """For each array that is filled, the old array that fills it."""
    catch_up: Tensor | None
    """The old ensemble's matrices by stamp, where the new table cannot take over its backlog."""
    account: str


def warm_start(
    source: Checkpoint,
    carried: Mapping[str, Carried],
    tables: ShardedTables,
    optimizer: DenseOptimizer,
    identity: Mapping[str, Any],
) -> str:
    """Copy what the freshly built model shares with `source`, and return an account of it.

    All ranks must call.
    """
    names = (key.removeprefix("tables.").removesuffix(".weight") for key in source.tensors)
    old_tables = [name for name in names if table_key(name, "weight") in source.tensors]
    transfers = {
        name: _plan_transfer(source, name, carried, tables, identity)
        for name in tables.shapes
        if name in old_tables
    }
    lines = [f"Starting from {source.folder}:"]
    lines += [f"  {name}: {transfer.account}" for name, transfer in transfers.items()]
    lines += [f"  {name}: a new table" for name in tables.shapes if name not in transfers]
    lines += [f"  {name}: not in this model" for name in old_tables if name not in transfers]

    dense = dense_parts(tables)
    try:
        check_nothing_left(source, dense)
        load_tensors(dense, source)
    except DamagedCheckpointError:
        raise
    except UserError as error:
        raise UserError(f"init_from needs the same dense model as the old run. {error}") from None
    # Other arguments, such as `amsgrad` or `momentum`, decide which state there is.
    if _changed(source.identity, identity, "dense_optimizer.") <= {"lr", "weight_decay"}:
        restore_optimizer(source, optimizer)
    else:
        lines.append("  The dense optimizer has changed, so it starts afresh.")

    def copy_tables() -> None:
        for piece in tables.pieces():
            if piece.table in transfers and piece.name in transfers[piece.table].origins:
                _copy_rows(source, piece, transfers[piece.table])

    # Adam's bias correction and the ensemble's stamps go with the old count of steps.
    tables.start_at(source.values["table_step"])
    comm.together(copy_tables)
    tables.loaded()
    return "\n".join(lines)


def _changed(then: Mapping[str, Any], now: Mapping[str, Any], prefix: str) -> set[str]:
    keys = [key for key in {*then, *now} if key.startswith(prefix)]
    return {key.removeprefix(prefix) for key in keys if then.get(key) != now.get(key)}


def _plan_transfer(
    source: Checkpoint,
    name: str,
    maps: Mapping[str, Carried],
    tables: ShardedTables,
    identity: Mapping[str, Any],
) -> _Transfer:
    carried = maps.get(name) or maps.get(name.removesuffix("_linear"))
    old_rows, old_dim = source.tensors[table_key(name, "weight")].shape
    rows, dim = tables.shapes[name]
    if old_dim != dim or old_rows != (len(carried.new_rows) if carried else rows):
        raise UserError(
            f"init_from: table {name} is {old_rows:,} x {old_dim} in {source.folder}, which does "
            f"not map to {rows:,} x {dim} here. Use the old run's width and feature settings."
        )
    key = f"tables.{name}.optimizer"
    arrays = {array for table, array in tables.layout() if table == name}
    kept = {array for array in arrays if table_key(name, array) in source.tensors}
    if source.identity[key] != identity[key]:
        kept = {"weight"}
    if _changed(source.identity, identity, f"{key}.") & _ENSEMBLE_KEYS:
        kept -= {"ema", "stamp"}

    origins = {array: array for array in kept}
    rule = tables.options[name].optimizer
    if isinstance(rule, EnsembleRowwiseAdagrad) and rule.starts_from_weights:
        origins.setdefault("ema", "weight")
    catch_up = None
    if table_key(name, "stamp") in source.tensors and "stamp" not in kept:
        old = EnsembleRowwiseAdagrad(**{k: source.identity[f"{key}.{k}"] for k in _ENSEMBLE_KEYS})
        catch_up = torch.from_numpy(Timeline(old).after(source.values["table_step"]).matrices)

    account = f"all {rows:,} rows kept"
    if carried:
        account = f"{carried.kept:,} kept, {carried.added:,} added, {carried.dropped:,} dropped"
    if fresh := sorted(arrays - kept - {"stamp"}):
        account += f"; the optimizer has changed, so its state {', '.join(fresh)} starts afresh"
    return _Transfer(carried, origins, catch_up, account)


def _copy_rows(source: Checkpoint, piece: Piece, transfer: _Transfer) -> None:
    """Read, a block at a time, the old rows that now belong in `piece`."""
    origin, carried = transfer.origins[piece.name], transfer.carried
    key = table_key(piece.table, origin)
    target = piece.tensor.detach() if piece.tensor.dim() == 2 else piece.tensor.detach()[:, None]
    top, left = (*piece.offsets, 0)[:2]
    for chunk in source.tensors[key].chunks:
        old_top, old_left = (*chunk.offsets, 0)[:2]
        low = max(left, old_left)
        high = min(left + target.shape[1], old_left + (*chunk.sizes, 1)[1])
        if low >= high:
            continue
        for block in blocks(source, key, chunk):
            start, stop = old_top + block.first, old_top + block.first + block.rows
            rows = carried.new_rows[start:stop] if carried else np.arange(start, stop)
            (mine,) = np.nonzero((rows >= top) & (rows < top + len(target)))
            if not len(mine):
                continue
            values = block.read().reshape(block.rows, -1)
            if origin == "weight" and transfer.catch_up is not None:
                ema, stamp = (_beside(source, piece.table, n, block) for n in ("ema", "stamp"))
                matrices = transfer.catch_up[stamp.long()]
                values = matrices[:, :1] * values + matrices[:, 1:2] * ema
            values = values[torch.from_numpy(mine), low - old_left : high - old_left]
            places = torch.from_numpy(rows[mine] - top).to(target.device)
            target[places, low - left : high - left] = values.to(target)


def _beside(source: Checkpoint, table: str, array: str, block: Block) -> Tensor:
    """The rows of `block` in another array of the same shard."""
    key, start, stop = table_key(table, array), block.first, block.first + block.rows
    chunk = next(c for c in source.tensors[key].chunks if c.offsets[0] == block.chunk.offsets[0])
    found = blocks(source, key, chunk, start, stop)
    return torch.cat([b.read()[max(0, start - b.first) : stop - b.first] for b in found])
