"""Rows as a reader hands them over: raw cells that remember where they came from."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import whole
from recsys.data.column_format import Bare, ColumnFormat, DateOrder
from recsys.data.schema import split_type
from recsys.data.settings import Reading
from recsys.errors import UserError

MAX_LINE_BYTES = 16 * 2**20
MAX_COLUMNS = 10_000
MAX_LIST_LENGTH = 100_000
CHUNK_ROWS = 65_536
# Arrow's `string` holds 2 GiB, and respelling can make text longer.
_COLUMN_BYTES = 2**29
_SORTED_AT_ONCE = 256


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file, or all rows of several small ones."""

    table: pa.Table
    locate: Callable[[int], str]
    """From a row of the table to words such as `clicks.csv, line 7`."""
    reading: Reading = field(default_factory=Reading)
    decimal_hint: str | None = None
    """The decimal mark that the file's first rows suggest."""
    bare: Mapping[str, Bare] = field(default_factory=dict)
    """The columns whose text stands for typed numbers."""
    files: Sequence[int] = (0,)
    """The first row of each whole file. It is empty for a part of one."""
    date_orders: Mapping[str, DateOrder] = field(default_factory=dict)
    """By column, the order of day and month that the file's first rows show."""
    _coded: dict[str, pa.DictionaryArray] = field(default_factory=dict, init=False, compare=False)

    def __len__(self) -> int:
        return self.table.num_rows

    def column(self, name: str) -> pa.Array:
        array = whole(self.table[name])
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        return _without_unit(array) if self.reading.by_value else array

    def coded(self, name: str) -> pa.DictionaryArray | None:
        """A column of text as its distinct cells, which are found only once."""
        if name not in self._coded and self.table[name].type == pa.string():
            self._coded[name] = pc.dictionary_encode(self.column(name), null_encoding="encode")
        return self._coded.get(name)

    def format_of(self, name: str, settled: ColumnFormat | None = None) -> ColumnFormat:
        """The format that training has `settled` for a column, with what this file shows."""
        own: dict[str, Any] = {"file_decimal": self.decimal_hint, "bare": self.bare.get(name)}
        own |= {"reading": self.reading, "stands_alone": bool(self.files)}
        own |= {"date_order": self.date_orders[name]} if name in self.date_orders else {}
        return replace(settled, **own) if settled else ColumnFormat(**own)

    def slice(self, start: int, length: int) -> "Chunk":
        stop = min(start + length, len(self))
        is_aligned = {start, stop} <= {*self.files, len(self)}
        files = [first - start for first in self.files if is_aligned and start <= first < stop]
        table = self.table.slice(start, length)
        return replace(self, table=table, locate=lambda row: self.locate(start + row), files=files)

    def small_slices(self) -> Iterator["Chunk"]:
        """The same rows, in slices whose columns Arrow can hold as plain text."""
        if len(self) < 2 or all(_plain_bytes(it) <= _COLUMN_BYTES for it in self.table.columns):
            yield self
        else:
            yield from self.slice(0, half := len(self) // 2).small_slices()
            yield from self.slice(half, len(self) - half).small_slices()

    def without(self, bad: np.ndarray) -> "Chunk":
        kept = np.flatnonzero(~bad)
        table = self.table.take(kept)
        files = self.files[:1]
        return replace(self, table=table, locate=lambda it: self.locate(int(kept[it])), files=files)


def _plain_bytes(column: pa.ChunkedArray) -> int:
    kind = column.type
    if pa.types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string()):
        sizes = (pc.binary_length(it.dictionary).take(it.indices) for it in column.chunks)
        return sum(pc.sum(it, min_count=0).as_py() for it in sizes)
    held = column.get_total_buffer_size()  # Quick to ask, but it counts what a slice leaves out.
    return held if held <= _COLUMN_BYTES else column.nbytes


