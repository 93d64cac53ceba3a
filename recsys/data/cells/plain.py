"""Python values that need no reading, taken as they are.

Arrow's functions cost microseconds a call however few the cells, and a column takes dozens of
calls. Each function here gives what its general reader would, or None where it can't be sure.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from recsys.data.cells.chunk import MAX_LIST_LENGTH, BadCells
from recsys.data.cells.numbers import LARGEST, missing_codes
from recsys.data.cells.times import SINCE_1970, UNITS, counted_times, is_modern
from recsys.data.cells.values import BOOLEANS, OTHER_SEPARATOR
from recsys.data.cells.words import ascii_words
from recsys.data.column_format import ColumnFormat
from recsys.data.declarations import Label

_NONE = type(None)
# In cells that each stand between two NULs.
_RESPELLED = re.compile(r"[.,]0+\0|E\+|\s\0|\0\s")
_ISO = re.compile(
    r"[12]\d{3}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:[0-5]\d)?)?",
    re.ASCII,
)
_START = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class PlainCells:
    """Reads the cells of one column."""

    def __init__(self, form: ColumnFormat) -> None:
        self._form = form
        self._missing = frozenset(form.reading.missing)
        self._special = self._missing.union(BOOLEANS) - {""}
        self._codes = frozenset(missing_codes(form))
        pattern = form.reading.time_format
        self._time = pattern if pattern in UNITS else form.time
        self._unit = UNITS.get((self._time or "").removesuffix(SINCE_1970))

    def ids(self, cells: Sequence[Any]) -> list[str] | None:
        kinds = set(map(type, cells))
        if kinds == {str}:
            ids = list(cells)
        elif kinds <= {str, _NONE}:
            ids = [cell or "" for cell in cells]
        elif kinds - {_NONE} in ({int}, {bool}) and not self._form.digits:
            ids = ["" if cell is None else str(cell).lower() for cell in cells]
        else:
            return None
        text = "\0" + "\0".join(ids) + "\0"
        may_differ = "." in text or "," in text or "+" in text or len(text.split(None, 1)) > 1
        respelled = self._form.iso_times or (may_differ and _RESPELLED.search(text))
        if respelled or not self._special.isdisjoint(ids):
            return None
        if not text.isascii():
            composed = unicodedata.is_normalized("NFC", text)
            if not (composed and all(map(str.isprintable, ids))):
                return None
        if words := self._form.booleans:
            spelled = dict(zip(("false", "true", "0", "1"), words * 2, strict=True))
            return [spelled.get(id_, id_) for id_ in ids]
        return ids

    def id_lists(self, cells: Sequence[Any], separator: str) -> list[list[str] | None] | None:
        """A missing cell stays None."""
        kinds = set(map(type, cells)) - {_NONE}
        if kinds == {str} and separator != " " and not self._form.separators:
            if any(cell[-1] in "]})" for cell in cells if cell) or self.ids(cells) != list(cells):
                return None
            if any(OTHER_SEPARATOR.search(it) for it in cells if it and separator not in it):
                return None
            cells = [cell.split(separator) if cell else None for cell in cells]
        elif not kinds <= {list}:
            return None
        lengths = [len(cell or ()) for cell in cells]
        if max(lengths, default=0) > MAX_LIST_LENGTH:
            return None
        items = self.ids(list(chain.from_iterable(filter(None, cells))))
        if items is None or self._form.padding in items:
            return None
        ends = pairwise(accumulate(lengths, initial=0))
        return [None if c is None else items[a:b] for c, (a, b) in zip(cells, ends, strict=True)]

    def texts(self, cells: Sequence[Any]) -> list[list[str] | None] | None:
        """Each cell's words. A missing cell stays None."""
        if not set(map(type, cells)) <= {str, _NONE}:
            return None
        for cell in filter(None, cells):
            usual = cell.isascii() and cell.isprintable() and len(cell) <= MAX_LIST_LENGTH
            if not usual or cell.isspace() or cell.strip() in self._missing:
                return None
        return [ascii_words(cell) if cell else None for cell in cells]

    def numbers(self, cells: Sequence[Any]) -> list[float] | None:
        """NaN where missing."""
        kinds = set(map(type, cells))
        if not kinds <= {int, float, _NONE}:
            return None
        if any(map(LARGEST.__lt__, map(abs, filter(None, cells)))):
            return None
        if self._codes and not self._codes.isdisjoint(cells):
            return None
        return [math.nan if cell is None else float(cell) for cell in cells]

    def labels(self, cells: Sequence[Any], label: Label) -> list[float] | None:
        if (numbers := self.numbers(cells)) is None or label.kind == "regression":
            return numbers
        if label.at_least is not None:
            return [it if math.isnan(it) else float(it >= label.at_least) for it in numbers]
        return numbers if label.positive is None and {0, 1, None}.issuperset(cells) else None

    def weights(self, cells: Sequence[Any]) -> list[list[float] | None] | None:
        if set(map(type, cells)) != {list}:
            return None
        found = [self.numbers(cell) for cell in cells]
        return None if any(it is None or math.isnan(sum(it)) for it in found) else found

    def vectors(self, cells: Sequence[Any], width: int) -> list[list[float] | None] | None:
        """A missing cell stays None."""
        given = [cell for cell in cells if cell is not None]
        if not all(type(cell) is list and len(cell) == width for cell in given):
            return None
        if not set(map(type, chain.from_iterable(given))) <= {int, float}:
            return None
        try:
            values = np.array(given, np.float64)
        except OverflowError:
            return None
        usable = (np.abs(values) <= LARGEST).all()
        if not usable or (self._codes and np.isin(values, list(self._codes)).any()):
            return None
        found = iter(values.astype(np.float32).tolist())
        return [None if cell is None else next(found) for cell in cells]

    def times(self, cells: Sequence[Any]) -> list[int | None] | None:
        if self._form.reading.time_format not in (None, *UNITS):
            return None
        kinds = set(map(type, cells))
        if not (kinds <= {str, int, _NONE} and self._missing.isdisjoint(cells)):
            return None
        try:
            if kinds == {str} and all(map(_ISO.fullmatch, cells)):
                moments = map(datetime.fromisoformat, cells)
                zoned = (it if it.tzinfo else it.replace(tzinfo=UTC) for it in moments)
                return [(moment - _START) // _MICROSECOND for moment in zoned]
            if kinds == {int} and (counts := self.numbers(cells)):
                if (
                    self._unit
                    and is_modern(min(counts) * self._unit)
                    and is_modern(max(counts) * self._unit)
                ):
                    return [round(it * self._unit) for it in counts]
                return counted_times(np.array(counts), self._time).tolist()
        except (ValueError, BadCells):
            return None
        return [None] * len(cells) if kinds == {_NONE} else None
