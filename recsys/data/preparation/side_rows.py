"""The rows of an earlier run's side tables that the new ones lack."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import fold
from recsys.data.encode.parsing import Side, column_for, stored_name, take_stored
from recsys.data.schema import Schema

_IDLE = "idle"


def idle_of(side: Side) -> np.ndarray:
    """For each row, the runs since its key was in a side table's file or in the log."""
    if _IDLE in side.table.column_names:
        return side.table[_IDLE].to_numpy()
    return np.zeros(len(side.table), np.int32)


def with_earlier_rows(side: Side, earlier: Sequence[Side], schema: Schema) -> Side:
    """From the earlier table of the same key that shares the most columns. Others are missing."""
    fields = [f for f in schema.fields(labels=False) if stored_name(f) in side.table.column_names]

    def shared(old: Side) -> int:
        return sum(column_for(field, old.table) is not None for field in fields)

    old = max((it for it in earlier if fold(it.key) == fold(side.key)), key=shared, default=None)
    if old is None or (fields and not shared(old)):
        return side
    rows = np.flatnonzero(side.keys.find(old.keys.ids) < 0)
    columns = {"key": old.keys.ids.take(rows)}
    for field in fields:
        name, stored = stored_name(field), column_for(field, old.table)
        if stored is None:
            stored = pa.chunked_array([pa.nulls(len(old.table), side.table[name].type)])
        columns[name] = take_stored(field, stored, rows)
    table = pa.concat_tables([side.table, pa.table(columns).cast(side.table.schema)])
    idle = np.append(idle_of(side), idle_of(old)[rows] + 1)
    return Side(side.key, table.append_column(_IDLE, [idle]).combine_chunks())


def without_idle_rows(side: Side, met: np.ndarray, drop_after: int | None) -> Side:
    """`met` marks the rows whose key is in the log."""
    if _IDLE not in side.table.column_names:
        return side
    idle = idle_of(side) * ~met
    table = side.table.drop_columns(_IDLE).append_column(_IDLE, [idle])
    return Side(side.key, table.filter(idle < (drop_after or np.inf)).combine_chunks())
