"""The readers of data that has its own structure: Parquet, data frames and libFM."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from recsys.data.cells.chunk import CHUNK_ROWS, Chunk, Malformed, check_names, shorten
from recsys.data.cells.values import is_list
from recsys.data.read.lines import TextFile
from recsys.errors import UserError

LINE_BLOCK_BYTES = 4 * 2**20

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
LIBFM_LINE = re.compile(rf"\s*({_NUMBER})((?:[ \t]+\d+:{_NUMBER})*+)\s*(?:#.*)?")


class ParquetReader:
    description = "Parquet"

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with parquet.ParquetFile(path) as file:
                stored, self.rows = file.schema_arrow.names, file.metadata.num_rows
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        self.names = check_names(stored, path)
        self._stored = dict(zip(self.names, stored, strict=True))

    def chunks(self, names: list[str], malformed: Malformed) -> Iterator[Chunk]:
        stored = [self._stored[name] for name in names]
        start = 0
        try:
            with parquet.ParquetFile(self.path, buffer_size=2**18, pre_buffer=False) as file:
                for batch in file.iter_batches(CHUNK_ROWS, columns=stored, use_threads=False):
                    table = pa.table([_without_views(batch[name]) for name in stored], names=names)
                    yield Chunk(table, partial(self._locate, start))
                    start += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _locate(self, start: int, row: int) -> str:
        return f"{self.path}, row {start + row + 1}"

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"{self.path} is not a whole Parquet file: {error}")


class FrameReader:
    """A pandas data frame, a dict of lists, or anything else that Arrow makes a table of."""

    description = "a data frame"

    def __init__(self, frame: Any) -> None:
        if not hasattr(frame, "keys"):
            try:
                table = pa.Table.from_pylist(frame) if isinstance(frame, list) else pa.table(frame)
            except (TypeError, ValueError, AttributeError) as error:
                raise UserError(f"Expected a path or a data frame: {error}") from None
            self.names = check_names(table.column_names, "The data frame")
            self._columns = dict(zip(self.names, table.columns, strict=True))
        else:
            self.names = check_names(map(str, frame.keys()), "The data frame")
            self._columns = {name: frame[key] for name, key in zip(self.names, frame, strict=True)}

    def chunks(self, names: list[str], malformed: Malformed) -> Iterator[Chunk]:
        try:
            table = pa.table({name: _to_arrow(self._columns[name]) for name in names})
        except (TypeError, ValueError) as error:
            raise UserError(f"The data frame's columns can't be read: {error}") from None
        yield Chunk(table, lambda row: f"The data frame, row {row} (counting from 0)")


def _without_views(cells: Any) -> Any:
    """Polars stores text as views, which most of Arrow's functions don't take."""
    if cells.type == pa.string_view():
        return cells.cast(pa.string())
    if is_list(cells.type) and cells.type.value_type == pa.string_view():
        return cells.cast(pa.list_(pa.string()))
    return cells


def _to_arrow(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _without_views(values)
    if isinstance(values, str):
        raise TypeError(f"{shorten(values)} is one value, not a column of them")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Mixed types, or integers too large for Arrow to guess a type for.
        return text_column([as_text(value) for value in values])


def as_text(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [None if item is None else str(item) for item in value]
    return str(value)


def text_column(values: list[Any], as_lists: bool = False) -> pa.Array:
    if not as_lists and not any(isinstance(value, list) for value in values):
        return pa.array(values, pa.string())
    lists = [[value] if isinstance(value, str) else value for value in values]
    return pa.array(lists, pa.list_(pa.string()))


class LineReader:
    """A format with one row on each line."""

    names: list[str]

    def __init__(self, file: TextFile) -> None:
        self.file = file

    def parse(self, text: str) -> dict[str, Any] | None:
        """A line's cells as text or lists of text. A `ValueError` says what is wrong."""
        raise NotImplementedError

    def chunks(self, names: list[str], malformed: Malformed) -> Iterator[Chunk]:
        for first, block in self.file.blocks(LINE_BLOCK_BYTES):
            table, lines = self._read(block, first, names, malformed)
            yield Chunk(table, partial(self._locate, lines))

    def _read(
        self, block: bytes, first: int, names: list[str], malformed: Malformed
    ) -> tuple[pa.Table, np.ndarray]:
        """A block's rows, and the line of each."""
        return self._parsed(enumerate(block.decode().split("\n"), first), names, malformed)

    def _parsed(
        self, numbered: Iterable[tuple[int, str]], names: list[str], malformed: Malformed
    ) -> tuple[pa.Table, np.ndarray]:
        rows, lines = [], []
        for line, text in numbered:
            try:
                row = self.parse(text) if text.strip() else None
            except ValueError as error:
                malformed.report(partial("{}, line {}, {}.".format, self.file.path, line, error))
                continue
            if row is not None:
                rows.append(row)
                lines.append(line)
        table = pa.table({name: text_column([row.get(name) for row in rows]) for name in names})
        return table, np.array(lines, np.int64)

    def _locate(self, lines: np.ndarray, row: int) -> str:
        return f"{self.file.path}, line {lines[row]}"


class LibfmReader(LineReader):
    description = "libFM"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        self.names = ["label", "features", "values"]

    def parse(self, text: str) -> dict[str, Any] | None:
        if text.startswith("#"):
            return None
        match = LIBFM_LINE.match(text)
        end = match.end() if match else 0
        if not match or end < len(text):
            found = shorten(text[end:])
            raise ValueError(
                f"column {end + 1}: {found} is not of the form `label index:value ...`"
            )
        pairs = match[2].replace(":", " ").split()
        return {"label": match[1], "features": pairs[0::2], "values": pairs[1::2]}
