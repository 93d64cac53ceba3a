"""What every reader offers, and the base of those with one row on each line."""

import copy
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import Chunk, Malformed, find_column, fold
from recsys.data.column_format import Bare, DateOrder
from recsys.data.readers.lines import TextFile
from recsys.data.readers.stretch import Stretch

LINE_BLOCK_BYTES = 4 * 2**20
# A missing cell takes no room in the file, but four bytes in a chunk.
MOST_CELLS = 2**24

# What pandas, Dask and readr call an index that has no name.
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__|\.\.\.1")
_MOST_NAMED = 5
_FRACTIONS, _WHOLE = (float, np.floating, Decimal), (int, np.integer)
folded = lru_cache(2**15)(fold)


@dataclass
class Remarks:
    """What a pass has to tell the user: a few sentences of each kind, and a count of the rest."""

    _said: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _counts: Counter[str] = field(default_factory=Counter)

    def add(self, kind: str, sentence: str) -> None:
        """`kind` is a plural, such as `empty rows`."""
        self._counts[kind] += 1
        if self._counts[kind] <= _MOST_NAMED:
            self._said[kind].append(sentence)

    def to_json(self) -> list[Any]:
        return [[kind, said, self._counts[kind]] for kind, said in self._said.items()]

    def extend(self, later: list[Any]) -> None:
        """By what `to_json` gave for the rows that follow."""
        for kind, said, count in later:
            self._said[kind] = [*self._said[kind], *said][:_MOST_NAMED]
            self._counts[kind] += count

    def lines(self) -> list[str]:
        lines = []
        for kind, sentences in self._said.items():
            lines += sentences
            if self._counts[kind] > _MOST_NAMED:
                lines[-1] += f" In all there are {self._counts[kind]:,} {kind}."
        return lines


class Reader:
    """One file or data frame."""

    description: str
    names: list[str]
    """The columns on offer."""
    holders: Sequence[str] = ()
    """Columns whose cells hold named fields, or are all null and so might."""
    oddities: Mapping[str, str] = MappingProxyType({})
    """For a column that isn't read as the user may expect, a sentence that says so."""
    unreadable: Collection[str] = ()
    """The columns that it names, and would refuse to read."""
    is_sparse = False
    """Whether a column that no row fills goes unnamed."""
    decimal_hint: str | None = None
    date_orders: Mapping[str, DateOrder] = {}
    text_columns: Sequence[str] = ()
    """The columns that the file declares to be text, as against those that it has no type for."""
    categories: Sequence[str] = ()
    """The columns that the file declares to be categories, whatever their type."""

    def chunks(self, names: list[str], malformed: Malformed, remarks: Remarks) -> Iterator[Chunk]:
        raise NotImplementedError

    def stretches(self, size: int) -> list[Stretch]:
        """Parts of about `size` bytes of text that `within` takes, or none if it must be whole."""
        return []

    def within(self, stretch: Stretch) -> Self:
        """A reader of those rows alone."""
        raise NotImplementedError

    def text_bytes(self) -> int:
        """About how large the rows would be as plain text, which is what they cost."""
        raise NotImplementedError

    def interpretation(self) -> str:
        """All that its chunks depend on beside the file's bytes and the `Reading`."""
        return repr([self.description, self.names])

    def share_read(self, rows: int) -> float:
        """How far `chunks` has come, when it has given so many rows."""
        return 1.0

    def guessed_encoding(self) -> str | None:
        return None

    def bare_numbers(self, name: str) -> Bare | None:
        """Which typed numbers a column holds, if they arrive as text."""
        return None

    def index_columns(self) -> list[str]:
        return list(filter(_INDEX_NAME.fullmatch, self.names))

    def fields_of(self, holder: str) -> set[str]:
        """The columns that a holder's cells give."""
        return set()

    def find(self, name: str) -> str | None:
        """This reader's spelling of a column's name."""
        return find_column(name, self._alike.get(folded(name), ()))

    @cached_property
    def _alike(self) -> dict[str, list[str]]:
        return _by_folded_name(tuple(self.names))


