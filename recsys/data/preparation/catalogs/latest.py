"""Each user's and item's latest known values of the log's columns.

The rows that hold them are found first, by their times alone. Only those rows are then gathered,
and each column is put in the catalog's order by itself, so memory holds one column at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.arrays import whole
from recsys.data.encoder.events.timeline import NEVER
from recsys.data.encoder.fields import Parsed, has_value
from recsys.data.encoder.stored_values import stored_name, stored_table, take_stored
from recsys.data.encoder.transforms import Transforms
from recsys.data.field import Field
from recsys.data.preparation.scratch import array_on_disk, flags_on_disk, pieces, table_on_disk
from recsys.data.schema import CATALOGS
from recsys.data.settings import SPLITS

_MOST_TEXT_BYTES = 2**31 - 1

Log = Callable[[], Iterator[tuple[Parsed, slice]]]
"""Begins a pass over the parsed rows."""


@dataclass(frozen=True)
class Before:
    """What was known of one role before this log. The arrays go by position in the new catalog."""

    columns: Mapping[Field, pa.ChunkedArray]
    rows: np.ndarray
    """In `columns`, or -1."""
    times: np.ndarray
    """When the values held. They give way to a row of the log that is no older."""
    parts: np.ndarray
    """The last part of the log that they may stem from."""


def latest_values(
    fitted: Transforms,
    log: Log,
    interactions: np.ndarray,
    before: Mapping[str, Before],
    through: Sequence[int],
    scratch: Path,
) -> list[dict[str, pa.Table]]:
    """By role, for each split of `through`: as known from that split and the ones before it.

    An item that those parts say nothing of takes its first value, since a shop describes an item
    before anybody meets it. A user gets none.
    """
    fields = fitted.schema.log_fields()
    filled = _Filled(fields, log, scratch)
    needed = flags_on_disk(len(interactions), scratch)
    chosen = {}
    for role in CATALOGS:
        size = len(fitted.state.catalogs[role])
        for gappy in dict.fromkeys(map(filled.like, fields)):
            rows = _choose(interactions, role, size, filled, gappy)
            needed[rows[rows >= 0]] = True
            chosen[role, gappy] = array_on_disk([rows], np.int64, scratch).reshape(rows.shape)
    gathered = _gather(fields, log, needed, scratch)
    places = array_on_disk(_places(needed), np.int64, scratch)

    def column(role: str, part: int, field: Field) -> pa.ChunkedArray:
        *last, first = chosen[role, filled.like(field)]
        rows = np.where(last[part] >= 0, last[part], first)
        values = gathered[stored_name(field)]
        taken = np.where(rows >= 0, places[rows], -1)
        if (then := before.get(role)) and (old := then.columns.get(field)) is not None:
            usable = np.append(has_value(field, whole(old)), False)[then.rows]
            newer = (last[part] < 0) | (then.times > interactions["time"][rows])
            taken = np.where(usable & newer & (then.parts <= part), len(values) + then.rows, taken)
            values = _joined(values, old)
        table = pa.table([take_stored(field, _joined(values), taken)], names=["values"])
        return table_on_disk([table.combine_chunks()], table.schema, scratch)["values"]

    return [
        {
            role: pa.table({stored_name(field): column(role, part, field) for field in fields})
            for role in CATALOGS
        }
        for part in through
    ]


class _Filled:
    """A bit for each cell of the log: whether it holds a value."""

    def __init__(self, fields: list[Field], log: Log, scratch: Path) -> None:
        self._fields = fields
        self._complete = np.ones(len(fields), bool)
        bits = (self._of_chunk(parsed) for parsed, _ in log())
        self._bits = array_on_disk(bits, np.uint8, scratch).reshape(-1, -(-len(fields) // 8))

    def _of_chunk(self, parsed: Parsed) -> np.ndarray:
        filled = np.array([has_value(field, parsed[field]) for field in self._fields])
        self._complete &= filled.all(axis=1)
        return np.packbits(filled, axis=0, bitorder="little").T

    def like(self, field: Field) -> Field | None:
        """None for all fields with no gap, whose values lie in the same rows."""
        return None if self._complete[self._fields.index(field)] else field

    def rows(self, field: Field | None, piece: slice) -> np.ndarray | bool:
        if field is None:
            return True
        byte, bit = divmod(self._fields.index(field), 8)
        return (self._bits[piece, byte] >> bit & 1).astype(bool)


def _choose(
    interactions: np.ndarray, role: str, size: int, filled: _Filled, field: Field | None
) -> np.ndarray:
    """[splits + 1, size] rows or -1: the last through each split, and an item's first held out."""
    last, first, chosen = _Greatest(size), _Greatest(size), []
    for part in range(len(SPLITS)):
        for piece in pieces(len(interactions)):
            some = interactions[piece]
            rows = np.flatnonzero(
                (some["part"] == part) & (some[role] >= 0) & filled.rows(field, piece)
            )
            owners, times = some[role][rows], some["time"][rows]
            last.add(owners, times, rows + piece.start)
            if part and role == "item":
                first.add(owners, -times, -rows - piece.start)
        chosen.append(np.maximum(last.rows, -1))
    return np.array([*chosen, np.where(first.rows == NEVER, -1, -first.rows)])


class _Greatest:
    """Each owner's greatest pair of a time and a row."""

    def __init__(self, owners: int) -> None:
        self._times, self.rows = np.full((2, owners), NEVER)

    def add(self, owners: np.ndarray, times: np.ndarray, rows: np.ndarray) -> None:
        self.rows[owners[times > self._times[owners]]] = NEVER
        np.maximum.at(self._times, owners, times)
        best = times == self._times[owners]
        np.maximum.at(self.rows, owners[best], rows[best])


def _gather(fields: list[Field], log: Log, needed: np.ndarray, scratch: Path) -> pa.Table:
    tables = (stored_table(parsed, np.flatnonzero(needed[at]), fields) for parsed, at in log())
    first = next(tables)
    return table_on_disk(chain([first], tables), first.schema, scratch)


def _places(needed: np.ndarray) -> Iterator[np.ndarray]:
    """Each needed row's place among those."""
    last = -1
    for piece in pieces(len(needed)):
        places = last + np.cumsum(needed[piece])
        last = places[-1]
        yield places


def _joined(*columns: pa.ChunkedArray) -> pa.ChunkedArray:
    """In a type that holds them all as one array."""
    kind = columns[0].type
    if sum(column.nbytes for column in columns) > _MOST_TEXT_BYTES:
        large = pa.large_string()
        kind = {pa.string(): large, pa.large_list(pa.string()): pa.large_list(large)}.get(
            kind, kind
        )
    return pa.chunked_array([c for column in columns for c in column.cast(kind).chunks], kind)
