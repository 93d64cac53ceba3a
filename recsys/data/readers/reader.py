"""What every reader offers, and the base of those with one row on each line."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import Chunk, Malformed, find_column, fold
from recsys.data.column_format import Bare, DateOrder
from recsys.data.readers.file_range import FileRange
from recsys.data.readers.lines import TextFile

LINE_BLOCK_BYTES = 4 * 2**20
# A missing cell takes no room in the file, but four bytes in a chunk.
MOST_CELLS = 2**24

# What pandas, Dask and readr call an index that has no name.
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__|\.\.\.1")
_MOST_NAMED = 5
folded = lru_cache(2**15)(fold)


class ReadWarnings:
    """What a pass has to tell the user: a few sentences of each kind, and a count of the rest."""

    def __init__(self) -> None:
        self._said: dict[str, list[str]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, sentence: str) -> None:
        """`kind` is a plural, such as `empty rows`."""
        self.extend([(kind, [sentence], 1)])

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
    structs: Mapping[str, set[str]] = {}
    """The columns that come of each struct or object. A column of nulls may be one too."""
    column_warnings: Mapping[str, str] = {}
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

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        raise NotImplementedError

    def stretches(self, size: int) -> list[FileRange]:
        """Ranges of about `size` bytes of text that `within` takes, or none if it must be whole."""
        return []

    def within(self, stretch: FileRange) -> Self:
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

    def within(self, stretch: FileRange) -> Self:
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

    def parse(self, text: str) -> Any:
        """A line's row, or None for a comment. A `ValueError` says what is wrong."""
        raise NotImplementedError

    def table(self, rows: list[Any], names: list[str]) -> pa.Table:
        """Some columns of what `parse` gave."""
        raise NotImplementedError

    def stretches(self, size: int) -> list[FileRange]:
        return self.file.stretches(size, lambda line, block: True)

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        most = max(1, MOST_CELLS // len(names))
        for first, block in self.file.blocks(LINE_BLOCK_BYTES):
            rows, lines = self.rows(block.decode(), first, malformed)
            for start in range(0, len(rows), most):
                table = self.table(rows[start : start + most], names)
                yield Chunk(table, partial(self.locate, lines[start : start + most]))

    def rows(self, block: str, first: int, malformed: Malformed) -> tuple[list[Any], np.ndarray]:
        """A block's rows, and the line of each."""
        rows, lines = [], []
        for line, text in enumerate(block.split("\n"), first):
            try:
                if text.strip() and (row := self.parse(text)) is not None:
                    rows.append(row)
                    lines.append(line)
            except ValueError as error:
                malformed.report(partial("{}, line {}, {}.".format, self.file.path, line, error))
        return rows, np.array(lines, np.int64)


def text_column(values: Sequence[Any]) -> pa.Array:
    """Python values as an Arrow column of text, or of lists of text if any value is a list."""
    types = set(map(type, values)) - {type(None)}
    if types <= {str}:
        return pa.array(values, pa.string())
    if types == {list} and set(map(type, chain.from_iterable(filter(None, values)))) <= {str}:
        return pa.array(values, pa.list_(pa.string()))
    cells = [list(map(_text, it)) if _is_list(it) else _text(it) for it in values]
    if list not in set(map(type, cells)):
        return pa.array(cells, pa.string())
    return pa.array([[it] if isinstance(it, str) else it for it in cells], pa.list_(pa.string()))


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _text(value: Any) -> str | None:
    """Booleans are spelt as in JSON and Arrow."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return None if value is None else str(value)
