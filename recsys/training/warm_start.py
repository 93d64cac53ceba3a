"""Starting a new run from an old one's weights and state, whose ids sat in other rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from recsys import distributed
from recsys.checkpoint.id_maps import map_key, map_parts, stored_entries
from recsys.checkpoint.load import load_tensors
from recsys.checkpoint.manifest import Checkpoint, DamagedCheckpointError
from recsys.checkpoint.state import load_served_dense, table_key
from recsys.checkpoint.weights import backlog_of, copy_rows
from recsys.data import Dataset
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.vocabulary import Carried
from recsys.data.stream.stream import Stream
from recsys.embedding.shard import Shard
from recsys.errors import UserError
from recsys.growing.carrying import entries_of, into_fixed, into_growing
from recsys.growing.id_maps import IdMaps
from recsys.models.layers.tables import LINEAR_SUFFIX
from recsys.optim.lazy import AVERAGE
from recsys.sharding import ShardedTables
from recsys.training.step import TrainingStep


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

    def unfilled(self, shard: Shard) -> slice | None:
        """The span of the shard's local rows that no old row fills."""
        if self.carried is None:
            return None
        new_rows, held = self.carried.new_rows, shard.spec.region.rows
        empty = np.ones(shard.rows, bool)
        empty[new_rows[(new_rows >= held.start) & (new_rows < held.stop)] - held.start] = False
        (rows,) = np.nonzero(empty)
        return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else None


def warm_start(
    source: Checkpoint, data: Dataset | Stream, step: TrainingStep, identity: Mapping[str, Any]
) -> str:
    """Copy what the freshly built model shares with `source`, and return an account of it.

    Its tables may be blank: rows that `source` lacks get initial weights. All ranks must call.
    """
    tables, carried = step.tables, data.carried | _carry_ids(source, data.encoder, step.maps)
    map_of = step.growing.map_of if step.growing else {}
    carried |= {name: carried[table] for name, table in map_of.items() if table in carried}
    names = (key.removeprefix("tables.").removesuffix(".weight") for key in source.tensors)
    old_tables = [name for name in names if table_key(name, "weight") in source.tensors]
    shared = [name for name in tables.shapes if name in old_tables]
    transfers = distributed.together(
        lambda: {name: _plan_transfer(source, name, carried, tables, identity) for name in shared}
    )
    refitted = ", refitted on its run's held-out rows" * (source.refit_of is not None)
    lines = [f"Starting from {source.folder}{refitted}:"]
    lines += [f"  {name}: {transfer.account}" for name, transfer in transfers.items()]
    lines += [f"  {name}: a new table" for name in tables.shapes if name not in transfers]
    lines += [f"  {name}: not in this model" for name in old_tables if name not in transfers]

    try:
        load_served_dense(source, tables)
    except DamagedCheckpointError:
        raise
    except UserError as error:
        raise UserError(f"init_from needs the same dense model as the old run. {error}") from None
    # Other arguments, such as `amsgrad` or `momentum`, decide which state there is.
    if _changed(source.identity, identity, "dense_optimizer.") <= {"lr", "weight_decay"}:
        step.optimizer.restore(source)
    else:
        lines.append("  The dense optimizer has changed, so it starts afresh.")

    def fill_tables() -> None:
        for shard in tables.shards:
            if shard.table not in transfers:
                shard.initialise()
            elif rows := transfers[shard.table].unfilled(shard):
                shard.initialise(rows)
        for piece in tables.pieces():
            transfer = transfers.get(piece.table)
            if transfer and (origin := transfer.origins.get(piece.name)):
                new_rows = transfer.carried.new_rows if transfer.carried else None
                copy_rows(source, origin, piece, transfer.catch_up, new_rows)

    # Adam's bias correction and the ensemble's stamps go with the old count of steps.
    tables.start_at(source.values["table_step"])
    distributed.together(fill_tables)
    tables.loaded()
    return "\n".join(lines)


def _carry_ids(source: Checkpoint, encoder: Encoder, maps: IdMaps) -> dict[str, Carried]:
    """Fill `maps` with the old run's ids. Returns the tables that grow in either run.

    All ranks must call.
    """
    old, new = Encoder.load(source.encoder_folder).transforms, encoder.transforms
    carried = {}
    for table in (*new.vocabularies, *maps.growths):
        if table in old.schema.growing:
            entries = distributed.together(partial(stored_entries, source, table))
        elif table in old.vocabularies and table in maps.growths:
            entries = entries_of(old.vocabularies[table])
        elif table in old.schema.tables and table in maps.growths:
            raise UserError(
                f"init_from: table {table} has no raw ids in {source.folder}, so its rows can't be "
                "given to a growing table. Use the old run's feature settings."
            )
        else:
            continue
        if (growth := maps.growths.get(table)) is None:
            carried[table] = into_fixed(entries, new.vocabularies[table])
            continue
        carried[table] = into_growing(entries, growth)
        rows = carried[table].new_rows[1:]
        for name, number, held in maps.held():
            if name == table:
                its = growth.rows_of(number)
                mine = (rows >= its.start) & (rows < its.stop)
                held.entries[rows[mine] - its.start] = entries[mine]
        then = (source.identity.get(f"tables.{table}.{key}") for key in ("capacity", "admit_after"))
        if tuple(then) == (growth.capacity, growth.admit_after):
            key = map_key(table, "waiting")
            load_tensors({key: map_parts(maps)[key]}, source)
    maps.loaded()
    return carried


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
    carried = maps.get(name) or maps.get(name.removesuffix(LINEAR_SUFFIX))
    old_rows, old_dim = source.tensors[table_key(name, "weight")].shape
    rows, dim = tables.shapes[name]
    if old_dim != dim or old_rows != (len(carried.new_rows) if carried else rows):
        raise UserError(
            f"init_from: table {name} is {old_rows:,} x {old_dim} in {source.folder}, which does "
            f"not map to {rows:,} x {dim} here. Use the old run's width and feature settings."
        )
    key = f"tables.{name}.optimizer"
    # Rows arrive with their idle steps applied, so the clocks and the moving average start afresh.
    rule = None if tables.options[name].frozen else tables.options[name].optimizer
    was_averaged = table_key(name, AVERAGE) in source.tensors
    declared = rule.stored_arrays() if rule else {}
    same_rule = source.identity[key] == identity[key]
    changed = _changed(source.identity, identity, f"{key}.")
    kept = {"weight"} | {
        array
        for array, stored in declared.items()
        if same_rule and table_key(name, array) in source.tensors
        if not (stored.by_events and (was_averaged or changed & stored.by_events))
    }
    origins = {array: "weight" for array, stored in declared.items() if stored.starts_from_weights}
    origins |= {array: array for array in kept}
    keeps_backlog = any(declared[array].by_events for array in kept - {"weight"})
    catch_up = None if keeps_backlog else backlog_of(source, name)

    account = f"all {rows:,} rows kept"
    if carried:
        account = f"{carried.kept:,} kept, {carried.added:,} added, {carried.dropped:,} dropped"
    if fresh := sorted(set(rule.states if rule else ()) - kept):
        was_frozen = source.identity[f"tables.{name}.frozen"]
        cause = "it was frozen" if was_frozen else "the optimizer has changed"
        account += f"; {cause}, so its state {', '.join(fresh)} starts afresh"
    return _Transfer(carried, origins, catch_up, account)
