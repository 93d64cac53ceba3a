"""One pass over a source: an even sample of its rows as text, and what a sample can't show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, Bare, Malformed, Notation
from recsys.data.cells.values import flags, is_list, is_number, list_lengths, offsets_of, text
from recsys.data.prefetch import ahead
from recsys.data.read.source import Source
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
    rows: int
    sample: dict[str, pa.Array]
    """Trimmed strings in the source's order, null where missing; lists are joined by `|`."""
    positions: np.ndarray
    """The row that each sampled one is."""
    constant: set[str]
    """The columns that hold one value in all rows, sampled or not."""
    stored: dict[str, Stored]
    """What the files' own types say, for the columns that have one."""
    notation: Notation
    sparse: set[str]
    """The columns that some sampled rows lack, in a format where that leaves no trace."""
    uncut: dict[str, pa.Array]
    """The first few sampled cells that aren't missing, however long."""


class _Sample:
    """The rows with the lowest random draws, as many as fit."""

    def __init__(self) -> None:
        self._threshold = 2**64 - 1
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
    values: dict[str, set[str | None]] = {name: set() for name in columns}
    stored: dict[str, Stored] = {}
    uncut: dict[str, list[str]] = {name: [] for name in columns}
    sample = _Sample()
    bare: dict[str, Bare] = {}
    rows, hint = 0, None
    # Cells are only kept as text here, so any small files may share a chunk.
    chunks = source.chunks(
        columns, malformed, advance, trial=(lambda chunk: None) if whole else None
    )
    for chunk in ahead(chunks) if whole else chunks:
        hint = hint or chunk.notation.decimal_hint
        for name, seen in values.items():
            kind = _stored_as(chunk.table[name].type)
            if kind and (kind == "list" or name not in stored):
                stored[name] = kind
            if kind == "number" or chunk.notation.bare.get(name) == "fractions":
                bare[name] = "fractions"
            if len(seen) < 2:
                seen.update(pc.unique(_as_text(chunk.column(name), chunk.notation))[:2].to_pylist())
        here = np.arange(rows, rows + len(chunk))
        rows += len(chunk)
        if (wanted := sample.wants(here)).any():
            chosen = chunk if wanted.all() else chunk.without(~wanted)
            texts = []
            for name in columns:
                cells = _as_text(chosen.column(name), chunk.notation)
                if len(uncut[name]) < _UNCUT_CELLS:
                    uncut[name] += cells.drop_null()[:_UNCUT_CELLS].to_pylist()
                texts.append(_clipped(cells))
            sample.add(pa.table(texts, names=columns), here[wanted])
        if rows and not whole:
            break
    if not rows:
        skipped = f" that can be read. {malformed.example}" if malformed.count else "."
        raise UserError(f"{source.path} holds no rows{skipped}")
    for name in source.declared_as_text():
        stored.setdefault(name, "text")
    for name in source.first.categories:
        stored[name] = "category"
    table, positions = sample.thinned()
    return Survey(
        rows,
        {name: table[name].chunk(0) for name in columns},
        positions,
        {name for name, seen in values.items() if len(seen) < 2},
        stored,
        Notation(source.reading, hint, elsewhere=source.spellings, bare=bare),
        {name for name in columns if source.is_sparse and table[name].null_count},
        {name: pa.array(cells, pa.string()) for name, cells in uncut.items()},
    )


def _stored_as(kind: pa.DataType) -> Stored | None:
    if is_list(kind):
        return "list"
    if pa.types.is_dictionary(kind):
        return "category"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "time"
    return "number" if is_number(kind) or pa.types.is_duration(kind) else None


def _as_text(cells: pa.Array, notation: Notation) -> pa.Array:
    try:
        if is_list(cells.type):
            items = _as_text(cells.flatten(), notation).fill_null("")
            offsets = offsets_of(list_lengths(cells))
            cells = pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), "|")
        elif pa.types.is_floating(cells.type):
            # Arrow writes large whole floats with an exponent, which hides that they are whole.
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
            integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
            cells = pc.if_else(whole, integers, cells.cast(pa.string()))
        return text(cells, notation)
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
