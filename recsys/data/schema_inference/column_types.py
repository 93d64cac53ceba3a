"""Guessing what a column holds from its type, its name, a sample of its cells and the labels."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags
from recsys.data.cells.numbers import NUMBER, marks_shown, without_symbol
from recsys.data.cells.times import DAY, SPREADSHEET, TIME, UNITS, with_format
from recsys.data.cells.values import matches
from recsys.data.declarations import Feature
from recsys.data.schema import UNDECIDED, Decision, split_type
from recsys.data.schema_inference.column_formats import (
    are_day_counts,
    digit_format,
    plain_numbers,
    sampled_times,
)
from recsys.data.schema_inference.evidence import weigh
from recsys.data.schema_inference.lists import items_of, separator_of, separator_of_whole_numbers
from recsys.data.schema_inference.name_hints import (
    named_as_amount,
    named_as_code,
    named_as_date,
    named_as_id,
    named_as_time,
    says_nothing,
)
from recsys.data.schema_inference.survey import Survey

FEW_VALUES = 20
_ENOUGH_ROWS = 20
_SUFFIXES = {"id": "as_id", "number": "as_number", "buckets": "bucket"}


def guess(name: str, survey: Survey, labels: Sequence[np.ndarray] = ()) -> Decision:
    """`labels` holds each task's label for the sampled rows, with NaN where unknown."""
    cells = survey.sample[name].drop_null()
    if name in survey.constant:
        return Decision({}, "constant" if len(cells) else "empty, or not plain values")
    if not len(cells):
        return Decision({}, "almost always empty")
    stored, declared = survey.stored.get(name), split_type(name)[1]
    if declared == "float_seq":
        return Decision({}, "declared as float_seq; use kind: vector, or as a list's weights")
    if stored == "list":
        return _listed(name, cells, "|", "stored as lists")
    if declared == "token_seq":
        spec = Feature("list", name, separator=separator_of(name, survey))
        return Decision({name: spec}, "declared as token_seq")
    if declared == "token":
        return _read_as(name, "declared as token", "id")
    if is_time(name, survey):
        return as_times(name, survey)
    if declared == "float":
        return _with_buckets(name, cells, _read_as(name, "declared as float", "number"))
    if separator := separator_of_whole_numbers(name, survey):
        return _listed(name, cells, separator, f"whole numbers split by {separator!r}")
    if _is_numeric(bare := without_symbol(cells)):
        if stored == "category":
            return _read_as(name, "stored as categories", "id")
        if not bare.equals(cells):
            return _read_as(name, "amounts with a symbol", "number")
        return _with_buckets(name, cells, _numeric(name, survey, labels))
    if separator := separator_of(name, survey):
        return _listed(name, cells, separator, f"split by {separator!r}")
    if _is_unique(cells, survey):
        is_prose = bool(flags(pc.match_substring(cells, " ")).mean() > 0.5)
        return Decision({}, "hardly ever repeats" + "; kind: text would read its words" * is_prose)
    return _read_as(name, "text", "id")


def guess_for_later(name: str, survey: Survey) -> Decision:
    """For a column that is empty or constant in a stream's first rows: all that it may become."""
    cells, stored = survey.sample[name].drop_null(), survey.stored.get(name)
    if stored == "list" or (len(cells) and separator_of(name, survey)):
        separator = "|" if stored == "list" else separator_of(name, survey) or "|"
        found = _listed(name, cells, separator, UNDECIDED)
    elif stored == "time" or (len(cells) and matches(cells[:1], TIME).all()):
        found = as_times(name, survey)
    elif named_as_code(name) or (len(cells) and not _is_numeric(without_symbol(cells))):
        found = _read_as(name, UNDECIDED, "id")
    else:
        found = _read_as(name, UNDECIDED, "id", "number")
    return Decision(found.features, UNDECIDED) if found.features else found


def _read_as(name: str, reason: str, first: str, *others: str) -> Decision:
    more = {f"{name}_{_SUFFIXES[kind]}": Feature(kind, name) for kind in others}
    return Decision({name: Feature(first, name), **more}, reason)


def _with_buckets(name: str, cells: pa.Array, decision: Decision) -> Decision:
    """Where most of a number's cells are alike, scaling squeezes the rest together."""
    counts = pc.value_counts(cells).field("counts").to_numpy()
    spiky = len(counts) > FEW_VALUES and counts.max() > 0.8 * len(cells)
    if not spiky or decision.features.get(name) != Feature("number", name):
        return decision
    buckets = {f"{name}_{_SUFFIXES['buckets']}": Feature("buckets", name, buckets=64)}
    return Decision(decision.features | buckets, f"{decision.reason}, mostly one value")


