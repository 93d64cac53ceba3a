"""A column's ids and lists as training spelled them, whatever type they now arrive in."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, list_lengths, ranges
from recsys.data.cells.values import (
    by_distinct,
    end_runs,
    is_list,
    is_number,
    lists,
    matches,
    spell_ids,
    text,
)
from recsys.data.column_format import ColumnFormat

ISO_TIME = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:?\d\d)?)?"
ENCLOSED = r"\{([^{}:]*)\}|(?:set)?\(([^():]*)\)"
"""A list as SQL writes an array, or Python a tuple or a set."""
_SHORTER_TIMES = (
    ("T", " "),
    (r"(?:Z|\+00:?00)$", ""),
    (r"([-+]\d\d):(\d\d)$", r"\1\2"),
    (r"(?:\.0+|(\.\d*[1-9])0*)($|[-+])", r"\1\2"),
    (" 00:00:00$", ""),
)


def column_ids(cells: pa.Array, form: ColumnFormat) -> pa.DictionaryArray:
    """A column's cells as ids, spelt as in training."""
    return by_distinct(cells, lambda distinct: _respelled(distinct, form))


def _respelled(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    ids = spell_ids(cells, form)
    # Text is exact, but a number can't hold the zeros that it was written with.
    numeric = is_number(cells.type) or form.bare is not None
    if form.booleans:
        place = pc.index_in(ids, pa.array(["false", "true", "0", "1"]))
        return pc.coalesce(pa.array(form.booleans * 2).take(place), ids)
    if form.digits and numeric:
        return pc.if_else(matches(ids, r"\d+"), pc.utf8_lpad(ids, form.digits, "0"), ids)
    for short_by in range(1, form.places * numeric):
        fraction = rf"(\.\d{{{form.places - short_by}}})$"
        ids = pc.replace_substring_regex(ids, fraction, r"\1" + "0" * short_by)
    return short_times(ids) if form.iso_times else ids


def short_times(cells: pa.Array) -> pa.Array:
    """ISO times in one spelling, whatever precision they were written with."""
    short = cells
    for pattern, replacement in _SHORTER_TIMES:
        short = pc.replace_substring_regex(short, pattern, replacement)
    return pc.if_else(matches(cells, ISO_TIME), short, cells)


def id_lists(cells: pa.Array, separator: str, form: ColumnFormat) -> pa.Array:
    """Padding becomes missing ids, which keep their places beside their weights."""
    cells = with_separator(cells, separator, form)
    phrases = form.separators is not None and " " not in form.separators
    found = lists(cells, separator, form, lambda it: _respelled(it, form), phrases)
    if (padding := form.padding) is None:
        return found
    items = found.flatten()
    leading, trailing = end_runs(flags(pc.equal(items, padding)), list_lengths(found))
    offsets = found.offsets.to_numpy()
    padded = np.zeros(len(items), bool)
    padded[ranges(offsets[:-1], leading)] = padded[ranges(offsets[1:] - trailing, trailing)] = True
    return pa.LargeListArray.from_arrays(found.offsets, pc.if_else(padded, "", items))


def with_separator(cells: pa.Array, separator: str, form: ColumnFormat) -> pa.Array:
    """Text in a form that `lists` splits: with `separator`, or in square brackets."""
    if not form.enclosed or is_list(cells.type) or is_number(cells.type):
        return cells
    cells = pc.replace_substring_regex(text(cells, form), f"^(?:{ENCLOSED})$", r"[\1\2]")
    if marks := form.separators:
        between = rf"\s*[{re.escape(marks)}]\s*"
        joined = pc.replace_substring_regex(cells, between, separator.replace("\\", "\\\\"))
        cells = pc.if_else(pc.starts_with(cells, "["), cells, joined)
    return cells
