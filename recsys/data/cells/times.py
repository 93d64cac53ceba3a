"""Raw cells as times: microseconds since 1970, in UTC where the cell names a zone."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags
from recsys.data.cells.chunk import refuse
from recsys.data.cells.numbers import NUMBER, most_slips, numbers
from recsys.data.cells.values import by_distinct, matches, spell_ids, text
from recsys.data.column_format import ColumnFormat, DateOrder
from recsys.data.engine import select

SECOND = 10**6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
SPREADSHEET = "spreadsheet"
UNITS = {"seconds": 1e6, "milliseconds": 1e3, "microseconds": 1.0, "nanoseconds": 1e-3}
DIGIT_FORMATS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
"""Dates that are written as one whole number, with their lengths."""
SINCE_1970 = " since 1970"
_DAYS_TO_1970 = 25569

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*\\.?"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[-, ]+(?:\d{{4}}|\d\d)|{_MONTH} \d\d?,? \d{{4}}"
)
TIME = (
    rf"(?i)(?:[a-z]{{3,9}}, )?(?P<date>{_DATE})"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_ONE_OR_TWO_DIGITS = r"(?:\d\d|\d\b)"
# What DuckDB reads as Python does. Left to itself, it takes the `24` of `%Y` for the year 24.
_DIRECTIVES = {
    **dict.fromkeys(("%m", "%d", "%H", "%I", "%M", "%S"), _ONE_OR_TWO_DIGITS),
    **dict.fromkeys(("%a", "%A", "%b", "%B", "%p"), "[A-Za-z]+"),
    "%Y": r"[1-9]\d{3}",
    "%y": r"\d\d",
    "%f": r"(?:\d{6}|\d{1,5}\b)",
    "%z": r"[-+][01]\d:?[0-5]\d\b",
}
_NOT_A_TIME = "is not a date or time. For an unusual form set data.time_format, such as %d.%m.%y."


def times(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    """int64, with null where missing."""
    kind = cells.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        unit = pa.timestamp("us", getattr(kind, "tz", None))
        return cells.cast(unit, safe=False).cast(pa.int64())
    return by_distinct(cells, lambda found: _spelled(found, form)).dictionary_decode()


def _spelled(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    pattern = form.reading.time_format
    if pattern is None or pattern in UNITS:
        return _usual(text(cells, form), form)
    cells = spell_ids(cells, form)
    if pattern == SPREADSHEET:
        serial = pc.if_else(matches(cells, r"\d{1,6}([.,]\d+)?"), cells, None)
        days = pc.replace_substring(serial, ",", ".").cast("f8").fill_null(0).to_numpy()
        parsed = pa.array(counted_times(days, SPREADSHEET), mask=flags(serial.is_null()))
    else:
        parsed = with_format(cells, pattern)
    # The format is for the odd column; others may be written in a way that needs none.
    left = flags(parsed.is_null()) & flags(pc.not_equal(cells, ""))
    plain = matches(cells, r"\d{4}-\d\d-\d\d.*|\d{9,}")
    refuse(left & ~plain, f"doesn't fit data.time_format={pattern}.")
    return pc.coalesce(parsed, _usual(pc.if_else(left, cells, None), form))


def _usual(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    counted = matches(cells, NUMBER)
    written = _written(pc.if_else(counted, None, cells), form)
    if not counted.any():
        return written
    counts = numbers(pc.if_else(counted, cells, None), form)
    unit = form.reading.time_format
    counted_as = unit if unit in UNITS else form.time
    values = np.nan_to_num(counts.to_numpy(zero_copy_only=False))
    return pc.if_else(counted, counted_times(values, counted_as), written)


def with_format(cells: pa.Array, pattern: str) -> pa.Array:
    """int64, with null where a cell doesn't fit the pattern of Python's `strptime`.

    DuckDB parses the common forms. Python keeps the rest, since DuckDB refuses some (`Z` for `%z`,
    `930` for `%H%M`) and gives others another time (weeks, `%c`, `%x`, `%I` with no `%p`).
    """
    pieces = re.findall("%.?|[^%]+", pattern)
    directives = {piece for piece in pieces if piece[0] == "%"}
    parsed = pa.nulls(len(cells), pa.int64())
    one_clock = directives & {"%H", "%I", "%p"} in (set(), {"%H"}, {"%I", "%p"})
    if directives and directives <= _DIRECTIVES.keys() and one_clock:
        form = "".join(_DIRECTIVES.get(piece) or re.escape(piece) for piece in pieces)
        common = pc.if_else(matches(cells, form), cells, None)
        sql = "SELECT epoch_us(try_strptime(text, ?)) FROM given"
        parsed = select(sql, common, pattern)[0].combine_chunks()
    left = parsed.is_null()
    others = [_strptime(word or "", pattern) for word in cells.filter(left).to_pylist()]
    return pc.replace_with_mask(parsed, left, pa.array(others, pa.int64()))


def _strptime(word: str, pattern: str) -> int | None:
    try:
        moment = datetime.strptime(word, pattern)
    except (ValueError, re.error):
        return None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def counted_times(values: np.ndarray, form: str | None) -> np.ndarray:
    """Numbers in the column's form. Where it has none, each number speaks for itself."""
    refuse(np.abs(values) >= 9e18, _NOT_A_TIME)
    if form is None:
        return _each_alone(values)
    if form == SPREADSHEET:
        is_day = np.abs(values) < 10**7
        seconds = np.round((np.where(is_day, values, 0) - _DAYS_TO_1970) * 86400).astype(np.int64)
        return np.where(is_day, seconds * SECOND, _each_alone(values))
    if form in DIGIT_FORMATS:
        fitting = has_digits(values, DIGIT_FORMATS[form])
        dates = from_digits(values, fitting, form)
        refuse(fitting & flags(dates.is_null()), f"doesn't fit {form}, as the column's others do.")
        return pc.coalesce(dates, _each_alone(np.where(fitting, 0, values))).to_numpy()
    moments = values * UNITS[form.removesuffix(SINCE_1970)]
    if form.endswith(SINCE_1970) and not is_modern(moments[values != 0]).all():
        # Among dates of our age, one in another unit can't be mistaken.
        alone = _each_alone(values)
        moments = np.where(is_modern(alone), alone, moments)
    refuse(np.abs(moments) >= 9e18, f"is too large for {form}, the unit of the column's others.")
    return np.round(moments).astype(np.int64)