@lru_cache(16)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Cached, so that files with the same columns share one."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(folded(name), []).append(name)
    return alike


class TextReader(Reader):
    """The base of the readers of text files."""

    def __init__(self, file: TextFile) -> None:
        self.file = file

    def within(self, stretch: Stretch) -> Self:
        reader = copy.copy(self)
        reader.file = self.file.within(stretch)
        return reader

    def text_bytes(self) -> int:
        return self.file.text_bytes

    def share_read(self, rows: int) -> float:
        return self.file.share_read

    def guessed_encoding(self) -> str | None:
        return self.file.guessed_encoding

    def locate(self, lines: np.ndarray, row: int) -> str:
        return f"{self.file.path}, line {lines[row]}"


class LineReader(TextReader):
    """A format with one row on each line."""

    def parse(self, text: str) -> dict[str, Any] | None:
        """A line's cells as text or lists of text. A `ValueError` says what is wrong."""
        raise NotImplementedError

    def stretches(self, size: int) -> list[Stretch]:
        return self.file.stretches(size, lambda line, block: True)

    def chunks(self, names: list[str], malformed: Malformed, remarks: Remarks) -> Iterator[Chunk]:
        most = max(1, MOST_CELLS // len(names))
        for first, block in self.file.blocks(LINE_BLOCK_BYTES):
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
            cuts = [0, *ends[most - 1 : -1 : most].tolist(), len(block)]
            for i in range(len(cuts) - 1):
                piece = block[cuts[i] : cuts[i + 1]]
                table, lines = self._read(piece, first + i * most, names, malformed)
                yield Chunk(table, partial(self.locate, lines))

    def _read(
        self, block: bytes, first: int, names: list[str], malformed: Malformed
    ) -> tuple[pa.Table, np.ndarray]:
        """A block's rows, and the line of each."""
        return self._parsed(enumerate(block.decode().split("\n"), first), names, malformed)

    def _parsed(
        self, numbered: Iterable[tuple[int, str]], names: list[str], malformed: Malformed
    ) -> tuple[pa.Table, np.ndarray]:
        """Python's share of the work follows the cells that are filled, not rows times columns."""
        filled: dict[str, dict[int, Any]] = {name: {} for name in names}
        lines: list[int] = []
        for line, text in numbered:
            try:
                row = self.parse(text) if text.strip() else None
            except ValueError as error:
                malformed.report(partial("{}, line {}, {}.".format, self.file.path, line, error))
                continue
            if row is not None:
                place = len(lines)
                lines.append(line)
                for name, value in row.items():
                    if name in filled:
                        filled[name][place] = value
        blank = pa.nulls(len(lines), pa.string())
        columns = [_spread(cells, len(lines)) if cells else blank for cells in filled.values()]
        return pa.table(columns, names=names), np.array(lines, np.int64)


def _spread(cells: dict[int, Any], rows: int) -> pa.Array:
    values = text_column(list(cells.values()))
    if len(cells) == rows:
        return values
    places = np.full(rows, -1, np.int32)
    places[list(cells)] = np.arange(len(cells))
    return values.take(pa.array(places, mask=places < 0))


def bare_numbers_in(values: Iterable[Any]) -> Bare | None:
    """Whether these values hold typed fractions, typed whole numbers or neither."""
    found: Bare | None = None
    for value in values:
        if isinstance(value, _FRACTIONS) and not math.isnan(value):
            return "fractions"
        if isinstance(value, _WHOLE) and not isinstance(value, bool):
            found = "whole"
    return found


def as_text(value: Any) -> Any:
    """A Python value as text, or as a list of texts."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [None if item is None else str(item) for item in value]
    return str(value)


def text_column(values: list[Any], as_lists: bool = False) -> pa.Array:
    """An Arrow column of texts, or of lists of them if any value is a list."""
    if not as_lists and not any(isinstance(value, list) for value in values):
        return pa.array(values, pa.string())
    lists = [[value] if isinstance(value, str) else value for value in values]
    return pa.array(lists, pa.list_(pa.string()))
