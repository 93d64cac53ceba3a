"""One pass over a source: an even sample of its rows as text, and what a sample can't show."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, list_lengths, offsets_of
from recsys.data.cells.chunk import BadCells, Chunk, Malformed
from recsys.data.cells.values import is_list, is_number, text
from recsys.data.column_format import Bare, ColumnFormat
from recsys.data.prefetch import ahead
from recsys.data.readers.source import Source
from recsys.data.shuffle import random_bits
from recsys.errors import UserError

_SAMPLE_ROWS = 30_000
_SAMPLE_BYTES = 64 * 2**20
_BYTES_BESIDE_A_CELL = 24
# Of a longer cell only the ends are kept, so that it doesn't crowd out the other columns' rows.
_LONGEST_CELL = 2048
_UNCUT_CELLS = 9

Stored = Literal["list", "category", "text", "number", "time"]


@dataclass(frozen=True)
class Survey:
    """A sample of a source's rows, and some facts about all of them."""

    rows: int
    sample: dict[str, pa.Array]
    """Trimmed strings in the source's order, null where missing; lists are joined by `|`."""
    positions: np.ndarray
    """The row that each sampled one is."""
    constant: set[str]
    """The columns that hold one value in all rows, sampled or not."""
    stored: dict[str, Stored]
    """What the files' own types say, for the columns that have one."""
    chunk: Chunk
    """The sample, with what its files show of how they write numbers."""
    sparse: set[str]
    """The columns that some sampled rows lack, in a format where that leaves no trace."""
    uncut: dict[str, pa.Array]
    """The first few sampled cells that aren't missing, however long."""

    def distinct(self, name: str) -> pa.Array:
        """A column's different sampled cells, but for missing ones."""
        return pc.unique(self.sample[name].drop_null())


