"""Starting a new run from an old one's weights and state, whose ids sat in other rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys import comm
from recsys.data import Carried
from recsys.errors import UserError
from recsys.sharding import ShardedTables
from recsys.training.checkpoint.blocks import blocks
from recsys.training.checkpoint.identity import differences
from recsys.training.checkpoint.manifest import Checkpoint
from recsys.training.checkpoint.state import (
    check_nothing_left,
    dense_parts,
    restore_optimizer,
    table_key,
)
from recsys.training.checkpoint.storage import load_tensors
from recsys.training.dense import DenseOptimizer


def warm_start(
    source: Checkpoint,
    carried: Mapping[str, Carried],
    tables: ShardedTables,
    optimizer: DenseOptimizer,
    identity: Mapping[str, Any],
) -> str:
    """Copy what the freshly built model shares with `source`, and return an account of it.

    State comes along where the optimizer's class is the same. All ranks must call.
    """
    lines = [f"Starting from {source.folder}:"]
    maps: dict[str, Carried | None] = {}
    with_state: dict[str, bool] = {}
    for name in tables.shapes:
        if table_key(name, "weight") not in source.tensors:
            lines.append(f"  {name}: a new table")
            continue
        maps[name] = rows = carried.get(name) or carried.get(name.removesuffix("_linear"))
        with_state[name] = _check_table(source, name, rows, tables, identity)
        counts = f"all {tables.shapes[name][0]:,} rows kept"
        if rows:
            counts = f"{rows.kept:,} kept, {rows.added:,} added, {rows.dropped:,} dropped"
        fresh = "; its optimizer is another, so that starts afresh"
        lines.append(f"  {name}: {counts}{'' if with_state[name] else fresh}")
    for key in source.tensors:
        name = key.removeprefix("tables.").removesuffix(".weight")
        if key == table_key(name, "weight") and name not in tables.shapes:
            lines.append(f"  {name}: left behind, since this model has no such table")

    dense = dense_parts(tables)
    try:
        check_nothing_left(source, dense)
        load_tensors(dense, source)
    except UserError as error:
        raise UserError(f"init_from needs the same dense model as the old run. {error}") from None
    if _same_class(source.identity, identity):
        restore_optimizer(source, optimizer)
    else:
        lines.append("  The dense optimizer is another, so it starts afresh.")

    def copy_tables() -> None:
        for piece in tables.pieces():
            key = table_key(piece.table, piece.name)
            if key in source.tensors and (piece.name == "weight" or with_state[piece.table]):
                _copy_rows(source, key, maps[piece.table], piece.tensor.detach(), piece.offsets)

    # Adam's bias correction and the ensemble's stamps go with the old count of steps.
    tables.start_at(source.values["table_step"])
    comm.together(copy_tables)
    tables.loaded()
    return "\n".join(lines)


def _same_class(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return then.get("dense_optimizer._target_") == now.get("dense_optimizer._target_")


def _check_table(
    source: Checkpoint,
    name: str,
    carried: Carried | None,
    tables: ShardedTables,
    identity: Mapping[str, Any],
) -> bool:
    """Refuse a table that cannot be carried over; return whether its state can be."""
    (old_rows, old_dim), (rows, dim) = (
        source.tensors[table_key(name, "weight")].shape,
        tables.shapes[name],
    )
    if old_dim != dim or old_rows != (len(carried.new_rows) if carried else rows):
        raise UserError(
            f"init_from: table {name} is {old_rows:,} x {old_dim} in {source.folder}, which does "
            f"not map to {rows:,} x {dim} here. Use the old run's width and feature settings."
        )
    rule = f"tables.{name}.optimizer"
    if table_key(name, "stamp") in source.tensors:
        # Its stored rows lag behind by some events, which only the same ensemble can replay.
        then, now = (
            {k: v for k, v in side.items() if k == rule or _is_ensemble_key(k, rule)}
            for side in (source.identity, identity)
        )
        changed = differences(then, now)
        if (name, "stamp") not in tables.layout() and not changed:
            changed = [f"  tables.{name}.frozen: was False, now True"]
        if changed:
            raise UserError(
                "\n".join([f"init_from: table {name} must keep the old run's ensemble:", *changed])
            )
    return bool(source.identity.get(rule) == identity.get(rule))


def _is_ensemble_key(key: str, rule: str) -> bool:
    return key.startswith((f"{rule}.step_", f"{rule}.ema_reset"))


def _copy_rows(
    source: Checkpoint, key: str, carried: Carried | None, target: Tensor, offsets: tuple[int, ...]
) -> None:
    """Read, a block at a time, the old rows that now belong in `target`."""
    target = target if target.dim() == 2 else target[:, None]
    top, left = (*offsets, 0)[:2]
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
            if len(mine):
                values = block.read().reshape(block.rows, -1)[torch.from_numpy(mine)]
                places = torch.from_numpy(rows[mine] - top).to(target.device)
                values = values[:, low - old_left : high - old_left].to(target)
                target[places, low - left : high - left] = values