def is_modern(moments: Any) -> Any:
    """From 1980 to 2100."""
    return (moments >= 3652 * DAY) & (moments < 47482 * DAY)


def unit_by_size(values: np.ndarray) -> np.ndarray:
    """For each number, the position in `UNITS` of the first that keeps it before the year 5138."""
    return np.digitize(np.abs(values), [1e11, 1e14, 1e17])


def in_own_unit(values: np.ndarray) -> np.ndarray:
    """Unix times as microseconds, each from the unit that its size suggests."""
    return np.round(values * np.array([*UNITS.values()])[unit_by_size(values)]).astype(np.int64)


def has_digits(values: np.ndarray, digits: int) -> np.ndarray:
    """Which numbers have exactly so many digits before the point."""
    return (values >= 10 ** (digits - 1)) & (values < 10**digits)


def from_digits(values: np.ndarray, chosen: np.ndarray, pattern: str) -> pa.Array:
    """int64, with null where a number is not chosen or doesn't fit the pattern."""
    nulls = pa.nulls(len(values), pa.int64())
    if not chosen.any():
        return nulls
    words = pa.array(np.round(values[chosen]).astype(np.int64)).cast(pa.string())
    return pc.replace_with_mask(nulls, pa.array(chosen), with_format(words, pattern))


def _each_alone(values: np.ndarray) -> np.ndarray:
    """Seconds to nanoseconds, told by size; also dates such as 20240131."""
    moments = in_own_unit(values)
    for low, pattern in ((19_000_101, "%Y%m%d"), (19_000_101 * 10**6, "%Y%m%d%H%M%S")):
        if (chosen := (values >= low) & (values < low * 1.11)).any():
            moments = pc.coalesce(from_digits(values, chosen, pattern), moments).to_numpy()
    return moments


