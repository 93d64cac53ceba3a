"""Raw cells as text, as exact ids, and as lists."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, list_lengths, offsets_of
from recsys.data.cells.chunk import MAX_LIST_LENGTH, BadCells, normalized, refuse
from recsys.data.column_format import ColumnFormat
from recsys.data.settings import Reading

BOOLEANS = ("True", "TRUE", "False", "FALSE")
OTHER_SEPARATOR = re.compile("[|,;^]")
"""A mark that may separate ids, though it is not the column's. A space is usual inside an id."""
# Possessive, or `re` would keep a hundred bytes for each character, to backtrack with.
_QUOTED = r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'"""
_LISTED_ITEM = re.compile(rf"{_QUOTED}|([^,\s]+)")
_LISTED_PHRASE = re.compile(rf"""{_QUOTED}|([^,\s]+(?: +[^,\s'"][^,\s]*)*+)""")
_NUMPY_ITEM = r"\bnp\.(?:u?int\d+|float\d+|str_)\(([^()]*)\)"
_BYTES = (pa.UuidArray, pa.BinaryArray, pa.LargeBinaryArray, pa.FixedSizeBinaryArray)
_BETWEEN = "\x1f"


def matches(array: pa.Array, pattern: str) -> np.ndarray:
    """Which strings match the pattern as a whole."""
    return flags(pc.match_substring_regex(array, f"^(?:{pattern})$"))


def is_list(kind: pa.DataType) -> bool:
    """Whether it is any of Arrow's list types."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    """Whether it is an integer, a float or a decimal."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def text(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """Trimmed strings, with null for every spelling of a missing value."""
    if pa.types.is_decimal(cells.type):
        cells = _decimals_as_text(cells) if form.reading.by_value else cells.cast(pa.string())
    elif isinstance(cells, _BYTES):
        cells = pa.array(map(_bytes_as_text, cells.to_pylist()), pa.string())
    elif cells.type != pa.string():
        try:
            cells = cells.cast(pa.string())
        except pa.ArrowException:
            refuse(flags(cells.is_valid()), "is not a single value.", most_skipped=0)
            cells = pa.nulls(len(cells), pa.string())
    cells = pc.utf8_trim_whitespace(cells)
    missing = pc.is_in(cells, pa.array(["", *form.reading.missing], pa.string()))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _decimals_as_text(cells: pa.Array) -> pa.Array:
    """By value. Arrow writes all of the type's places, and zero as `0E-10`."""
    words = cells.cast(pa.string())
    exponent = pc.fill_null(pc.match_substring(words, "E"), False)
    plain = [format(value, "f") for value in cells.filter(exponent).to_pylist()]
    words = pc.replace_with_mask(words, exponent, pa.array(plain, pa.string()))
    return pc.replace_substring_regex(words, r"\.0*$|(\.\d*[1-9])0+$", r"\1")


def _bytes_as_text(cell: bytes | UUID | None) -> str | None:
    if not isinstance(cell, bytes):
        return None if cell is None else str(cell)
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.hex()