def _is_unique(cells: pa.Array, survey: Survey) -> bool:
    filled = len(cells) >= max(_ENOUGH_ROWS, len(survey.positions) / 2)
    # In a small sample of a large log, even users' ids may repeat only a few times.
    share = 0.99 if len(survey.positions) == survey.rows else 1
    return filled and len(pc.unique(cells)) >= share * len(cells)


def _is_numeric(cells: pa.Array) -> bool:
    """A few dirty cells don't turn numbers into ids: they are reported when the file is read."""
    distinct = pc.unique(cells)
    if matches(distinct, "[0-9a-f]{8}|[0-9a-f]{16}").all() and not matches(distinct, r"\d+").all():
        return False
    if matches(distinct, r"\d+(\.\d+){3}").all():
        return False
    numeric = matches(distinct, f"{NUMBER}|-|(?i:[-+]?inf(inity)?)")
    if numeric.all():
        return bool(matches(distinct, NUMBER).any())
    mostly = numeric.mean() >= 0.9 or (numeric.sum() > 2 and (~numeric).sum() == 1)
    # Many fractions are no ids, however often a word such as `#DIV/0!` stands among them.
    if mostly and matches(distinct, r"-?\d+[.,]\d+").sum() > max(FEW_VALUES, len(distinct) / 2):
        return True
    # Many cells such as `C536379` are no slips, but codes with a prefix.
    if matches(distinct, r"[A-Za-z]+\d+").sum() > FEW_VALUES:
        return False
    return bool(mostly and flags(pc.is_in(cells, distinct.filter(numeric))).mean() >= 0.9)


def _numeric(name: str, survey: Survey, labels: Sequence[np.ndarray]) -> Decision:
    numeric = matches(survey.sample[name], NUMBER)
    cells = pc.replace_substring(survey.sample[name].filter(numeric), "\u2212", "-")
    form = survey.chunk.format_of(name)
    marks = {form.fixed_decimal} - {None} or marks_shown(cells) or {form.file_decimal}
    zeros, group = (r",0+", r"[. ]") if marks == {"comma"} else (r"\.0*", "[, ]")
    if not matches(cells, rf"[-+]?(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({zeros})?").all():
        if named_as_id(name):
            return _read_as(name, "named as an id", "id")
        return _read_as(name, "has fractions", "number")
    digits = pc.replace_substring_regex(cells, f"{zeros}$|{group}|[+]", "")
    values = digits.cast(pa.float64()).to_numpy()
    if _is_unique(digits, survey):
        steps = np.diff(values)
        rows = np.diff(survey.positions)
        if len(steps) == len(rows) and (steps == rows).mean() > 0.9:
            return Decision({}, "a row number")
        if named_as_code(name):
            return Decision({}, "hardly ever repeats")
    if named_as_code(name):
        return _read_as(name, "whole numbers, named as a code", "id")
    if not named_as_amount(name):
        if matches(digits, r"0\d+").any():
            return _read_as(name, "has leading zeros", "id")
        if np.abs(values).max() >= 1e14 or np.median(values) >= 1e9:
            return _read_as(name, "too long to be amounts", "id")
    return _whole_numbers(name, values, survey, [label[numeric] for label in labels])


def _whole_numbers(
    name: str, values: np.ndarray, survey: Survey, labels: Sequence[np.ndarray]
) -> Decision:
    """Codes or amounts? What the label shows comes first, and what stays in doubt is both."""
    counts = np.unique(values, return_counts=True)[1]
    as_text = survey.stored.get(name) == "text"
    if len(counts) <= 2 and not as_text:
        return _read_as(name, "two whole numbers", "number")
    shown = weigh(values, labels)
    # A table learns little of a value that the whole log holds only a few times.
    others = np.average(np.minimum(counts - 1, 5), weights=counts)
    others *= survey.rows / len(survey.positions)
    numbered = len(counts) > np.ptp(values) / 10
    repeat = others >= 3 or (shown.by_value and (others >= 2 or numbered))
    if named_as_amount(name):
        if repeat and (shown.by_value or as_text):
            why = "the label varies by value" if shown.by_value else "stored as text"
            return _read_as(name, f"named as an amount, but {why}", "number", "id")
        return _read_as(name, "whole numbers, named as an amount", "number")

    few = len(counts) <= min(FEW_VALUES, len(values) / 10)
    if as_text:
        sign = "digits stored as text"
    elif few:
        sign = f"only {len(counts)} whole numbers"
    else:
        sign = "whole numbers that repeat like codes" if _repeat_like_codes(values) else ""
    if shown.only_smooth and not (few or as_text):
        return _read_as(name, "the label varies smoothly with them", "number")
    if shown.by_value and not shown.smooth and (repeat or sign):
        return _read_as(name, "the label varies by value", "id")
    if sign and shown.smooth:
        return _read_as(name, f"{sign}, but the label has a trend", "id", "number")
    if sign:
        return _read_as(name, sign, "id")
    if shown.by_value and repeat:
        return _read_as(name, "the label varies by value, and may have a trend", "number", "id")
    if repeat:
        return _read_as(name, "whole numbers that may be codes", "number", "id")
    return _read_as(name, "whole numbers that seldom repeat", "number")