def _without_unit(cells: pa.Array) -> pa.Array:
    """Durations as seconds and times of day as text, so that a type's precision doesn't show."""
    if pa.types.is_duration(cells.type):
        ticks = cells.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, 1000.0 ** ("s", "ms", "us", "ns").index(cells.type.unit))
    if pa.types.is_time(cells.type):
        return pc.replace_substring_regex(cells.cast(pa.string()), r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return cells


class BadCells(Exception):
    """Cells of one column that can't be read. `problem` follows the first one's value."""

    def __init__(self, bad: np.ndarray, problem: str, most_skipped: float = math.inf) -> None:
        super().__init__(problem)
        self.bad = bad
        self.problem = problem
        self.most_skipped = most_skipped
        """More bad rows than so many mean that a setting is at fault, and not the rows."""
        self.column = ""

    def __str__(self) -> str:
        return self.problem

    def message(self, chunk: Chunk) -> str:
        row = int(self.bad.argmax())
        value = chunk.table[self.column][row].as_py()
        shown = "an empty cell" if value in (None, "") else shorten(value)
        return f"{chunk.locate(row)}, column {self.column!r}: {shown} {self.problem}"


def refuse(bad: np.ndarray, problem: str, most_skipped: float = math.inf) -> None:
    """Raise `BadCells` if any cell is marked as bad."""
    if bad.any():
        raise BadCells(bad, problem, most_skipped)


@dataclass
class Malformed:
    """What becomes of malformed rows, and a tally of those skipped."""

    skip: bool = False
    advice: str = ""
    count: int = 0
    example: str = ""
    keeps_empty: bool = False
    """Whether a row of empty cells is a row, as it must be where scores go beside their rows."""

    def report(self, message: Callable[[], str], rows: int = 1) -> None:
        if not self.skip:
            raise UserError(f"{message()}{self.advice}")
        self.example = self.example or message()
        self.count += rows

    @property
    def tally(self) -> tuple[int, str]:
        return self.count, self.example

    def add(self, count: int, example: str) -> None:
        """Another tally."""
        self.count, self.example = self.count + count, self.example or example


def shorten(value: object, most: int = 60) -> str:
    """A value's `repr`, cut to fit a message."""
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """`unicodedata.normalize`, without its quadratic time on a long run of accents."""
    if len(text) > _SORTED_AT_ONCE and not unicodedata.is_normalized(form, text):
        apart: Literal["NFD", "NFKD"] = "NFD" if form == "NFC" else "NFKD"
        pieces = (text[i : i + _SORTED_AT_ONCE] for i in range(0, len(text), _SORTED_AT_ONCE))
        text = "".join(unicodedata.normalize(apart, piece) for piece in pieces)
        if not unicodedata.is_normalized(apart, text):  # A run of accents spans two pieces.
            classes = np.fromiter(map(unicodedata.combining, text), np.uint8, len(text))
            order = np.lexsort((classes, np.cumsum(classes == 0, dtype=np.int32)))
            codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
            text = codes[order].tobytes().decode("utf-32-le")
    return unicodedata.normalize(form, text)


def fold(name: str) -> str:
    """A column's name without what people vary: case, spaces, hyphens, underscores and `:type`."""
    return _loosely(split_type(name.strip())[0])


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()


def find_column(name: str, names: Sequence[str]) -> str | None:
    """The one name that is `name`, exactly or but for case, spacing and `:type`."""
    if name in names:
        return name
    wanted = fold(name)
    alike = [other for other in names if fold(other) == wanted]
    if len(alike) > 1:
        alike = [other for other in alike if _loosely(other) == _loosely(name)]
    return alike[0] if len(alike) == 1 else None


def check_names(names: Iterable[str], where: object) -> list[str]:
    """Column names, trimmed, with blanks filled in."""
    names = [name.strip() or f"column{i + 1}" for i, name in enumerate(names)]
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{where} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise UserError(f"{where} has two columns named {name!r}. Rename one of them.")
        seen.add(name)
    return names
