"""The readers of typed columns: Parquet files and data frames. A struct's fields are columns."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import CHUNK_ROWS, Chunk, Malformed, check_names, find_column, shorten
from recsys.data.cells.values import is_list
from recsys.data.column_format import Bare
from recsys.data.readers.file_range import FileRange
from recsys.data.readers.reader import Reader, ReadWarnings, text_column
from recsys.errors import UserError
from recsys.storage.moving import arrow_file

Keys = tuple[str, ...]
_FRAME = "The data frame"
_CELL_BYTES = 6
_FRACTIONS, _WHOLE = (float, np.floating, Decimal), (int, np.integer)


class _TypedReader(Reader):
    def __init__(self, columns: list[tuple[str, pa.DataType]], where: object) -> None:
        self.structs: dict[str, set[str]] = {}
        self.text_columns: list[str] = []
        self.column_warnings: dict[str, str] = {}
        self._where = where
        names = check_names((stored for stored, _ in columns), where)
        self._keys: dict[str, Keys] = {
            name: (stored,) for name, (stored, _) in zip(names, columns, strict=True)
        }
        """What leads to each column: the stored one's name, then those of fields."""
        offered = [self._offer(name, kind) for name, (_, kind) in zip(names, columns, strict=True)]
        self.names = check_names((name for some in offered for name in some), where)

    def find(self, name: str) -> str | None:
        """A struct can be read whole too, though it is not on offer."""
        whole = name if name in self._keys else None
        return whole or super().find(name) or find_column(name, list(self.structs))

    def _offer(self, name: str, kind: pa.DataType) -> list[str]:
        """The columns that one of this type gives. Of two with one name, the outer one keeps it."""
        if pa.types.is_struct(kind) or pa.types.is_null(kind):
            self.structs[name] = {name}
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            self.text_columns.append(name)
        if pa.types.is_map(kind) or (is_list(kind) and pa.types.is_nested(kind.value_type)):
            what = "maps" if pa.types.is_map(kind) else "lists of structs or of lists"
            self.column_warnings[name] = (
                f"{self._where}, column {name!r} holds {what}, which give no feature. "
                "Store what you need of it as plain columns, lists or structs."
            )
        if not pa.types.is_struct(kind) or not kind.num_fields:
            return [name]
        names = []
        for field in kind:
            inner = f"{name}.{field.name}".strip()
            if inner in self._keys:
                self.column_warnings[inner] = (
                    f"{self._where} has a column {inner!r}, so the field {field.name!r} of "
                    f"{name!r} is not read. Rename one of them."
                )
            else:
                self._keys[inner] = (*self._keys[name], field.name)
                names += self._offer(inner, field.type)
        self.structs[name].update(names)
        return names


class ParquetReader(_TypedReader):
    """Reads a Parquet file, or some of its row groups."""

    description = "Parquet"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stretch: FileRange | None = None
        with _parquet_file(path) as file:
            schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self._ranges = _named_ranges(schema, self.rows)
        self.categories = list(_noted_as(schema, "pandas_type", "categorical"))
        self._periods = _noted_as(schema, "numpy_type", "period[")
        columns = [(field.name, field.type) for field in schema]
        super().__init__(columns + [(name, pa.int64()) for name in self._ranges], path)

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        keys = [self._keys[name] for name in names]
        stored = list(dict.fromkeys(".".join(it) for it in keys if it[0] not in self._ranges))
        start = self._stretch.first if self._stretch else 0
        groups = self._stretch and range(self._stretch.start, self._stretch.stop)
        with _parquet_file(self.path) as file:
            for batch in _batches(file, groups, stored):
                table = pa.table([self._column(batch, start, it) for it in keys], names=names)
                yield Chunk(table, partial(self._locate, start))
                start += len(batch)

    def stretches(self, size: int) -> list[FileRange]:
        with _parquet_file(self.path) as file:
            rows = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        found, enough = [FileRange(0, 0, 0, 0)], size * self.rows / self.text_bytes()
        for group, more in enumerate(rows):
            if (last := found[-1]).rows >= enough:
                found.append(last := FileRange(group, group, last.first + last.rows, 0))
            found[-1] = last._replace(stop=group + 1, rows=last.rows + more)
        return found

    def within(self, stretch: FileRange) -> Self:
        reader = copy.copy(self)
        reader._stretch, reader.rows = stretch, stretch.rows
        return reader

    def text_bytes(self) -> int:
        return max(self.path.stat().st_size, self.rows * len(self.names) * _CELL_BYTES)

    def share_read(self, rows: int) -> float:
        return rows / max(self.rows, 1)

    def _column(self, batch: pa.RecordBatch, start: int, keys: Keys) -> pa.Array:
        if keys[0] in self._ranges:
            return pa.array(self._ranges[keys[0]][start : start + len(batch)], pa.int64())
        if frequency := self._periods.get(keys[0]):
            return _periods_as_text(batch[keys[0]], frequency, self.path)
        return _to_arrow(_field(batch[keys[0]], keys[1:]))

    def _locate(self, start: int, row: int) -> str:
        return f"{self.path}, row {start + row + 1}"


