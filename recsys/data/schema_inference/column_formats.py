"""Settling how each column is written, from the survey."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, find_column
from recsys.data.cells.numbers import marks_shown
from recsys.data.cells.respelling import ISO_TIME
from recsys.data.cells.times import (
    DIGIT_FORMATS,
    SINCE_1970,
    SPREADSHEET,
    UNITS,
    from_digits,
    has_digits,
    in_own_unit,
    is_modern,
    order_shown,
    times,
    unit_by_size,
)
from recsys.data.cells.values import matches
from recsys.data.column_format import ColumnFormat
from recsys.data.field import LIST_FIELDS, Field
from recsys.data.schema import UNDECIDED, Schema
from recsys.data.schema_inference.lists import SEPARATORS, is_enclosed, items_of, padding_of
from recsys.data.schema_inference.name_hints import (
    named_as_amount,
    named_as_date,
    named_as_ticks,
    words_of,
)
from recsys.data.schema_inference.survey import Survey
from recsys.errors import require

_TRIED = 300
_PLACEHOLDERS = 2
"""How many values of a column of dates may stand for `never` or `unknown`."""
_LAST_DAY = 2958465
"""31 December 9999 in a spreadsheet, which stands for `never`."""


def settle_formats(
    schema: Schema, surveys: dict[str, Survey], earlier: Schema | None, padding: str | None
) -> dict[str, ColumnFormat]:
    """The formats that say anything. A column that an `earlier` schema read keeps its own."""
    formats: dict[str, ColumnFormat] = {}
    known = list({field.column for field in earlier.fields(labels=True)}) if earlier else []
    fields = schema.fields(labels=True)
    for field in fields:
        form, survey = formats.get(field.column, ColumnFormat()), surveys[field.column]
        if earlier and (then := find_column(field.column, known)):
            form = earlier.formats.get(then, ColumnFormat())
        elif (found := schema.inferred.get(field.column)) and found.reason == UNDECIDED:
            shown = {} if field.kind == "id" else _shown(field, survey)
            form = replace(form, **shown, may_be_absent=True, words_are_missing=True)
        else:
            is_feature = field.label is None and field.column not in schema.roles.values()
            is_absent = is_feature and field.column in survey.sparse
            form = replace(form, **_shown(field, survey), may_be_absent=is_absent)
        if field.kind == "list" and padding is not None:
            form = replace(form, padding=None if padding == "none" else str(padding))
        formats[field.column] = form
    marked = {
        n: it.decimal for n, it in formats.items() if it.decimal and not find_column(n, known)
    }
    for name in marked:
        marks = {*marked.values(), surveys[name].chunk.decimal_hint} - {None}
        formats[name] = replace(formats[name], mixed_decimals=len(marks) > 1)
    usable = padding is None or any(field.kind == "list" for field in fields)
    require(usable, "padding", padding, "no column is read as lists")
    return {column: form for column, form in formats.items() if form != ColumnFormat()}


def _shown(field: Field, survey: Survey) -> dict[str, Any]:
    """The keys of `ColumnFormat` that this way of reading the column's sample settles."""
    name = field.column
    cells, is_stored = survey.sample[name].drop_null(), survey.stored.get(name) == "list"
    if not len(cells) or field.kind == "text":
        return {}
    if field.kind == "id":
        return _of_ids(pc.unique(cells))
    if field.kind == "time":
        form = _of_times(name, survey)
        return {"time": form.time, "date_order": form.date_order}
    if field.kind not in LIST_FIELDS:
        return _of_numbers(name, pc.unique(cells), survey)
    items, lengths = items_of(cells, "|" if is_stored else field.separator)
    found: dict[str, Any] = {"enclosed": bool(is_enclosed(cells))}
    if is_stored or matches(cells, r"(?s)\[.*\]").all():
        free = (mark for mark in SEPARATORS if not pc.match_substring(items, mark).true_count)
        found = {"enclosed": True, "separators": "".join(free)}
    if field.kind == "list":
        return found | _of_ids(pc.unique(items)) | {"padding": padding_of(items, lengths)}
    return found | _of_numbers(name, items, survey)


