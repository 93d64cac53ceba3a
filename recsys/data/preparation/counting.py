"""Counting ids in bounded memory, and choosing a table's vocabulary from the counts."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.values import flags
from recsys.data.encode.vocabulary import Carried, Vocabulary
from recsys.data.engine import SpilledTable
from recsys.data.preparation.scratch import table_on_disk

_PINNED = -1
_SIGHTING = pa.schema(
    {
        "place": pa.int32(),
        "id": pa.string(),
        "own": pa.int64(),
        "added": pa.int64(),
        "idle": pa.int32(),
        "old_row": pa.int32(),
    }
)
_COUNTED = pa.schema(
    {
        "id": pa.large_string(),
        "count": pa.int64(),
        "idle": pa.int32(),
        "own": pa.int64(),
        "old_row": pa.int32(),
    }
)
_SQL = """
    SELECT *, old_row > 0 OR pinned OR fewest = 0 OR (own > 0 AND "count" >= fewest) AS wanted
    FROM (
        SELECT place, id, greatest(sum(own), sum(added))::BIGINT AS "count",
            greatest(min(idle), 0) AS idle, sum(own)::BIGINT AS own, max(old_row) AS old_row,
            min(idle) = $2 AS pinned, ($1::BIGINT[])[place + 1] AS fewest
        FROM spilled GROUP BY place, id
    ) WHERE idle < $3 ORDER BY place, wanted, "count" DESC, id
"""


class IdCounter:
    """For many tables at once. The columns that it gives are those of `Vocabulary.table`."""

    def __init__(self, scratch: Path, min_counts: Mapping[str, int]) -> None:
        self._scratch, self._min_counts = scratch, dict(min_counts)
        self._places = {name: place for place, name in enumerate(min_counts)}
        self._spilled = SpilledTable(scratch / "counts.parquet", _SIGHTING)
        self._waiting: list[list[pa.Array | np.ndarray]] = []
        self._waiting_rows = 0

    def add(
        self,
        table: str,
        ids: pa.Array,
        own: np.ndarray | int = 0,
        added: np.ndarray | int = 0,
        idle: np.ndarray | int = 0,
        old_row: np.ndarray | int = 0,
    ) -> None:
        """`own` counts this run's training rows, and `added` those that no other call has."""
        numbers = (np.broadcast_to(it, len(ids)) for it in (own, added, idle, old_row))
        place = np.full(len(ids), self._places[table])
        self._waiting.append([place, ids.cast(pa.string()), *numbers])
        self._waiting_rows += len(ids)
        if self._waiting_rows > 2**18:
            self._flush()

    def pin(self, table: str, ids: pa.Array) -> None:
        """These are wanted however few they are."""
        self.add(table, ids, idle=_PINNED)

    def remember(self, table: str, counted: pa.Table, has_rows: bool = False) -> None:
        """An earlier run's counts. Ids that have rows in its table stay wanted."""
        start = 1
        for batch in counted.to_batches(2**18):
            count, idle = (batch[name].to_numpy() for name in ("count", "idle"))
            rows = np.arange(start, start + len(batch)) * has_rows
            self.add(table, batch["id"], added=count, idle=idle + 1, old_row=rows)
            start += len(batch)

    def _flush(self) -> None:
        if self._waiting:
            self._spilled.append(*map(pa.chunked_array, zip(*self._waiting, strict=True)))
        self._waiting, self._waiting_rows = [], 0

    def counted(self, drop_after: int | None) -> dict[str, tuple[pa.Table, pa.Table]]:
        """By table, the ids that it wants and the others: commonest first, then by spelling."""
        self._flush()
        found = {}
        runs = self._runs(drop_after or 2**31)
        for key, group in groupby(runs, key=lambda run: run[0]):
            found[key] = table_on_disk((table for _, table in group), _COUNTED, self._scratch)
        none = _COUNTED.empty_table()
        return {
            name: (found.get(2 * place + 1, none), found.get(2 * place, none))
            for name, place in self._places.items()
        }

    def _runs(self, drop_after: int) -> Iterator[tuple[int, pa.Table]]:
        """Under twice the table's place, plus 1 where the ids are wanted."""
        for batch in self._spilled.query(_SQL, [*self._min_counts.values()], _PINNED, drop_after):
            keys = 2 * batch["place"].to_numpy() + flags(batch["wanted"])
            table = pa.table(batch).select(_COUNTED.names).cast(_COUNTED)
            runs = np.unique(keys, return_index=True, return_counts=True)
            for key, start, length in zip(*runs, strict=True):
                yield int(key), table.slice(start, length)


def choose_rows(wanted: pa.Table, max_ids: int | None) -> np.ndarray:
    """The ids that get a row, by place in `wanted`: old ones in their order, then new ones."""
    old_row, idle, own = (wanted[name].to_numpy() for name in ("old_row", "idle", "own"))
    kept = np.flatnonzero(old_row)
    kept = kept[np.lexsort((old_row[kept], -own[kept], idle[kept]))[:max_ids]]
    return np.append(kept[np.argsort(old_row[kept])], np.flatnonzero(old_row == 0))[:max_ids]


def carried_from(old: Vocabulary, chosen: pa.Table) -> Carried:
    kept = pc.filter(chosen["old_row"], pc.greater(chosen["old_row"], 0)).to_numpy()
    new_rows = np.full(len(old) + 1, -1, np.int64)
    new_rows[np.append(0, kept)] = np.arange(len(kept) + 1)
    return Carried(len(kept), len(chosen) - len(kept), len(old) - len(kept), new_rows)


def vocabulary_on_disk(counted: pa.Table, scratch: Path) -> Vocabulary:
    """So that the vocabularies needn't fit in memory together."""
    names = ["id", "count", "idle"]
    names += [] if counted["own"].equals(counted["count"]) else ["own"]
    table = counted.select(names).combine_chunks()
    return Vocabulary(table_on_disk([table], table.schema, scratch))
