"""Guessing what a column holds from its name and a sample of its cells."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.numbers import NUMBER, without_symbol
from recsys.data.cells.times import SPREADSHEET, TIME, with_format
from recsys.data.cells.values import flags, list_lengths, matches, split
from recsys.data.infer.survey import Survey
from recsys.data.schema import Decision
from recsys.data.settings import Feature

_CODE_WORDS = (
    "id ids uid uuid guid key code codes idx index row unnamed zip zipcode postcode postal hash "
    "sku isbn upc ean ip type category cat class"
)
_ENTITY_WORDS = (
    "user item movie product customer member visitor session ad advertiser campaign creative "
    "publisher site app device channel store shop seller merchant brand author artist song track "
    "video article book query page city country region genre occupation os slot segment"
)
_AMOUNT_WORDS = (
    "n num count cnt total sum avg mean min max age price amount cost score rate ratio size "
    "length duration seconds minutes hours days years clicks views quantity qty rating per "
    "weeks weight height width distance gain loss income salary revenue value"
)
_TIME_WORDS = "time timestamp ts date datetime at epoch dt unixtime day"
_SEPARATORS = ("|", "^", ";", ",", " ")
_FEW_VALUES = 20
_ENOUGH_ROWS = 20


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _says(words: list[str], vocabulary: str) -> bool:
    return not set(words).isdisjoint(vocabulary.split())


def _named_as_code(name: str) -> bool:
    words = words_of(name)
    if _says(words[-1:], _CODE_WORDS) or _says(words[:1], "id unnamed"):
        return True
    stems = "|".join(_ENTITY_WORDS.split())
    ends = re.fullmatch(rf"(?:{stems})(?:id|no)?|[a-z]id", "".join(words[-1:]))
    return ends is not None and not _says(words, _AMOUNT_WORDS)


def guess(name: str, survey: Survey) -> Decision:
    cells = survey.sample[name].drop_null()
    if name in survey.constant:
        return Decision({}, "constant" if len(cells) else "empty, or not plain values")
    if not len(cells):
        return Decision({}, "almost always empty")
    distinct = pc.unique(cells)
    if name in survey.listed:
        return _listed(name, cells, "|", "stored as lists")
    if _is_time(name, distinct, survey):
        return _time(name, distinct, survey)
    if _is_numeric(bare := without_symbol(cells)):
        if not bare.equals(cells):
            return Decision({name: Feature("number", name)}, "amounts with a symbol")
        return _with_buckets(
            name, cells, _numeric(name, cells.filter(matches(cells, NUMBER)), survey)
        )
    if separator := separator_of(cells):
        return _listed(name, cells, separator, f"split by {separator!r}")
    if _is_unique(cells, survey):
        return Decision({}, "hardly ever repeats")
    return Decision({name: Feature("id", name)}, "text")


def _with_buckets(name: str, cells: pa.Array, decision: Decision) -> Decision:
    """Where most of a number's cells are alike, scaling squeezes the rest together."""
    counts = pc.value_counts(cells).field("counts").to_numpy()
    spiky = len(counts) > _FEW_VALUES and counts.max() > 0.8 * len(cells)
    if not spiky or decision.features != {name: Feature("number", name)}:
        return decision
    buckets = {f"{name}_bucket": Feature("buckets", name, buckets=64)}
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
    numeric = matches(distinct, f"{NUMBER}|-")
    if numeric.all():
        return bool(matches(distinct, NUMBER).any())
    mostly = numeric.mean() >= 0.9 or (numeric.sum() > 2 and (~numeric).sum() == 1)
    return bool(mostly and flags(pc.is_in(cells, distinct.filter(numeric))).mean() >= 0.9)


def _numeric(name: str, cells: pa.Array, survey: Survey) -> Decision:
    number, code = {name: Feature("number", name)}, {name: Feature("id", name)}
    comma = (survey.notation.reading.decimal or survey.notation.decimal_hint) == "comma"
    zeros, group = (r",0+", r"[. ]") if comma else (r"\.0*", "[, ]")
    cells = pc.replace_substring(cells, "\u2212", "-")
    if not matches(cells, rf"[-+]?(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({zeros})?").all():
        if _says(words_of(name)[-1:], "id ids"):
            return (
                _listed(name, cells, ",", "split by ','")
                if name.lower().endswith("s")
                else Decision(code, "named as an id")
            )
        return Decision(number, "has fractions")
    digits = pc.replace_substring_regex(cells, f"{zeros}$|{group}|[+]", "")
    values = digits.cast(pa.float64()).to_numpy()
    named = _named_as_code(name)
    if _is_unique(digits, survey):
        steps = np.diff(values)
        rows = np.diff(survey.positions)
        if len(steps) == len(rows) and (steps == rows).mean() > 0.9:
            return Decision({}, "a row number")
        if named:
            return Decision({}, "hardly ever repeats")
    if named:
        return Decision(code, "whole numbers, named as a code")
    if _says(words_of(name), _AMOUNT_WORDS):
        return Decision(number, "whole numbers, named as an amount")
    if matches(digits, r"0\d+").any():
        return Decision(code, "has leading zeros")
    if np.abs(values).max() >= 1e14 or np.median(values) >= 1e9:
        return Decision(code, "too long to be amounts")
    kinds = len(np.unique(values))
    if 2 < kinds <= min(_FEW_VALUES, len(values) / 10):
        return Decision(code, f"only {kinds} whole numbers")
    if _repeat_like_codes(values):
        return Decision(code, "whole numbers that repeat like codes")
    return Decision(number, "whole numbers")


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


