"""Reading side tables, and keeping the rows of an earlier run's that they lack."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import Chunk, Malformed, fold
from recsys.data.encoder.fields import plain
from recsys.data.encoder.parsing import Parser, Side
from recsys.data.encoder.stored_values import column_for, stored_name, take_stored
from recsys.data.encoder.transforms import Transforms
from recsys.data.field import Field
from recsys.data.readers.source import Source
from recsys.data.schema import Schema
from recsys.data.schema_inference.sources import Sources
from recsys.errors import UserError

_IDLE = "idle"


def read_sides(
    sources: Sources, schema: Schema, malformed: Malformed, earlier: Transforms | None
) -> tuple[list[Side], int]:
    """With the rows of an `earlier` run's that they lack, and how many rows are their own."""
    sides = [
        _read_side(it.source, it.key, it.side_key, it.columns, schema, malformed)
        for it in sources.sides
    ]
    own_rows = sum(len(side.table) for side in sides)
    return [
        _with_earlier_rows(it, earlier.sides, schema) if earlier else it for it in sides
    ], own_rows


def _read_side(
    source: Source,
    key: str,
    side_key: str,
    columns: Collection[str],
    schema: Schema,
    malformed: Malformed,
) -> Side:
    """Parse what the schema needs of `columns`. Rows may repeat, but a key has one meaning."""
    fields = [field for field in schema.fields(labels=False) if field.column in columns]
    parser = Parser(schema, [Field("id", side_key, spelled_as=key), *fields])
    names = ["key", *map(stored_name, fields)]
    chunks, tables = [], []
    for parsed, chunk in parser.read(source, malformed):
        arrays = list(map(plain, parsed.values()))
        chunks.append(chunk)
        tables.append(pa.table(arrays, names=names))
    if not sum(map(len, tables)):
        raise UserError(f"{source.path} holds no rows.")
    table = pa.concat_tables(tables).combine_chunks()
    first = pc.index_in(table["key"], table["key"]).to_numpy()
    keyed = pc.not_equal(table["key"], "").to_numpy()
    is_first = first == np.arange(len(table))
    for row in np.flatnonzero(keyed & ~is_first):
        # As text, since NaN equals nothing.
        if len({repr(table.slice(it, 1).to_pylist()) for it in (row, first[row])}) > 1:
            raise UserError(
                f"{next(_locations(chunks, int(row)))}, column {side_key!r}: {table['key'][row]} "
                "appears again with other values. A side table needs one row for each key."
            )
    return Side(key, table.filter(keyed & is_first))


def _locations(chunks: list[Chunk], row: int) -> Iterator[str]:
    for chunk in chunks:
        if 0 <= row < len(chunk):
            yield chunk.locate(row)
        row -= len(chunk)


def idle_of(side: Side) -> np.ndarray:
    """For each row, the runs since its key was in a side table's file or in the log."""
    if _IDLE in side.table.column_names:
        return side.table[_IDLE].to_numpy()
    return np.zeros(len(side.table), np.int32)


def _with_earlier_rows(side: Side, earlier: Sequence[Side], schema: Schema) -> Side:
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
