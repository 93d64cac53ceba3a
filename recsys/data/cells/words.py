"""Free text as lists of words."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import list_lengths, offsets_of
from recsys.data.cells.chunk import MAX_LIST_LENGTH, normalized, refuse
from recsys.data.cells.values import by_distinct, text
from recsys.data.column_format import ColumnFormat

_ASCII_WORD = re.compile("[a-z0-9]+")
# These scripts put no spaces between words.
_A_WORD_ALONE = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\pM*)"


def word_lists(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """Runs of letters and digits, whatever their case and Unicode form. Missing text has none."""
    return by_distinct(cells, lambda distinct: _words(distinct, form)).dictionary_decode()


def ascii_words(cell: str) -> list[str]:
    """The words of ASCII text, in lower case."""
    return _ASCII_WORD.findall(cell.lower())


def _words(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    cells = pc.ascii_lower(text(cells, form).fill_null(""))
    wide = pc.invert(pc.string_is_ascii(cells))
    if wide.true_count:
        folded = pa.array(map(_folded, cells.filter(wide).to_pylist()), pa.string())
        spaced = pc.replace_substring_regex(folded, _A_WORD_ALONE, r" \1 ")
        cells = pc.replace_with_mask(cells, wide, spaced)
    # A mark belongs to the letter before it. That of an emoji is no word.
    between = r"(?:[^\pL\pM\pN]\pM*)+"
    cells = pc.ascii_trim_whitespace(pc.replace_substring_regex(cells, between, " "))
    words = pc.split_pattern(pc.if_else(pc.equal(cells, ""), None, cells), " ")
    lengths = list_lengths(words)
    refuse(lengths > MAX_LIST_LENGTH, f"has more words than the limit of {MAX_LIST_LENGTH:,}.")
    return pa.LargeListArray.from_arrays(offsets_of(lengths), words.flatten())


def _folded(cell: str) -> str:
    return normalized("NFKC", normalized("NFKC", cell).casefold())