class Reservoir:
    """The rows with the lowest random draws, as many as fit."""

    def __init__(self, rows_before: int = 0) -> None:
        """So many rows are drawn from elsewhere, and are sure to fill the sample below a bound."""
        plenty = _SAMPLE_ROWS + 12 * math.isqrt(_SAMPLE_ROWS) + 50
        self._threshold = min(2**64 * plenty // max(rows_before, 1), 2**64 - 1)
        self._tables: list[pa.Table] = []
        self._positions: list[np.ndarray] = []
        self._rows = self._bytes = 0

    def wants(self, positions: np.ndarray) -> np.ndarray:
        return random_bits(0, positions) <= self._threshold

    def add(self, table: pa.Table, positions: np.ndarray) -> None:
        self._tables.append(table)
        self._positions.append(positions)
        self._rows += len(table)
        self._bytes += table.nbytes + _BYTES_BESIDE_A_CELL * len(table) * table.num_columns
        if self._rows > _SAMPLE_ROWS / 2 or self._bytes > _SAMPLE_BYTES / 2:
            self.thinned()

    def __bool__(self) -> bool:
        return bool(self._tables)

    def thinned(self) -> tuple[pa.Table, np.ndarray]:
        table, positions = pa.concat_tables(self._tables), np.concatenate(self._positions)
        sizes = np.full(len(table), _BYTES_BESIDE_A_CELL * table.num_columns)
        for column in table.columns:
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
        draws = random_bits(0, positions)
        order = np.argsort(draws)
        most = min(_SAMPLE_ROWS, int(np.searchsorted(sizes[order].cumsum(), _SAMPLE_BYTES)) + 1)
        if most < len(table):
            self._threshold = int(draws[order[most - 1]])
        kept = draws <= self._threshold
        self._tables, self._positions = [table.filter(kept).combine_chunks()], [positions[kept]]
        self._rows = self._bytes = 0
        return self._tables[0], self._positions[0]


def survey(
    source: Source,
    columns: list[str],
    malformed: Malformed,
    whole: bool = True,
    advance: Callable[[float], None] = lambda share: None,
) -> Survey:
    """Without `whole`, only the first chunk is read."""
    seen = Seen(columns)
    chunks = source.chunks(columns, malformed, advance)
    seen.add(ahead(chunks) if whole else islice(filter(len, chunks), 1))
    return seen.survey(source, malformed)


class Seen:
    """What a run of rows has shown. Those of separate runs add up."""

    def __init__(self, columns: list[str], rows_before: int = 0) -> None:
        self._columns, self._rows_before = columns, rows_before
        self.rows, self.sample = 0, Reservoir(rows_before)
        self._values: dict[str, set[str | None]] = {name: set() for name in columns}
        self._stored: dict[str, Stored] = {}
        self._uncut: dict[str, list[str]] = {name: [] for name in columns}
        self._bare: dict[str, Bare] = {}
        self._hint: str | None = None

    def add(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._hint = self._hint or chunk.decimal_hint
            for name, values in self._values.items():
                self._note(name, kind := _stored_as(chunk.table[name].type))
                if kind == "number" or chunk.bare.get(name) == "fractions":
                    self._bare[name] = "fractions"
                # A few cells nearly always settle it.
                for some in (chunk.slice(0, 100), chunk):
                    if len(values) < 2:
                        cells = _as_text(some.column(name), chunk.format_of(name))
                        values.update(pc.unique(cells)[:2].to_pylist())
            here = self._rows_before + self.rows + np.arange(len(chunk))
            self.rows += len(chunk)
            if (wanted := self.sample.wants(here)).any():
                chosen = chunk if wanted.all() else chunk.without(~wanted)
                texts = []
                for name, uncut in self._uncut.items():
                    cells = _as_text(chosen.column(name), chunk.format_of(name))
                    if len(uncut) < _UNCUT_CELLS:
                        uncut += cells.drop_null()[:_UNCUT_CELLS].to_pylist()
                    texts.append(_clipped(cells))
                self.sample.add(pa.table(texts, names=self._columns), here[wanted])

    def _note(self, name: str, kind: Stored | None) -> None:
        if kind and (kind == "list" or name not in self._stored):
            self._stored[name] = kind

    def to_json(self) -> list[Any]:
        """All but the `sample`."""
        values = {name: sorted(its, key=repr) for name, its in self._values.items()}
        return [self.rows, values, self._stored, self._uncut, self._bare, self._hint]

    def extend(self, later: list[Any]) -> None:
        """By what `to_json` gave for the rows that follow."""
        rows, values, stored, uncut, bare, hint = later
        self.rows, self._hint = self.rows + rows, self._hint or hint
        self._bare |= bare
        for name in self._columns:
            self._note(name, stored.get(name))
            if len(self._values[name]) < 2:
                self._values[name].update(values[name])
            if len(self._uncut[name]) < _UNCUT_CELLS:
                self._uncut[name] += uncut[name]

    def survey(self, source: Source, malformed: Malformed) -> Survey:
        if not self.rows:
            skipped = f" that can be read. {malformed.example}" if malformed.count else "."
            raise UserError(f"{source.path} holds no rows{skipped}")
        stored = dict.fromkeys(source.declared_as_text(), "text") | self._stored
        stored |= dict.fromkeys(source.first.categories, "category")
        table, positions = self.sample.thinned()
        return Survey(
            self.rows,
            {name: table[name].chunk(0) for name in self._columns},
            positions,
            {name for name, values in self._values.items() if len(values) < 2},
            cast(dict[str, Stored], stored),
            Chunk(table, str, source.reading, self._hint, self._bare),
            {name for name in self._columns if source.is_sparse and table[name].null_count},
            {name: pa.array(cells, pa.string()) for name, cells in self._uncut.items()},
        )


def _stored_as(kind: pa.DataType) -> Stored | None:
    if is_list(kind):
        return "list"
    if pa.types.is_dictionary(kind):
        return "category"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "time"
    return "number" if is_number(kind) or pa.types.is_duration(kind) else None


def _as_text(cells: pa.Array, form: ColumnFormat) -> pa.Array:
    try:
        if is_list(cells.type):
            items = _as_text(cells.flatten(), form).fill_null("")
            offsets = offsets_of(list_lengths(cells))
            cells = pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), "|")
        elif pa.types.is_floating(cells.type):
            # Arrow writes large whole floats with an exponent, which hides that they are whole.
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
            integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
            cells = pc.if_else(whole, integers, cells.cast(pa.string()))
        return text(cells, form)
    except (BadCells, pa.ArrowException):
        return pa.nulls(len(cells), pa.string())


def _clipped(cells: pa.Array) -> pa.Array:
    long = flags(pc.greater(pc.binary_length(cells), _LONGEST_CELL))
    if not long.any():
        return cells
    ends = [_ends_of(cell.as_py()) for cell in cells.filter(long)]
    return pc.replace_with_mask(cells, pa.array(long), pa.array(ends, pa.string()))


def _ends_of(cell: str) -> str:
    """Cut between items, where the cell has any."""
    if len(cell) <= _LONGEST_CELL:
        return cell
    head, tail = cell[: _LONGEST_CELL // 2], cell[-_LONGEST_CELL // 2 :]
    for mark in "|^;, ":
        if mark in head and mark in tail:
            return head[: head.rindex(mark)] + tail[tail.index(mark) :]
    return head + tail
