"""From a column's raw cells to the typed values of one field."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import Chunk, Notation, refuse
from recsys.data.cells.labels import labels
from recsys.data.cells.numbers import NUMBER, numbers, without_symbol
from recsys.data.cells.respelling import column_ids, id_lists
from recsys.data.cells.times import times
from recsys.data.cells.values import flags, is_list, is_number, list_lengths, matches, text
from recsys.data.cells.vectors import as_matrix, number_lists, vectors
from recsys.data.cells.words import word_lists
from recsys.data.schema import LIST_FIELDS, Field

Parsed = dict[Field, pa.Array]
"""Ids are dictionary-encoded strings, lists are lists of strings, and the rest is numeric."""


def floats(array: pa.Array) -> np.ndarray:
    """With NaN where missing."""
    return array.to_numpy(zero_copy_only=False)


def dense(field: Field, values: pa.Array) -> np.ndarray:
    """[rows] numbers or [rows, width] vectors, with NaN where missing."""
    return as_matrix(values, field.width) if field.kind == "vector" else floats(values)


def length_of(parsed: Parsed) -> int:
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


def is_given(cells: pa.Array, notation: Notation) -> np.ndarray:
    """For raw cells of lists: false where one is missing, and true for an empty list."""
    return flags((cells if is_list(cells.type) else text(cells, notation)).is_valid())


def convert(field: Field, chunk: Chunk) -> pa.Array:
    cells, column, notation = chunk.column(field.column), field.column, chunk.notation
    if field.label is not None:
        return labels(cells, column, field.label, notation)
    if field.kind == "id":
        return column_ids(cells, column, notation)
    if field.kind == "number":
        if notation.settled("words", column):
            cells = _without_words(cells, notation)
        return numbers(cells, column, notation)
    if field.kind == "time":
        return times(cells, column, notation)
    if field.kind == "list":
        return id_lists(cells, field.spelled_as or column, field.separator, notation)
    if field.kind == "text":
        return word_lists(cells, notation)
    if field.kind == "vector":
        return vectors(cells, column, field.separator, field.width, notation)
    return _weights(field, chunk)


def _without_words(cells: pa.Array, notation: Notation) -> pa.Array:
    """Null where a cell is no number, or is an id that only looks like one, such as `12e45678`."""
    if is_number(cells.type):
        return cells
    words = without_symbol(text(cells, notation))
    too_large = matches(words, r".*[eE]\+?0*([3-9]\d|\d{3,})|.{30,}")
    return pc.if_else(matches(words, NUMBER) & ~too_large, words, None)


def _weights(field: Field, chunk: Chunk) -> pa.Array:
    """A weight may be missing where its id is missing or is padding."""
    column, notation = field.column, chunk.notation
    weights = number_lists(chunk.column(column), column, field.separator, notation)
    missing = np.isnan(floats(weights.flatten()))
    if missing.any():
        lengths = list_lengths(weights)
        listed = id_lists(chunk.column(field.weighs), field.weighs, field.separator, notation)
        if notation.revision > 1 and np.array_equal(lengths, list_lengths(listed)):
            missing &= flags(pc.not_equal(listed.flatten(), ""))
        rows = np.repeat(np.arange(len(weights)), lengths)[missing]
        problem = "holds an item that is a missing weight."
        refuse(np.bincount(rows, minlength=len(weights)) > 0, problem)
    return weights