def by_distinct(cells: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.DictionaryArray:
    """`convert`, run once for each distinct cell. Results may repeat in the dictionary."""
    if pa.types.is_nested(cells.type):
        refuse(flags(cells.is_valid()), "is not a single value.", most_skipped=0)
        cells = pa.nulls(len(cells))
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    elif isinstance(cells.type, pa.BaseExtensionType):
        cells = text(cells, ColumnFormat(reading=Reading(missing=())))
    coded = pc.dictionary_encode(
        cells, null_encoding="encode"
    )  # It leaves coded cells as they are.
    try:
        return pa.DictionaryArray.from_arrays(coded.indices, convert(coded.dictionary), safe=False)
    except BadCells as error:
        error.bad = error.bad[coded.indices.to_numpy()]
        raise


def spell_ids(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """Each id in its one spelling; the empty string stands for a missing one."""
    if pa.types.is_floating(cells.type):
        cells = _floats_as_text(cells)
    cells = pc.fill_null(text(cells, form), "")
    content = cells.buffers()[2].to_pybytes() if cells.buffers()[2] else b""
    # One byte is found many times as fast as two.
    if b"+" in content and b"E+" in content:
        problem = "is an id that a spreadsheet has rounded. Export the column as text."
        refuse(matches(cells, r"\d[.,]\d+E\+\d\d"), problem, most_skipped=0)
    if any(mark in content and mark + b"0" in content for mark in (b".", b",")):
        # ",000" is left alone, since it may be a group of thousands.
        cells = pc.replace_substring_regex(cells, r"^(-?\d+)(?:\.0+|,00?)$", r"\1")
    if not content.isascii():
        # An accent may be stored with its letter or after it; both are the same text.
        accented = pc.match_substring_regex(cells, r"[\pM\x{1100}-\x{11FF}]")
        composed = [normalized("NFC", c) for c in cells.filter(accented).to_pylist()]
        cells = pc.replace_with_mask(cells, accented, pa.array(composed, pa.string()))
    if b"T" in content or b"F" in content:
        cells = pc.if_else(pc.is_in(cells, pa.array(BOOLEANS)), pc.utf8_lower(cells), cells)
    return cells


def _floats_as_text(cells: pa.Array) -> pa.Array:
    values = cells.to_numpy(zero_copy_only=False)
    inexact = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    problem = "is an id stored as a float too large to be exact. Store it as an integer or text."
    refuse(inexact, problem, most_skipped=0)
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(whole, integers, pa.array(values, from_pandas=True).cast(pa.string()))


def lists(
    cells: pa.Array,
    separator: str,
    form: ColumnFormat,
    convert: Callable[[pa.Array], pa.Array],
    phrases: bool = False,
) -> pa.LargeListArray:
    """Lists of converted items, from list cells, `a|b` or `[a, b]`. A missing list is empty."""
    if not is_list(cells.type):
        if pa.types.is_floating(cells.type):
            cells = _floats_as_text(cells)
        cells = split(text(cells, form), separator, phrases, form.reading.by_value)
    lengths = list_lengths(cells)
    refuse(lengths > MAX_LIST_LENGTH, f"is a list longer than the limit of {MAX_LIST_LENGTH:,}.")
    items = cells.flatten()
    try:
        items = convert(items.dictionary_decode() if pa.types.is_dictionary(items.type) else items)
    except BadCells as error:
        rows = np.repeat(np.arange(len(cells)), lengths)[error.bad]
        error.bad = np.bincount(rows, minlength=len(cells)) > 0
        error.problem = f"holds an item that {error.problem}"
        raise
    return pa.LargeListArray.from_arrays(offsets_of(lengths), items)


def split(cells: pa.Array, separator: str, phrases: bool, by_value: bool = True) -> pa.ListArray:
    """In brackets, spaces separate items as commas do, unless the items are `phrases`."""
    bracketed = pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]"))
    if bracketed.true_count:
        inside = pc.utf8_slice_codeunits(cells.filter(bracketed), 1, -1)
        spell: Callable[[tuple[str, ...]], str] = "".join
        if by_value:
            inside = pc.replace_substring_regex(inside, _NUMPY_ITEM, r"\1")
            spell = _unescaped if pc.match_substring(inside, "\\").true_count else spell
        item = _LISTED_PHRASE if phrases else _LISTED_ITEM
        joined = [_BETWEEN.join(map(spell, item.findall(it))) or None for it in inside.to_pylist()]
        cells = pc.replace_substring(cells, separator, _BETWEEN)
        cells = pc.replace_with_mask(cells, bracketed, pa.array(joined, pa.string()))
        separator = _BETWEEN
    if separator == " ":
        return pc.utf8_split_whitespace(cells)
    return pc.split_pattern(cells, separator)


def listed_items(inside: str) -> list[str]:
    """Of the text between one list's brackets."""
    item = _LISTED_PHRASE if "," in inside else _LISTED_ITEM
    return list(map(_unescaped, item.findall(re.sub(_NUMPY_ITEM, r"\1", inside))))


def _unescaped(groups: tuple[str, ...]) -> str:
    """An item of a list. In double quotes it is JSON, which escapes all but ASCII by default."""
    with suppress(ValueError):
        if "\\" in groups[0]:
            return str(json.loads(f'"{groups[0]}"').encode().decode())
    return "".join(groups)


def end_runs(marked: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For lists of these lengths: how many `marked` items each begins with, and ends with."""
    offsets = offsets_of(lengths)
    others = np.concatenate([[-1], np.flatnonzero(~marked), [len(marked)]])
    places = np.searchsorted(others, offsets)
    leading, trailing = others[places[:-1]] - offsets[:-1], offsets[1:] - 1 - others[places[1:] - 1]
    return np.minimum(leading, lengths), np.minimum(trailing, lengths)