def _is_time(name: str, distinct: pa.Array, survey: Survey) -> bool:
    pattern = survey.notation.reading.time_format
    if pattern == SPREADSHEET and _could_be_serial_dates(name, distinct):
        return True
    if pattern:
        first = distinct[:200]
        if len(with_format(first, pattern).drop_null()) >= 0.9 * len(first):
            return True
    if matches(distinct, TIME).mean() >= 0.9:
        return True
    since_1970 = r"([3-9]\d{8}|[1-3]\d{9})(\d{3}){0,3}([.,]\d+)?"
    compact = r"(19|20)\d\d[01]\d[0-3]\d(\d{6})?"
    named = _says(words_of(name), _TIME_WORDS) or name.lower().endswith(("time", "stamp"))
    if named and not _says(words_of(name)[-1:], _CODE_WORDS):
        return bool(matches(distinct, f"{since_1970}|{compact}").mean() >= 0.9)
    # With no header to go by, only the size of the numbers tells.
    recent = r"(9\d{8}|1\d{9})(\d{3})?"
    return re.fullmatch(r"column\d+", name) is not None and bool(matches(distinct, recent).all())


def _could_be_serial_dates(name: str, distinct: pa.Array) -> bool:
    named = _says(words_of(name), _TIME_WORDS)
    return named and bool(matches(distinct, r"[345]\d{4}([.,]\d+)?").all())


def doubts(name: str, survey: Survey) -> list[str]:
    """Warnings of cells that may not mean what they are taken for."""
    distinct = pc.unique(survey.sample[name].drop_null())
    if not len(distinct):
        return []
    if _could_be_serial_dates(name, distinct) and not survey.notation.reading.time_format:
        return [
            f"if column {name!r} holds a spreadsheet's dates, set data.time_format=spreadsheet."
        ]
    if len(distinct) > _FEW_VALUES and matches(distinct, rf"({NUMBER})\pZ\pL{{1,7}}").mean() > 0.9:
        return [
            f"column {name!r} holds amounts with units, such as {distinct[0].as_py()!r}. "
            "They are taken as text; remove the units to make numbers of them."
        ]
    spellings: dict[str, str] = {}
    for word in distinct.to_pylist() if len(distinct) <= 1000 else ():
        plain = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        other = spellings.setdefault(plain, word)
        composed = unicodedata.is_normalized("NFC", other + word)
        if other != word and composed and len(plain) > 1 and plain not in ("true", "false"):
            return [f"column {name!r} has both {other!r} and {word!r}, which are different ids."]
    return []


def _time(name: str, distinct: pa.Array, survey: Survey) -> Decision:
    features = {f"{name}_weekday": Feature("weekday", name)}
    midnight = r"\d{8}|[^:]*[-/. ][^:]*[-/. ][^:]*|.*[T ]00:00(:00(\.0+)?)?(Z|\+00:?00)?"
    if survey.notation.reading.time_format or not matches(distinct, midnight).all():
        features = {f"{name}_hour": Feature("hour", name), **features}
    return Decision(features, "times")


def separator_of(cells: pa.Array, sure: bool = False) -> str | None:
    """What separates the cells' items. Unless they are `sure` to be lists, that must show."""
    distinct = pc.unique(cells)[:2000]
    if matches(distinct, r"(?s)\[.*\]").mean() > 0.9:
        return "|"
    for separator in _SEPARATORS:
        share = flags(pc.match_substring(distinct, separator)).mean()
        if share > 0 and sure:
            return separator
        if share < 0.05:
            continue
        pieces = split(distinct, separator)
        items = pc.utf8_trim_whitespace(pieces.flatten())
        # Names and titles hold commas and spaces too, but their pieces seldom repeat.
        recombined = len(pc.unique(items)) < 0.7 * len(distinct)
        varied = len(np.unique(list_lengths(pieces))) > 1
        coded = varied and matches(items, r"[\w.-]*\d[\w.-]*").mean() > 0.95
        if separator in "|^" or coded or (recombined and separator != " "):
            return separator
    return None


def _listed(name: str, cells: pa.Array, separator: str, reason: str) -> Decision:
    items = split(cells[:2000], separator).flatten()
    if matches(items, r"-?\d*\.\d*[1-9]\d*(e-?\d+)?").sum() > len(items) / 2:
        return Decision({}, "lists of fractions, which only serve as a list's weights")
    return Decision({name: Feature("list", name, separator=separator)}, reason)
