"""From a column's raw cells to the typed values of one field."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, floats, list_lengths
from recsys.data.cells.chunk import Chunk, refuse
from recsys.data.cells.labels import labels
from recsys.data.cells.numbers import NUMBER, numbers, without_symbol
from recsys.data.cells.respelling import column_ids, id_lists
from recsys.data.cells.times import times
from recsys.data.cells.values import is_list, is_number, lists, matches, text
from recsys.data.cells.vectors import number_lists, vectors
from recsys.data.cells.words import word_lists
from recsys.data.column_format import ColumnFormat
from recsys.data.field import LIST_FIELDS, Field
from recsys.data.kinds.vector import as_matrix

Parsed = dict[Field, pa.Array]
"""Ids are dictionary-encoded strings, lists are lists of strings, and the rest is numeric."""
Values = dict[Field, list[Any]]
"""Ids as strings, numbers as floats, times as microseconds or None, and lists or None.

A list of one value stands for all rows.
"""
TIMES_PROBLEM = "doesn't hold one time for each id of {!r}, oldest first."


def is_missing(value: Any) -> bool:
    """For one of `Values`. An empty list is a value."""
    return value is None or value == "" or value != value


def values_of(parsed: Parsed) -> Values:
    """The same fields as Python values."""
    return {field: plain(cells).to_pylist() for field, cells in parsed.items()}


def dense(field: Field, values: pa.Array) -> np.ndarray:
    """[rows] numbers or [rows, width] vectors, with NaN where missing."""
    return as_matrix(values, field.width) if field.kind == "vector" else floats(values)


def length_of(parsed: Parsed) -> int:
    """The number of parsed examples."""
    return len(next(iter(parsed.values())))


def plain(values: pa.Array) -> pa.Array:
    """As a table stores them: ids as strings."""
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def take_from_both(field: Field, first: pa.Array, second: pa.Array, rows: np.ndarray) -> pa.Array:
    """These rows of `first` followed by `second`."""
    first = plain(first)
    values = pa.concat_arrays([first, plain(second).cast(first.type)]).take(rows)
    return values.dictionary_encode() if field.kind == "id" else values


def has_value(field: Field, values: pa.Array) -> np.ndarray:
    """For parsed or stored values. An empty list has none."""
    if field.kind in LIST_FIELDS:
        return list_lengths(values) > 0
    if isinstance(values, pa.DictionaryArray):
        return has_value(field, values.dictionary)[values.indices.to_numpy()]
    if field.kind == "id":
        return flags(pc.not_equal(values, ""))
    return ~flags(values.is_null(nan_is_null=True))


def is_given(chunk: Chunk, column: str) -> np.ndarray:
    """For a column of lists: false where a cell is missing, and true for an empty list."""
    cells = chunk.column(column)
    return flags(
        (cells if is_list(cells.type) else text(cells, chunk.format_of(column))).is_valid()
    )


def convert(field: Field, chunk: Chunk, formats: Mapping[str, ColumnFormat]) -> pa.Array:
    """Parse one field of a chunk, or raise `BadCells`. It depends on its arguments alone."""
    cells = chunk.column(field.column)
    form = chunk.format_of(field.column, formats.get(field.spelled_as or field.column))
    if field.label is not None:
        return labels(cells, field.label, form)
    if field.kind == "id":
        return column_ids(chunk.coded(field.column) or cells, form)
    if field.kind == "number":
        return numbers(_without_words(cells, form) if form.words_are_missing else cells, form)
    if field.kind == "time":
        return times(cells, form)
    if field.kind == "times":
        return lists(cells, field.separator, form, lambda it: times(it, form), phrases=True)
    if field.kind == "list":
        return id_lists(cells, field.separator, form)
    if field.kind == "text":
        return word_lists(cells, form)
    if field.kind == "vector":
        return vectors(cells, field.separator, field.width, form)
    ids = Field("list", field.weighs, field.separator)
    return _weights(
        number_lists(cells, field.separator, form), partial(convert, ids, chunk, formats)
    )


def check_times(field: Field, moments: pa.Array, ids: np.ndarray) -> None:
    """Refuse lists of times that don't suit histories of so many `ids`. An empty list is none."""
    lengths, items = list_lengths(moments), moments.flatten()
    refuse((lengths > 0) & (lengths != ids), TIMES_PROBLEM.format(field.weighs))
    rows, values = np.arange(len(lengths)).repeat(lengths), floats(items.cast("f8", safe=False))
    early = rows[1:][(values[1:] < values[:-1]) & (rows[1:] == rows[:-1])]
    refuse(np.bincount(early, minlength=len(lengths)) > 0, TIMES_PROBLEM.format(field.weighs))


def _without_words(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """Null where a cell is no number, or is an id that only looks like one, such as `12e45678`."""
    if is_number(cells.type):
        return cells
    words = without_symbol(text(cells, form))
    too_large = matches(words, r".*[eE]\+?0*([3-9]\d|\d{3,})|.{30,}")
    return pc.if_else(matches(words, NUMBER) & ~too_large, words, None)


def _weights(weights: pa.Array, ids: Callable[[], pa.Array]) -> pa.Array:
    """A weight may be missing where its id is missing or is padding."""
    missing = np.isnan(floats(weights.flatten()))
    if missing.any():
        lengths = list_lengths(weights)
        if np.array_equal(lengths, list_lengths(listed := ids())):
            missing &= flags(pc.not_equal(listed.flatten(), ""))
        rows = np.repeat(np.arange(len(weights)), lengths)[missing]
        problem = "holds an item that is a missing weight."
        refuse(np.bincount(rows, minlength=len(weights)) > 0, problem)
    return weights
