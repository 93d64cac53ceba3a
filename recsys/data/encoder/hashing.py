"""A uint64 for each row, from what it holds. Stable splits and stored samples rest on these."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, floats, list_lengths, offsets_of
from recsys.data.cells.chunk import BadCells, Chunk, fold
from recsys.data.cells.respelling import ISO_TIME, short_times
from recsys.data.cells.values import is_list, matches, text
from recsys.data.column_format import ColumnFormat
from recsys.data.encoder.fields import Parsed, length_of
from recsys.data.engine import quick_hash
from recsys.data.field import Field
from recsys.data.shuffle import random_bits
from recsys.seeding import derive_key

# Longer whole numbers would lose digits.
_FLOAT = r"-?(?:\d{1,15}|\d*\.\d+|\d+(?:\.\d+)?e[-+]?\d{1,2})"
_PLAIN_BYTES = b"0123456789abcdefghijklmnopqrstuvwxyz_"


def hash_cells(chunk: Chunk, columns: Sequence[str]) -> np.ndarray:
    """Whatever the columns' order and types. An empty cell is as good as no column."""
    spelled = _plainly_spelled(chunk, columns)
    total = np.zeros(len(chunk), np.uint64)
    for name in columns:
        try:
            cells = spelled.get(name) or _spelled(chunk.column(name), chunk.format_of(name))
        except (BadCells, pa.ArrowException):
            continue  # Such as a map, which no feature can read either.
        hashes = random_bits(derive_key(0, fold(name)), quick_hash(cells.dictionary))
        hashes *= flags(pc.not_equal(cells.dictionary, ""))
        total += hashes.take(cells.indices.to_numpy())
    return total


def _plainly_spelled(chunk: Chunk, columns: Sequence[str]) -> dict[str, pa.DictionaryArray]:
    """What `_spelled` gives, for the columns that hold only digits and small letters.

    Few such cells need its work, and those of all columns share one call.
    """
    coded = {name: it for name in columns if (it := chunk.coded(name)) is not None}
    words = {name: it.dictionary.fill_null("") for name, it in coded.items()}
    special = {*chunk.reading.missing, "true", "false"}
    odd = {name: it for name in words if (it := _may_change(words[name], special)) is not None}
    cells = pa.chunked_array([words[name].filter(it) for name, it in odd.items()], pa.string())
    rest = _spelled(cells.combine_chunks(), ColumnFormat(reading=chunk.reading)).dictionary_decode()
    found = {}
    for name, marked in odd.items():
        if count := int(marked.sum()):
            words[name] = pc.replace_with_mask(words[name], pa.array(marked), rest[:count])
            rest = rest[count:]
        found[name] = pa.DictionaryArray.from_arrays(coded[name].indices, words[name], safe=False)
    return found


def _may_change(words: pa.Array, special: Collection[str]) -> np.ndarray | None:
    """Which words `_spelled` may spell otherwise. None unless all are of plain bytes."""
    _, offsets, content = words.buffers()
    ends = np.frombuffer(offsets, np.int32, len(words) + 1)
    content = content.to_pybytes()[: ends[-1]] if content else b""
    if content.translate(None, _PLAIN_BYTES):
        return None
    codes, lengths = np.frombuffer(content + b"   ", np.uint8), np.diff(ends)
    firsts = codes.take(ends[:-1])
    odd = flags(pc.ascii_is_decimal(words)) & ((lengths > 9) | (firsts == ord("0")))
    for back in (2, 3):  # Such as 1e5.
        odd |= codes.take(ends[1:] - back) == ord("e")
    for size, first in {(len(it), it[0]) for it in map(str.encode, special) if it}:
        odd |= (lengths == size) & (firsts == first) if first in _PLAIN_BYTES else False
    return odd


def _spelled(cells: pa.Array, form: ColumnFormat) -> pa.DictionaryArray:
    if is_list(cells.type):
        items = _spelled(cells.flatten(), form).dictionary_decode()
        listed = pa.LargeListArray.from_arrays(offsets_of(list_lengths(cells)), items)
        cells = pc.binary_join(listed, "|")
    coded = text(cells, form).fill_null("").dictionary_encode()
    words = coded.dictionary
    if matches(words, ISO_TIME).any():
        words = short_times(words)
    words = pc.utf8_lower(words)
    digits = pa.array(["0", "1"]).take(pc.index_in(words, pa.array(["false", "true"])))
    words = pc.coalesce(digits, words)
    numeric = pa.array(matches(words, _FLOAT))
    by_value = words.filter(numeric).cast(pa.float64()).cast(pa.string())
    return pa.DictionaryArray.from_arrays(
        coded.indices, pc.replace_with_mask(words, numeric, by_value)
    )


def name_of(field: Field) -> str:
    """The name that keys a field's hash, however its column is spelt."""
    return f"{field.kind}:{fold(field.column)}"


def hash_fields(parsed: Parsed, fields: Sequence[Field]) -> np.ndarray:
    """One hash for each example, of these parsed fields in any order."""
    total = np.zeros(length_of(parsed), np.uint64)
    for field in fields:
        key, values = derive_key(0, name_of(field)), parsed[field]
        if isinstance(values, pa.DictionaryArray):  # Once for each distinct id.
            total += random_bits(key, quick_hash(values.dictionary)).take(values.indices.to_numpy())
        else:
            total += random_bits(key, hash_values(values))
    return total


def hash_values(values: pa.Array) -> np.ndarray:
    """One hash for each parsed value."""
    if pa.types.is_string(values.type):
        values = values.dictionary_encode()
    if isinstance(values, pa.DictionaryArray):
        return quick_hash(values.dictionary).take(values.indices.to_numpy())
    if is_list(values.type):
        sums = np.cumsum(np.append(np.uint64(0), random_bits(0, hash_values(values.flatten()))))
        return np.diff(sums[offsets_of(list_lengths(values))])
    if pa.types.is_integer(values.type):
        return values.fill_null(0).to_numpy().astype(np.uint64)
    # A missing number counts as infinite. Parsing refuses those that are.
    return np.fmin(floats(values).astype(np.float64, copy=False), np.inf).view(np.uint64)