def _of_numbers(name: str, cells: pa.Array, survey: Survey) -> dict[str, Any]:
    shown: set[str | None] = {*marks_shown(cells)} or {survey.chunk.decimal_hint}
    is_typed = survey.stored.get(name) in ("number", "list")
    return {"decimal": shown.pop()} if len(shown) == 1 and not is_typed else {}


def _of_ids(distinct: pa.Array) -> dict[str, Any]:
    distinct = distinct.filter(pc.not_equal(distinct, ""))
    if not len(distinct):
        return {}
    for words in (("false", "true"), ("0", "1")):
        if matches(distinct, rf"(?i)({'|'.join(words)})(\.0+)?").all():
            return {"booleans": words}
    if matches(distinct, ISO_TIME).all():
        return {"iso_times": True}
    digits = distinct.filter(matches(distinct, r"\d+"))
    widths = pc.binary_length(digits).to_numpy()
    if set(widths[matches(digits, r"0\d+")]) == {widths.min(initial=2**30)}:
        return {"digits": int(widths.min())}
    places = pc.unique(pc.binary_length(pc.replace_substring_regex(distinct, r"^-?\d+\.", "")))
    if len(places) == 1 and matches(distinct, r"-?\d+\.\d{2,18}").all():
        return {"places": places[0].as_py()}
    return {}


def plain_numbers(distinct: pa.Array) -> np.ndarray:
    """The values of those cells that are simple numbers, with either decimal mark."""
    plain = distinct.filter(matches(distinct, r"-?\d+([.,]\d+)?([eE]\+?\d\d?)?"))
    return pc.replace_substring(plain, ",", ".").cast(pa.float64()).to_numpy()


def digit_format(name: str, values: np.ndarray) -> str | None:
    """The format in which nearly all of these distinct numbers are dates, such as `%Y%m%d`."""
    values = values[values > 0]
    values = values[:: -(-len(values) // _TRIED) or 1]
    shares = {}
    for pattern, digits in DIGIT_FORMATS.items():
        chosen = has_digits(values, digits) & (values % 1 == 0)
        if pattern.startswith("%Y"):
            years = values // 10 ** (digits - 4)
            chosen &= ((years >= 1900) & (years <= 2100)) | (years == 9999)
        if chosen.sum() >= 0.9 * len(values) > 0:
            shares[pattern] = 1 - from_digits(values, chosen, pattern).null_count / len(values)
    hourly = "hour" in words_of(name)
    best = max(shares, key=lambda form: (shares[form], hourly and "%H" in form), default=None)
    return best if best and shares[best] >= 0.9 else None


def are_day_counts(name: str, values: np.ndarray) -> bool:
    """Whether the distinct numbers of a time column are a spreadsheet's days from 1990 to 2040.

    A counter may lie in that range too, so it takes times of day or a name such as `date`.
    """
    days = values[(values > 0) & (values != _LAST_DAY)]
    if not len(days) or days.min() < 32874 or days.max() > 51136:
        return False
    is_counter = named_as_ticks(name) or named_as_amount(name)
    return not is_counter and (named_as_date(name) or bool((days % 1).any()))


def time_form(name: str, distinct: pa.Array) -> str | None:
    """One reading for all of a time column's numbers."""
    values = plain_numbers(distinct)
    values = values[np.abs(values) < 9e18]
    if not len(values):
        return None
    if pattern := digit_format(name, values):
        return pattern
    if are_day_counts(name, values):
        return SPREADSHEET
    units, modern = unit_by_size(values), is_modern(in_own_unit(values))
    if modern.mean() >= 0.5 and (~modern).sum() <= _PLACEHOLDERS:
        return [*UNITS][np.bincount(units[modern]).argmax()] + SINCE_1970
    return [*UNITS][int(np.quantile(units, 0.99, method="lower"))]


def _of_times(name: str, survey: Survey) -> ColumnFormat:
    distinct = survey.distinct(name)
    form = ColumnFormat(time=time_form(name, distinct), date_order=order_shown(distinct))
    return survey.chunk.format_of(name, form)


def sampled_times(name: str, survey: Survey) -> np.ndarray:
    """Some of a column's times, or none if they can't be read."""
    with suppress(BadCells):
        return times(survey.distinct(name), _of_times(name, survey)).drop_null().to_numpy()
    return np.zeros(0, np.int64)