def _written(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), pa.int64())
    found = pc.extract_regex(cells, f"^{TIME}$")
    present = flags(cells.is_valid())
    refuse(present & flags(found.is_null()), _NOT_A_TIME)

    def part(name: str) -> np.ndarray:
        digits = pc.utf8_lpad(pc.fill_null(pc.struct_field(found, name), ""), 1, "0")
        return pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()

    def says(name: str, word: str) -> np.ndarray:
        return flags(pc.equal(pc.utf8_lower(pc.struct_field(found, name)), word))

    hour, minute, second = part("hour"), part("minute"), part("second")
    refuse((hour > 24) | (minute > 59) | (second >= 61), "is not a real time of day.")
    after_noon = says("half", "pm")
    hour = np.where(after_noon | says("half", "am"), hour % 12 + 12 * after_noon, hour)
    zone = (part("zone_hour") * 60 + part("zone_minute")) * np.where(says("sign", "-"), -1, 1)
    clock = np.round(((hour * 60 + minute - zone) * 60 + second) * SECOND).astype(np.int64)
    days = by_distinct(pc.struct_field(found, "date"), lambda d: _days(d, form))
    return pa.array(days.dictionary_decode().to_numpy() * DAY + clock, mask=~present)


def order_shown(cells: pa.Array) -> DateOrder | None:
    """Whether the day or the month comes first in this text, if nearly all that tell agree."""
    dates = pc.unique(pc.struct_field(pc.extract_regex(cells, f"^{TIME}$"), "date").drop_null())
    only = {order: it.sum() for order, it in _only_in(_readings(dates)).items()}
    return next((it for it in only if only[it] > 0.95 * sum(only.values())), None)


def _readings(dates: pa.Array) -> dict[DateOrder, np.ndarray]:
    words = dates.to_pylist()
    return {
        order: np.array([_day(word, order) if word else 0 for word in words], float)
        for order in get_args(DateOrder)
    }


def _only_in(readings: dict[DateOrder, np.ndarray]) -> dict[DateOrder, np.ndarray]:
    """For each order, the dates that are real in it alone."""
    is_telling = np.isnan(readings["day first"]) != np.isnan(readings["month first"])
    return {order: is_telling & ~np.isnan(days) for order, days in readings.items()}


def _days(dates: pa.Array, form: ColumnFormat) -> pa.Array:
    readings, order = _readings(dates), form.date_order
    only = _only_in(readings)
    lead = only["day first"].sum() - only["month first"].sum()
    if lead and (form.stands_alone or order is None):
        order = "day first" if lead > 0 else "month first"
    days = readings[order or "day first"]
    against = np.isnan(days) & (only["day first"] | only["month first"])
    problem = f"is not a real date{f' with the {order}' if order else ''}."
    refuse(np.isnan(days), problem, most_slips(against, only[order or "day first"]))
    if order is None:
        problem = (
            "could have the day or the month first. Set data.time_format, such as "
            "%d/%m/%Y or '%m/%d/%Y %H:%M'."
        )
        refuse(days != readings["month first"], problem, most_skipped=0)
    return pa.array(days.astype(np.int64))


def _day(word: str, order: str) -> float:
    """Days since 1970, or NaN."""
    pieces = re.findall(r"\d+", word)
    values = [int(piece) for piece in pieces]
    if name := re.search("[a-z]{3}", word.lower()):
        (day, year), month = values, _MONTHS.index(name[0]) + 1
    elif len(pieces[0]) == 4:
        year, month, day = values
    elif order == "day first" or "." in word:
        day, month, year = values
    else:
        month, day, year = values
    if year < 100 and len(pieces[0]) < 4:
        year += 2000 if year < 69 else 1900
    try:
        return (date(year, month, day) - date(1970, 1, 1)).days
    except ValueError:
        return np.nan
