"""Telling lists in a sample of text: what separates their items, and what pads them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, list_lengths
from recsys.data.cells.numbers import share_readable
from recsys.data.cells.respelling import ENCLOSED
from recsys.data.cells.values import end_runs, matches, split
from recsys.data.schema import split_type
from recsys.data.schema_inference.name_hints import words_of
from recsys.data.schema_inference.survey import Survey

SEPARATORS = ("|", "^", ";", ",", " ")
_LOOKED_AT = 2000
_USUAL_PADDING = r"(?i)0|-1|[<\[_]*pad(ding)?[>\]_]*"
_WHOLE_OR_NONE = r"(?i)-?\d+(\.0+)?|nan?|null|none|"


def is_enclosed(cells: pa.Array) -> bool:
    """Whether the cells are SQL arrays or tuples."""
    return bool(len(cells)) and matches(cells, ENCLOSED).mean() > 0.9


def items_of(cells: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The items of some of the cells, and those lists' lengths."""
    cells = cells[:: -(-len(cells) // _LOOKED_AT) or 1]
    if is_enclosed(cells):
        cells = pc.replace_substring_regex(cells, f"^(?:{ENCLOSED})$", r"[\1\2]")
    # Spark writes `[Sci Fi, Drama]`, and NumPy `[1 2]`.
    phrases = matches(cells, r"""\[[^'"]*,[^'"]*\]""") & matches(cells, r".*[^,\s\[] +[^,\s\]].*")
    pieces = split(cells, separator, bool(phrases.any()))
    return pc.utf8_trim_whitespace(pieces.flatten()), list_lengths(pieces)


def separator_of(name: str, survey: Survey, sure: bool = False) -> str | None:
    """What separates a column's items. Unless it is `sure` to hold lists, that must show."""
    distinct = survey.distinct(name)[:_LOOKED_AT]
    if not len(distinct):
        return None
    if matches(distinct, r"(?s)\[.*\]").mean() > 0.9:
        return "|"
    shares = {mark: flags(pc.match_substring(distinct, mark)).mean() for mark in SEPARATORS}
    if is_enclosed(distinct) and (sure or shares[","]):
        return "|"
    if split_type(name)[1] in ("token_seq", "float_seq"):
        # Such files separate by spaces, and their words may end in a comma.
        return max((" ", *SEPARATORS), key=shares.__getitem__)
    for separator, share in shares.items():
        if share > 0 and sure:
            return separator
        if share >= 0.05 and _has_items(distinct, separator):
            return separator
    return None


def holds_lists(name: str, survey: Survey) -> bool:
    """For a column of ids. A key such as `shop|7` is no list: each of its pieces has one place."""
    if (separator := separator_of(name, survey, sure=True)) is None:
        return False
    items, lengths = items_of(survey.distinct(name), separator)
    if lengths.max() < 3 or (lengths > 1).mean() < 0.05:
        return False
    leading = np.isin(np.arange(len(items)), lengths.cumsum() - lengths)
    moving = flags(pc.is_in(pc.unique(items.filter(leading)), items.filter(~leading)))
    # The first words of titles come later in others too, but not nearly all of them.
    return bool(moving.mean() > (0.25 if separator_of(name, survey) else 0.9) and len(moving) > 4)


def _has_items(distinct: pa.Array, separator: str) -> bool:
    items, lengths = items_of(distinct, separator)
    # Names and titles hold commas and spaces too, but their pieces seldom repeat.
    recombined = len(pc.unique(items)) < 0.7 * len(distinct)
    varied = len(np.unique(lengths)) > 1
    coded = matches(items, r"[\w.-]*\d[\w.-]*").mean() > 0.95
    if separator in "|^" or (coded and varied) or (recombined and (coded or separator != " ")):
        return True
    return padding_of(items, lengths) is not None


def separator_of_whole_numbers(name: str, survey: Survey) -> str | None:
    """For lists that could pass for numbers, as `7`, `12,305` and `4 180` can."""
    distinct = survey.distinct(name)
    separator = next((it for it in SEPARATORS if pc.match_substring(distinct, it).true_count), None)
    if separator is None or is_enclosed(distinct) or matches(distinct, r"\[.*\]").any():
        return None
    joined = distinct.filter(pc.match_substring(distinct, separator))
    items, lengths = items_of(joined, separator)
    if not matches(items, _WHOLE_OR_NONE).all():
        return None
    if words_of(name)[-1:] == ["ids"]:
        return separator
    leading = np.isin(np.arange(len(items)), lengths.cumsum() - lengths)
    first, later = items.filter(leading), items.filter(~leading)
    # A tenth of all fractions and groups of thousands begin with a zero, and no whole number does.
    zeros = matches(later, r"0\d.*").any()
    if (readable := share_readable(joined)) < 1:
        lakhs = zeros and matches(joined, r"\d\d?(,\d\d)*,\d{3}").all()
        varied = len(joined) < len(distinct) or len(np.unique(lengths)) > 1
        return separator if varied and not lakhs and (readable < 0.9 or not zeros) else None
    if zeros or survey.chunk.reading.decimal or not matches(items, r"\d+").all():
        return None
    # Numbers are written either with a fixed count of places or with no zero at the end.
    ragged = matches(later, r"\d").any() and matches(later, r"\d+0").any()
    low, high = np.quantile(later.cast(pa.float64()), [0.2, 0.8])
    alike = low <= np.median(first.cast(pa.float64())) <= high
    return separator if alike and (ragged or len(pc.unique(later)) >= 50) else None


def padding_of(items: pa.Array, lengths: np.ndarray) -> str | None:
    """The id that fills lists up: it comes in runs, at one end and hardly anywhere else."""
    items = pc.replace_substring_regex(items, r"^(-?\d+)\.0+$", r"\1")
    counts = pc.value_counts(items.filter(pc.not_equal(items, "")))
    if len(counts) < 3:
        return None
    ids = counts.field("values")
    even = len(np.unique(lengths[lengths > 0])) == 1
    usual = ids.filter(matches(ids, _USUAL_PADDING)).to_pylist()
    commonest = [ids[int(counts.field("counts").to_numpy().argmax())].as_py()] if even else []
    for candidate in dict.fromkeys([*usual, *commonest]):
        marked = flags(pc.equal(items, candidate))
        for trailing, runs in zip((False, True), end_runs(marked, lengths), strict=True):
            # A real id stands first in sorted lists, but it doesn't come in long runs.
            long = runs.max() >= 3 and marked.mean() >= 0.1
            likely = (
                candidate in usual and even and (runs.max() > 1 or trailing or candidate != "0")
            )
            if runs.sum() >= 0.95 * marked.sum() and (long or likely):
                return str(candidate)
    return None


def usual_length(name: str, survey: Survey, separator: str) -> int | None:
    """That of most lists that hold anything."""
    lengths = items_of(survey.uncut[name], separator)[1]
    return int(np.bincount(lengths[lengths > 0]).argmax()) if lengths.any() else None
