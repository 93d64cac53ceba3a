"""From raw ids to the rows of a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import BadCells, Notation
from recsys.data.cells.values import spell_ids
from recsys.data.encode.id_index import IdIndex
from recsys.data.engine import SpilledTable
from recsys.errors import UserError

_PINNED = -1


class Vocabulary:
    """A table's known ids. Row 0 is for all others, so `ids[i]` is row `i + 1`."""

    def __init__(
        self, table: pa.Table, notation: Notation | None = None, slots: Path | None = None
    ) -> None:
        """For `slots`, see `IdIndex`."""
        self.table = table
        """`id`; `count` in the training part; `idle`, the runs since it was last seen there."""
        self._notation = notation or Notation()
        self.index = IdIndex(whole(table["id"]), slots)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def ids(self) -> pa.Array:
        return self.index.ids

    @property
    def counts(self) -> np.ndarray:
        return self.table["count"].to_numpy().astype(np.int64)

    def rows_of(self, raw: pa.Array) -> np.ndarray:
        """The int64 row of each raw id of any type, -1 where it is unknown."""
        array = raw if isinstance(raw, pa.Array | pa.ChunkedArray) else pa.array(raw)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        try:
            found = self.index.find(spell_ids(array, self._notation))
        except BadCells as error:
            raise UserError(f"{array[int(error.bad.argmax())]} {error.problem}") from None
        return np.where(found < 0, -1, found + 1)


def vocabulary_of(ids: pa.Array, counts: np.ndarray, idle: np.ndarray | None = None) -> Vocabulary:
    idle = np.zeros(len(ids)) if idle is None else idle
    columns = {
        "id": ids.cast(pa.large_string()),
        "count": counts.astype(np.int64),
        "idle": idle.astype(np.int32),
    }
    return Vocabulary(pa.table(columns).combine_chunks())


class IdCounter:
    """Counts the ids of many tables in bounded memory."""

    def __init__(self, scratch: Path, min_counts: Mapping[str, int]) -> None:
        self._min_counts = dict(min_counts)
        self._places = {name: place for place, name in enumerate(min_counts)}
        schema = pa.schema({"place": pa.int32(), "id": pa.string(), "n": pa.int64()})
        self._spilled = SpilledTable(scratch / "counts.parquet", schema)
        self._waiting: list[tuple[np.ndarray, pa.Array, np.ndarray]] = []
        self._waiting_rows = 0

    def pin(self, table: str, ids: pa.Array) -> None:
        """These are kept however few they are."""
        self.add(table, ids, np.full(len(ids), _PINNED))

    def add(self, table: str, ids: pa.Array, counts: np.ndarray) -> None:
        self._waiting.append((np.full(len(ids), self._places[table], np.int32), ids, counts))
        self._waiting_rows += len(ids)
        if self._waiting_rows > 2**18:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._spilled.append(*map(pa.chunked_array, zip(*self._waiting, strict=True)))
        self._waiting, self._waiting_rows = [], 0

    def vocabularies(self) -> Iterator[tuple[str, Vocabulary]]:
        """Every table's ids that reach its minimum count: commonest first, then by spelling."""
        self._flush()
        names = list(self._places)
        empty = set(names)
        for place, group in groupby(self._runs(), key=lambda run: run["place"][0].as_py()):
            found = pa.Table.from_batches(list(group))
            empty.remove(names[place])
            yield names[place], vocabulary_of(found["id"], found["total"].to_numpy())
        for name in empty:
            yield name, vocabulary_of(pa.array([], pa.string()), np.zeros(0))

    def _runs(self) -> Iterator[pa.RecordBatch]:
        sql = """
            SELECT place, id, sum(greatest(n, 0))::BIGINT AS total FROM spilled GROUP BY place, id
            HAVING total >= ($1::BIGINT[])[place + 1] OR min(n) = $2 ORDER BY place, total DESC, id
        """
        for batch in self._spilled.query(sql, list(self._min_counts.values()), _PINNED):
            _, starts, lengths = np.unique(batch["place"], return_index=True, return_counts=True)
            yield from map(batch.slice, starts, lengths)


@dataclass(frozen=True)
class Carried:
    """What became of an earlier run's table in a new data set."""

    kept: int
    added: int
    dropped: int
    new_rows: np.ndarray
    """For each old row, its new one, or -1 where it was dropped."""


def carry_over(
    old: Vocabulary,
    seen: np.ndarray,
    new: Vocabulary,
    drop_after: int | None,
    max_ids: int | None,
) -> tuple[Vocabulary, Carried]:
    """Old ids in their order, then new ones. `seen` counts the old ids in the new training part."""
    idle = np.where(seen > 0, 0, old.table["idle"].to_numpy() + 1)
    # An id that is in `new` without having been seen is one with a pretrained vector.
    kept = np.flatnonzero((idle < (drop_after or np.inf)) | (new.index.find(old.ids) >= 0))
    if max_ids is not None:
        kept = np.sort(kept[np.lexsort((-seen[kept], idle[kept]))[:max_ids]])
    room = None if max_ids is None else max_ids - len(kept)
    added = np.flatnonzero(old.index.find(new.ids) < 0)[:room]
    vocabulary = vocabulary_of(
        pa.concat_arrays([old.ids.take(kept), new.ids.take(added)]),
        np.concatenate([seen[kept], new.counts[added]]),
        np.concatenate([idle[kept], np.zeros(len(added))]),
    )
    new_rows = np.full(len(old) + 1, -1, np.int64)
    new_rows[np.append(0, kept + 1)] = np.arange(len(kept) + 1)
    return vocabulary, Carried(len(kept), len(added), len(old) - len(kept), new_rows)


def write_table(table: pa.Table, file: Path) -> None:
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)


def read_table(file: Path, verified: bool = False) -> pa.Table:
    """Memory-mapped. Unless its checksum is `verified`, all of it is read to check its form."""
    table = pa.ipc.open_file(pa.memory_map(str(file))).read_all()
    table.validate(full=not verified)
    return table


def whole(column: pa.ChunkedArray) -> pa.Array:
    """As one array, with no copy of a column that is one already."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
