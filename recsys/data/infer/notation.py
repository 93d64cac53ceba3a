"""Settling how each column is written, once, for training and for all later scoring.

mark     `point` or `comma`; `comma beside point` where the files' other columns show the other
order    `day first` or `month first`
time     for times that are numbers: a format of digits, `spreadsheet`, or a unit [`since 1970`]
ids      `booleans false true`, `booleans 0 1`, `times`, `digits N` or `places N`
lists    `enclosed`, or `stored:` and the separators that no item holds
padding  an id
key      `sometimes absent`, for a feature's key that some JSON lines lack
words    `missing`, for a column that is read as a number only where a cell is one
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, Notation, find_column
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
    times,
    unit_by_size,
)
from recsys.data.cells.values import matches
from recsys.data.infer.lists import SEPARATORS, is_enclosed, items_of, padding_of
from recsys.data.infer.survey import Survey
from recsys.data.infer.wording import named_as_amount, named_as_date, named_as_ticks, words_of
from recsys.data.schema import UNDECIDED, Aspect, Field, Schema
from recsys.errors import require

_TRIED = 300
_PLACEHOLDERS = 2
"""How many values of a column of dates may stand for `never` or `unknown`."""
_LAST_DAY = 2958465
"""31 December 9999 in a spreadsheet, which stands for `never`."""


def settle_notation(
    schema: Schema, surveys: dict[str, Survey], earlier: Schema | None, padding: str | None
) -> dict[str, dict[Aspect, str]]:
    """A column that an `earlier` schema read keeps its notation. `padding` is the setting."""
    notation: dict[str, dict[Aspect, str]] = {}
    known = list({field.column for field in earlier.fields(labels=True)}) if earlier else []
    fields = schema.fields(labels=True)
    for field in fields:
        aspects = notation.setdefault(field.column, {})
        if earlier and (then := find_column(field.column, known)):
            aspects |= earlier.notation.get(then, {})
        else:
            aspects |= _of_field(field, surveys[field.column])
            is_feature = field.label is None and field.column not in schema.roles.values()
            if is_feature and field.column in surveys[field.column].sparse:
                aspects["key"] = "sometimes absent"
            if (found := schema.inferred.get(field.column)) and found.reason == UNDECIDED:
                aspects |= {"key": "sometimes absent", "words": "missing"}
                aspects.pop("ids", None)
        if field.kind == "list" and padding is not None:
            aspects["padding"] = str(padding)
            if padding == "none":
                del aspects["padding"]
    marked = {
        name: aspects
        for name, aspects in notation.items()
        if "mark" in aspects and not find_column(name, known)
    }
    shown = {aspects["mark"].split()[0] for aspects in marked.values()}
    for name, aspects in marked.items():
        beside = {*shown, surveys[name].notation.decimal_hint}
        if aspects["mark"] in beside and (others := beside - {aspects["mark"], None}):
            aspects["mark"] += f" beside {others.pop()}"
    usable = padding is None or any(field.kind == "list" for field in fields)
    require(usable, "padding", padding, "no column is read as lists")
    return {column: aspects for column, aspects in notation.items() if aspects}


def _of_field(field: Field, survey: Survey) -> dict[Aspect, str]:
    name = field.column
    cells = survey.sample[name].drop_null()
    if not len(cells) or field.kind == "text":
        return {}
    found: dict[Aspect, str | None] = {}
    if field.kind in ("list", "weights", "vector"):
        items, lengths = items_of(cells, "|" if _is_stored(name, survey) else field.separator)
        found["lists"] = _list_form(name, items, survey)
        if field.kind == "list":
            found |= {"ids": _id_form(pc.unique(items)), "padding": padding_of(items, lengths)}
        else:
            found["mark"] = _mark(name, items, survey)
    elif field.kind == "id":
        found["ids"] = _id_form(pc.unique(cells))
    elif field.kind == "time":
        found = {"time": time_form(name, pc.unique(cells)), "order": _order(name, survey)}
    else:
        found["mark"] = _mark(name, pc.unique(cells), survey)
    return {aspect: value for aspect, value in found.items() if value is not None}


def _is_stored(name: str, survey: Survey) -> bool:
    return survey.stored.get(name) == "list"


def _mark(name: str, cells: pa.Array, survey: Survey) -> str | None:
    if survey.stored.get(name) in ("number", "list"):
        return None
    hint = survey.notation.decimal_hint
    shown = marks_shown(cells) or ({hint} if hint else set())
    return shown.pop() if len(shown) == 1 else None


def _id_form(distinct: pa.Array) -> str | None:
    distinct = distinct.filter(pc.not_equal(distinct, ""))
    if not len(distinct):
        return None
    for words in (("false", "true"), ("0", "1")):
        if matches(distinct, rf"(?i)({'|'.join(words)})(\.0+)?").all():
            return " ".join(["booleans", *words])
    if matches(distinct, ISO_TIME).all():
        return "times"
    digits = distinct.filter(matches(distinct, r"\d+"))
    widths = pc.binary_length(digits).to_numpy()
    if set(widths[matches(digits, r"0\d+")]) == {widths.min(initial=2**30)}:
        return f"digits {widths.min()}"
    places = pc.unique(pc.binary_length(pc.replace_substring_regex(distinct, r"^-?\d+\.", "")))
    if len(places) == 1 and matches(distinct, r"-?\d+\.\d{2,18}").all():
        return f"places {places[0]}"
    return None


def _list_form(name: str, items: pa.Array, survey: Survey) -> str | None:
    cells = survey.sample[name].drop_null()
    if _is_stored(name, survey) or matches(cells, r"(?s)\[.*\]").all():
        free = [mark for mark in SEPARATORS if not pc.match_substring(items, mark).true_count]
        return "stored:" + "".join(free)
    return "enclosed" if is_enclosed(cells) else None


def plain_numbers(distinct: pa.Array) -> np.ndarray:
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


def sampled_times(name: str, survey: Survey) -> tuple[np.ndarray, Notation]:
    """Some of a column's times, or none if they can't be read, and what they have shown."""
    distinct = pc.unique(survey.sample[name].drop_null())
    form = time_form(name, distinct)
    notation = replace(survey.notation, learned={}, elsewhere={})
    if form:
        notation.learn(f"time of {name}", form)
    with suppress(BadCells):
        return times(distinct, name, notation).drop_null().to_numpy(), notation
    return np.zeros(0, np.int64), notation


def _order(name: str, survey: Survey) -> str | None:
    return sampled_times(name, survey)[1].settled("order", name)