def _repeat_like_codes(values: np.ndarray) -> bool:
    """Amounts thin out towards their ends, and neighbouring ones are about as common."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 200 or len(values) < 2 * len(distinct) or distinct[0] < 0:
        return False
    if (distinct % 5 == 0).mean() > 0.4 or counts.max() > 0.3 * len(values):
        return False
    shares = np.linspace(0, 1, 11)
    flat = np.abs(np.quantile(values, shares) / distinct[-1] - shares).max() < 0.06
    logs = np.log(counts)
    uneven = counts.var() > 5 * counts.mean() and np.diff(logs).var() > 1.5 * logs.var()
    return bool(flat or uneven)


def is_time(name: str, survey: Survey, orders_rows: bool = False) -> bool:
    """Whether the cells are dates or moments. A column that `orders_rows` needs no telling name."""
    cells = survey.sample[name].drop_null()
    distinct = pc.unique(cells)
    if name in survey.constant or not len(cells):
        return False
    if survey.stored.get(name) == "time" or matches(distinct, TIME).mean() >= 0.9:
        return True
    named = orders_rows or named_as_time(name)
    pattern = survey.chunk.reading.time_format
    if pattern in UNITS:
        if orders_rows:
            return True
    elif pattern == SPREADSHEET:
        if named and could_be_serial_dates(distinct):
            return True
    elif pattern:
        first = distinct[:200]
        if len(with_format(first, pattern).drop_null()) >= 0.9 * len(first):
            return True
    declared = split_type(name)[1] or survey.stored.get(name) == "category"
    if not named and (declared or named_as_code(name) or named_as_amount(name)):
        return False
    values = plain_numbers(distinct)
    if len(values) < 0.9 * len(distinct):
        return False
    if (named or named_as_date(name)) and are_day_counts(name, values):
        return True
    if digit_format(name, values):
        # Codes can be dates by chance, but then don't go round the month or the clock.
        ends = len(np.unique(values % 100))
        if named or (ends >= FEW_VALUES and np.ptp(values) > 31):
            return True
    if named:
        since_1970 = r"([3-9]\d{8}|[1-3]\d{9})(\d{3}){0,3}([.,]\d+)?"
        return bool(matches(distinct, f"{since_1970}|0|-1").mean() >= 0.9 and values.max() > 0)
    # With no name to go by, only the size of the numbers tells.
    recent = matches(distinct, r"([89]\d{8}|1\d{9})(\d{3})?").all()
    return bool(recent and (says_nothing(name) or _is_unique(cells, survey)))


def could_be_serial_dates(distinct: pa.Array) -> bool:
    """Whether all cells lie in the range of a spreadsheet's recent day counts."""
    return bool(matches(distinct, r"[345]\d{4}([.,]\d+)?").all())


def as_times(name: str, survey: Survey) -> Decision:
    """The features of a column of times: the weekday, and the hour if they have one."""
    features = {f"{name}_weekday": Feature("weekday", name)}
    moments = sampled_times(name, survey)
    if not len(moments) or (moments % DAY).any() or survey.chunk.reading.time_format:
        features = {f"{name}_hour": Feature("hour", name), **features}
    return Decision(features, "times")


def _listed(name: str, cells: pa.Array, separator: str, reason: str) -> Decision:
    items, _ = items_of(cells, separator)
    items = items.filter(~matches(items, r"(0(\.0*)?)?"))
    if matches(items, r"-?\d*\.\d*[1-9]\d*(e-?\d+)?").sum() > len(items) / 2:
        return Decision({}, "lists of fractions; use kind: vector, or as a list's weights")
    return Decision({name: Feature("list", name, separator=separator)}, reason)