class FrameReader(_TypedReader):
    """A pandas data frame, a dict of lists, or anything else that Arrow makes a table of."""

    description = "a data frame"

    def __init__(self, frame: Any) -> None:
        try:
            columns = columns_of(frame)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"Expected a path or a data frame: {error}") from None
        super().__init__([(name, _nesting(values)) for name, values in columns], _FRAME)
        self._columns = dict(columns)

    def bare_numbers(self, name: str) -> Bare | None:
        outer, *inner = self._keys[name]
        if not _holds_objects(self._columns[outer]):
            return None
        values = _field(self._columns[outer], tuple(inner))
        kinds = set(map(type, values))
        if str not in kinds or len(kinds) == 1:
            return None
        if any(isinstance(it, _FRACTIONS) and not math.isnan(it) for it in values):
            return "fractions"
        return "whole" if any(issubclass(it, _WHOLE) for it in kinds - {bool}) else None

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        keys = [self._keys[name] for name in names]
        try:
            columns = [_to_arrow(_field(self._columns[it[0]], it[1:])) for it in keys]
            table = pa.table(columns, names=names)
        except (TypeError, ValueError) as error:
            raise UserError(f"{_FRAME}'s columns can't be read: {error}") from None
        yield Chunk(table, lambda row: f"{_FRAME}, row {row} (counting from 0)")


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    from pyarrow import parquet  # Its 14 MB are a tenth of a process that only answers requests.

    try:
        with arrow_file(path) as stream:
            yield parquet.ParquetFile(stream, buffer_size=2**18, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _batches(file: Any, groups: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Arrow can't make one whose lists hold 2 GB of text, so it starts over with fewer rows."""
    size, given = CHUNK_ROWS, 0
    while True:
        try:
            rows = 0
            for batch in file.iter_batches(size, groups, columns, use_threads=False):
                if (rows := rows + len(batch)) > given:
                    yield batch.slice(len(batch) - (rows - given))
                    given = rows
            return
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            if size == 1 or not re.search("offset overflow|chunked array", str(error)):
                raise
            size = max(1, size // 16)


def _named_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """Of an index that counts evenly, pandas stores only the ends, in the metadata."""
    # The metadata is only a hint: other tools pass it on unchanged, or write their own.
    with suppress(ValueError, LookupError, TypeError):
        (index,) = schema.pandas_metadata["index_columns"]
        values = range(index["start"], index["stop"], index["step"])
        if index["name"] and str(index["name"]) not in schema.names and len(values) == rows:
            return {str(index["name"]): values}
    return {}


def _noted_as(schema: pa.Schema, key: str, start: str) -> dict[str, str]:
    """Parquet stores periods, and categories of numbers, as numbers. Only pandas' note tells."""
    with suppress(ValueError, LookupError, TypeError):
        notes = {str(it["name"]).strip(): it.get(key) for it in schema.pandas_metadata["columns"]}
        return {name: note for name, note in notes.items() if str(note).startswith(start)}
    return {}


def _periods_as_text(counts: pa.Array, kind: str, path: Path) -> pa.Array:
    try:
        from pandas.arrays import PeriodArray
    except ImportError:
        raise UserError(f"{path} holds pandas' periods. To read it: pip install pandas") from None
    counts = getattr(counts, "storage", counts)
    return _to_arrow(PeriodArray(counts.fill_null(-(2**63)).to_numpy(), dtype=kind))


def columns_of(frame: Any) -> list[tuple[str, Any]]:
    """The named columns of a data frame, a dict of columns or a list of rows."""
    if isinstance(frame, list):
        keys = dict.fromkeys(key for row in frame for key in row.keys())  # noqa: SIM118
        return [(str(key), [row.get(key) for row in frame]) for key in keys]
    if not hasattr(frame, "keys"):
        table = pa.table(frame)
        ranges = _named_ranges(table.schema, len(table))
        return [*zip(table.column_names, table.columns, strict=True), *ranges.items()]
    columns = [(str(key), frame[key]) for key in frame]
    # A Series of Polars holds its lists as further Series.
    columns = [(key, it.to_arrow() if hasattr(it, "to_arrow") else it) for key, it in columns]
    for level, name in enumerate(getattr(getattr(frame, "index", None), "names", ())):
        if name is not None and name not in frame:
            columns.append((str(name), frame.index.get_level_values(level)))
    return columns


def _nesting(values: Any) -> pa.DataType:
    """A column's type, as far as it tells of fields. Python's values are not converted for it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.type
    if _holds_objects(values):
        kinds = set(map(type, values))
        if any(issubclass(kind, Mapping) for kind in kinds):
            cells = [cell for cell in values if isinstance(cell, Mapping)]
            keys = dict.fromkeys(key for cell in cells for key in cell if isinstance(key, str))
            return pa.struct({key: _nesting([cell.get(key) for cell in cells]) for key in keys})
        if kinds <= {type(None)}:
            return pa.null()
    return getattr(getattr(values, "dtype", None), "pyarrow_dtype", pa.string())


def _holds_objects(values: Any) -> bool:
    return isinstance(values, list | tuple) or str(getattr(values, "dtype", None)) == "object"


def _field(values: Any, keys: Keys) -> Any:
    """The field that `keys` lead to, which is missing where its struct is."""
    if not keys:
        return values
    if hasattr(getattr(values, "dtype", None), "pyarrow_dtype"):
        values = pa.array(values)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return pc.struct_field(values, list(keys))
    inner = [cell.get(keys[0]) if isinstance(cell, Mapping) else None for cell in values]
    return _field(inner, keys[1:])


def _usual(kind: pa.DataType) -> pa.DataType:
    """A type that Arrow's functions take, and whose pieces can be joined.

    Polars stores text as views. pandas numbers categories with as few bits as one file needs.
    """
    if kind == pa.string_view():
        return pa.string()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _usual(kind.value_type))
    if is_list(kind) and (items := _usual(kind.value_type)) != kind.value_type:
        return pa.list_(items)
    return kind


def _is_of_pandas(kind: pa.DataType) -> bool:
    """Periods and intervals, which are read as they print: `2024-03` and `(0, 25]`."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "extension_name", "").startswith("pandas.")


def _to_arrow(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if _is_of_pandas(values.type):
            values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
            if pa.types.is_dictionary(values.type):
                return _to_arrow(values.dictionary).take(values.indices)
            cells = values.to_pandas().astype(object)
            return pa.array(list(map(str, cells)), pa.string(), cells.isna().to_numpy())
        kind = _usual(values.type)
        return values if kind == values.type else values.cast(kind)
    if isinstance(values, str | Mapping):
        raise TypeError(f"{shorten(values)} is one value, not a column of them")
    try:
        array = pa.array(values, from_pandas=True)
        return _to_arrow(array) if _is_of_pandas(array.type) else array
    except (pa.ArrowException, OverflowError):
        # Mixed types, or integers too large for Arrow to guess a type for.
        return text_column(list(values))
