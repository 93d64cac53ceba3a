"""From a column's raw cells to the typed values of one field."""

from functools import partial

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import Chunk, refuse
from recsys.data.cells.labels import labels
from recsys.data.cells.numbers import numbers
from recsys.data.cells.times import times
from recsys.data.cells.values import ids, lists, spell_ids
from recsys.data.schema import Field

Parsed = dict[Field, pa.Array]
"""Ids are dictionary-encoded strings, lists are lists of strings, and the rest is numeric."""


def floats(array: pa.Array) -> np.ndarray:
    """With NaN where missing."""
    return array.to_numpy(zero_copy_only=False)


def length_of(parsed: Parsed) -> int:
    return len(next(iter(parsed.values())))


def convert(field: Field, chunk: Chunk) -> pa.Array:
    cells, column, notation = chunk.column(field.column), field.column, chunk.notation
    if field.label is not None:
        return labels(cells, column, field.label, notation)
    if field.kind == "id":
        return ids(cells, notation)
    if field.kind == "number":
        return numbers(cells, column, notation)
    if field.kind == "time":
        return times(cells, column, notation)
    if field.kind == "list":
        return lists(cells, field.separator, notation, partial(spell_ids, notation=notation))

    def weights(items: pa.Array) -> pa.Array:
        values = numbers(items, column, notation)
        refuse(np.isnan(floats(values)), "is a missing weight.")
        return values

    return lists(cells, field.separator, notation, weights)
