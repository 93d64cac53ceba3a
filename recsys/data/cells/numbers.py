"""Raw cells as numbers and labels, with decimal commas and groups of thousands."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags
from recsys.data.cells.chunk import refuse
from recsys.data.cells.values import by_distinct, matches, text
from recsys.data.column_format import ColumnFormat

_SPACES = " '\u00a0\u202f\u2019"
LARGEST = float(np.finfo(np.float32).max)


def _pattern(mark: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)"
    return rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"  # noqa: RUF001


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
NUMBER = "|".join(_PATTERNS.values())
_MOST_SLIPS = 10


def decimal_hint(columns: Iterable[Sequence[str]]) -> str | None:
    """The decimal mark that a file's columns of numbers show, if they agree."""
    point, comma = map(re.compile, _PATTERNS.values())
    shown = set()
    for column in columns:
        cells = [cell.strip() for cell in column if "," in cell or "." in cell]
        fits = {(bool(point.fullmatch(cell)), bool(comma.fullmatch(cell))) for cell in cells}
        if (False, False) not in fits:
            shown |= fits - {(True, True)}
    return (
        {(True, False): "point", (False, True): "comma"}[shown.pop()] if len(shown) == 1 else None
    )


def numbers(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """float64, with null or NaN where missing."""
    kind = cells.type
    values = None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        values = cells.cast(pa.float64(), safe=False)
    elif kind == pa.string() and (form.fixed_decimal or form.likely_decimal) != "comma":
        values = _cast(cells)
    if values is None:
        spelled = by_distinct(cells, lambda distinct: _spelled(distinct, form))
        values = spelled.dictionary_decode()
    if codes := missing_codes(form):
        values = pc.if_else(pc.is_in(values, pa.array(codes)), None, values)
    too_large = np.abs(values.to_numpy(zero_copy_only=False)) > LARGEST
    refuse(too_large, "is infinite or too large. Mend it, or list it in data.missing.")
    return values


def marks_shown(cells: pa.Array) -> set[str]:
    """The decimal marks that some cell of this text can't do without."""
    point, comma = (matches(without_symbol(cells), pattern) for pattern in _PATTERNS.values())
    only = {"point": point & ~comma, "comma": comma & ~point}
    return {mark for mark, needed in only.items() if needed.any()}


def share_readable(cells: pa.Array) -> float:
    """The share of this text that is numbers with one and the same decimal mark."""
    return max(float(matches(cells, pattern).mean()) for pattern in _PATTERNS.values())


def missing_codes(form: ColumnFormat) -> list[float]:
    """The numbers that stand for a missing value."""
    plain = re.compile(r"[-+]?(\d+\.?\d*|inf|infinity)", re.IGNORECASE)
    return [float(word) for word in form.reading.missing if plain.fullmatch(word)]


def _cast(cells: pa.Array) -> pa.Array | None:
    try:
        # A failing cast is slow, so try a little first.
        cells[:64].cast(pa.float64())
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _spelled(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    exact = pa.types.is_decimal(cells.type)
    cells = text(cells, form)
    lower = pc.utf8_lower(cells)
    cells = pc.if_else(pc.is_in(lower, pa.array(["-", "nan", "na", "null", "none"])), None, cells)
    for word, digit in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(lower, word), digit, cells)
    cells = without_symbol(cells)
    fits = {name: matches(cells, pattern) for name, pattern in _PATTERNS.items()}
    mark = "point" if exact else form.fixed_decimal or _decide_mark(cells, fits, form)
    other = fits["point" if mark == "comma" else "comma"] & ~fits[mark]
    problem = f"is not a number with a decimal {mark}, as the column's others are."
    refuse(other, problem, most_slips(other, fits[mark] & (fits["point"] != fits["comma"])))
    problem = "is not a number. If the column holds ids, list it in data.ids."
    refuse(flags(cells.is_valid()) & ~fits[mark], problem)
    cells = pc.replace_substring_regex(cells, f"[{'.' if mark == 'comma' else ','}{_SPACES}+]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-").cast("f8")


def without_symbol(cells: pa.Array) -> pa.Array:
    """Drop a currency or percent sign, where the cells have only one kind."""
    found = [symbol for symbol in "$€£¥₹%" if pc.match_substring(cells, symbol).true_count]
    if len(found) != 1:
        return cells
    return pc.replace_substring_regex(cells, rf"^(-?)[{found[0]}]\pZ?|\pZ?[{found[0]}]$", r"\1")


def most_slips(against: np.ndarray, for_it: np.ndarray) -> float:
    """How many rows may pass for typos, given the distinct cells against a format and for it."""
    if for_it.any() or not against.any():
        return math.inf
    return _MOST_SLIPS if against.sum() < 3 else 0


def _decide_mark(cells: pa.Array, fits: dict[str, np.ndarray], form: ColumnFormat) -> str:
    points = (fits["point"] & ~fits["comma"]).sum()
    commas = (fits["comma"] & ~fits["point"]).sum()
    likely = form.likely_decimal
    if (points or commas) and (form.stands_alone or not likely or likely != form.decimal):
        return "point" if points >= commas else "comma"
    if likely:
        return likely
    problem = "could have a decimal comma or a thousands comma. Set data.decimal to comma or point."
    refuse(fits["comma"] & flags(pc.match_substring(cells, ",")), problem, most_skipped=0)
    return "point"
