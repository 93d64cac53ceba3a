"""Parsed values that are kept in tables: a side table's rows, and each owner's latest values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.arrays import whole
from recsys.data.cells.chunk import find_column
from recsys.data.encoder.fields import Parsed, plain
from recsys.data.field import Field

Newer = dict[Field, dict[int, Any]]
"""By field and row, Python values that replace a table's, or lie beyond its end."""


def stored_name(field: Field) -> str:
    """The name of a field's column in a stored table."""
    return f"{field.kind}{field.width or ''}:{field.separator}:{field.column}"


def stored_table(parsed: Parsed, rows: np.ndarray, fields: Sequence[Field]) -> pa.Table:
    """Some examples' fields as a table, with a column for each."""
    return pa.table({stored_name(field): plain(parsed[field].take(rows)) for field in fields})


def stored_values(
    table: pa.Table, rows: np.ndarray, fields: Sequence[Field], newer: Newer | None = None
) -> Parsed:
    """Those of `fields` that the table has."""
    parsed = {}
    for field in fields:
        if (name := stored_name(field)) in table.column_names:
            values = take_stored(field, table[name], rows)
            if changed := (newer or {}).get(field):
                values = _replaced(values, [changed.get(row) for row in rows.tolist()])
            parsed[field] = values.dictionary_encode() if field.kind == "id" else values
    return parsed


def take_stored(field: Field, column: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    """A row that the column lacks, such as -1, holds what an empty cell is parsed as."""
    return _taken(field.kind, column, rows)


def with_newer(table: pa.Table, newer: Newer, rows: int) -> pa.Table:
    """The table with so many rows, and with its newer values in place."""
    changes, columns = {stored_name(field): its for field, its in newer.items()}, {}
    for name in table.column_names:
        values = _taken(name.partition(":")[0], table[name], places := np.arange(rows))
        if changed := changes.get(name):
            places[list(changed)] = rows + np.arange(len(changed))
            values = pa.concat_arrays([values, pa.array(changed.values(), values.type)]).take(
                places
            )
        columns[name] = values
    return pa.table(columns)


def column_for(field: Field, table: pa.Table) -> pa.ChunkedArray | None:
    """In a table of another run, whose files may spell the column's name another way."""
    name = find_column(stored_name(field), table.column_names)
    return None if name is None else table[name]


def _taken(kind: str, column: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    values = whole(column).take(pa.array(rows, mask=(rows < 0) | (rows >= len(column))))
    missing = {"id": "", "number": np.nan, "time": None}.get(kind, [])
    return values.fill_null(pa.scalar(missing, values.type)) if values.null_count else values


def _replaced(values: pa.Array, others: list[Any]) -> pa.Array:
    """With those of `others` that aren't None."""
    is_given = np.array([it is not None for it in others], bool)
    both = pa.concat_arrays([values, pa.array(others, values.type)])
    return both.take(np.arange(len(values)) + is_given * len(values))
