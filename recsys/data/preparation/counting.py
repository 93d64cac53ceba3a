"""Adding up counts of ids in bounded memory, and choosing a table's vocabulary from them.

Each table's ids are hash-partitioned. One job adds up a partition over all shards, and another
then puts a table's wanted ids in order.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.array_files import open_arrow, write_arrow
from recsys.data.encoder.vocabulary import Carried, Vocabulary
from recsys.data.engine import quick_hash
from recsys.data.preparation.parsed_log import Resources
from recsys.data.preparation.scratch import table_on_disk

PARTITION_IDS = 2**20
_MOST_PARTITIONS = 256
_PINNED = -1
UNWANTED = pa.schema({"id": pa.large_string(), "count": pa.int64(), "idle": pa.int32()})
_SUMS = {"own": (np.add, np.int64), "added": (np.add, np.int64)}
_SUMS |= {"old_row": (np.maximum, np.int32), "idle": (np.minimum, np.int32)}  # type: ignore[dict-item]


class CountedTable(NamedTuple):
    """A table whose ids are counted."""

    min_count: int
    partitions: int

    @classmethod
    def of(cls, min_count: int, most_ids: int) -> "CountedTable":
        return cls(min_count, min(most_ids // PARTITION_IDS + 1, _MOST_PARTITIONS))


class IdCounts:
    """Writes one job's counts of ids. Each file has a batch for each partition of each table."""

    def __init__(self, tables: Mapping[str, CountedTable], folder: Path, *columns: str) -> None:
        """`columns` are those of `_SUMS` that calls may give."""
        self._tables, self._folder = tables, folder
        kinds = {name: pa.from_numpy_dtype(_SUMS[name][1]) for name in columns}
        self._schema = pa.schema({"id": pa.large_string(), **kinds})
        self._waiting: dict[str, list[pa.Table]] = defaultdict(list)
        self._waiting_ids, self._files = 0, list[Path]()

    def add(self, table: str, ids: pa.Array, **numbers: np.ndarray) -> None:
        """`own` counts this run's training rows, and `added` those that no other call has.

        They are 0 unless given, and so are `idle` and `old_row`.
        """
        zeros = {
            name: np.zeros(len(ids), np.int32) for name in self._schema.names if name not in numbers
        }
        whole = pa.table(zeros | {"id": ids} | numbers)
        for start in range(0, len(ids), PARTITION_IDS):
            self._waiting[table].append(some := whole.slice(start, PARTITION_IDS))
            self._waiting_ids += len(some)
            if self._waiting_ids > 4 * PARTITION_IDS:
                self.files()

    def pin(self, table: str, ids: pa.Array) -> None:
        """These are wanted however few they are."""
        self.add(table, ids, idle=np.full(len(ids), _PINNED, np.int32))

    def remember(self, table: str, counted: pa.Table, has_rows: bool = False) -> None:
        """An earlier run's counts. Ids that have rows in its table stay wanted."""
        start = 1
        for batch in counted.to_batches(PARTITION_IDS):
            count, idle = (batch[name].to_numpy() for name in ("count", "idle"))
            rows = np.arange(start, start + len(batch), dtype=np.int32) * has_rows
            self.add(table, batch["id"], added=count, idle=idle + 1, old_row=rows)
            start += len(batch)

    def files(self) -> list[Path]:
        """Write what is waiting, and return all files so far."""
        if self._waiting:
            batches = (it for table in self._tables for it in self._partitioned(table))
            self._files.append(write_arrow(self._folder / uuid4().hex, self._schema, batches))
        self._waiting_ids = 0
        return self._files

    def _partitioned(self, table: str) -> Iterator[pa.RecordBatch]:
        schema, count = self._schema, self._tables[table].partitions
        tables = [it.select(schema.names).cast(schema) for it in self._waiting.pop(table, ())]
        seen = pa.concat_tables([schema.empty_table(), *tables])
        seen = pa.record_batch([it.combine_chunks() for it in seen.columns], schema=schema)
        bounds = [0, len(seen)]
        if count > 1:
            hashes = quick_hash(seen["id"]) >> np.uint64(32)
            owners = (hashes * np.uint64(count) >> np.uint64(32)).astype(np.uint8)
            seen = seen.take(np.argsort(owners, kind="stable"))
            bounds = [0, *np.bincount(owners, minlength=count).cumsum()]
        return (seen.slice(start, stop - start) for start, stop in pairwise(bounds))


def counted(
    tables: Mapping[str, CountedTable],
    files: list[Path],
    drop_after: int | None,
    resources: Resources,
) -> Iterator[tuple[str, pa.Table, Iterator[pa.Table]]]:
    """For each table, the ids that it wants, and the others as `UNWANTED`.

    The wanted have the columns of `Vocabulary.table`: commonest first, then by spelling.
    """
    executor, folder = resources.executor, resources.cache.folder
    fewest = [table.min_count for table in tables.values() for _ in range(table.partitions)]
    work = partial(_add_up, files, folder, drop_after or 2**31)
    sums = executor.map("adding up the counts", work, enumerate(fewest), len(fewest))
    by_table = [[next(sums) for _ in range(table.partitions)] for table in tables.values()]
    ranked = executor.map("ordering the ids", _rank, by_table, len(tables))
    for name, own, file in zip(tables, by_table, ranked, strict=True):
        yield (
            name,
            open_arrow(file).read_all(),
            (_batch(it, 1).select(UNWANTED.names) for it in own),
        )


def _batch(file: Path, place: int) -> pa.Table:
    return pa.table(open_arrow(file).get_batch(place))


def _add_up(files: list[Path], folder: Path, drop_after: int, job: tuple[int, int]) -> Path:
    """A file with a batch of the wanted ids of one partition, and one of the others."""
    (place, fewest), seen, size = job, [pa.table({"id": pa.array([], pa.large_string())})], 0
    for file in files:
        seen.append(_batch(file, place))
        if (size := size + len(seen[-1])) > max(2 * PARTITION_IDS, len(seen[0])):
            seen, size = [pa.table(_sums(seen))], 0
    found = _sums(seen)
    own, idle = found["own"], found["idle"]
    found |= {"count": (count := np.maximum(own, found.pop("added"))), "idle": np.maximum(idle, 0)}
    wanted = (found["old_row"] > 0) | (idle == _PINNED) | (fewest == 0)
    wanted |= (own > 0) & (count >= fewest)
    ids, kept = pa.record_batch(found), idle < drop_after
    return write_arrow(
        folder / uuid4().hex, ids.schema, (ids.filter(kept & it) for it in (wanted, ~wanted))
    )


def _sums(seen: list[pa.Table]) -> dict[str, pa.Array | np.ndarray]:
    """Columns with one row for each id, in the order in which they were first seen."""
    coded = pa.concat_arrays(
        [chunk for it in seen for chunk in it["id"].chunks]
    ).dictionary_encode()
    size, places, start = len(coded.dictionary), coded.indices.to_numpy(), 0
    found = {name: np.zeros(size, kind) for name, (_, kind) in _SUMS.items()}
    found["idle"] += 2**31 - 1
    for some in seen:
        here = places[start : (start := start + len(some))].astype(np.intp)
        for name in some.column_names[1:]:
            _SUMS[name][0].at(found[name], here, some[name].to_numpy())
        if "idle" not in some.column_names:
            np.minimum.at(found["idle"], here, np.int32(0))
    return {"id": coded.dictionary, **found}


def _rank(sums: list[Path]) -> Path:
    whole = pa.concat_tables(_batch(file, 0) for file in sums).combine_chunks()
    whole = whole.sort_by([("count", "descending"), ("id", "ascending")])
    return write_arrow(sums[0].with_name(uuid4().hex), whole.schema, whole.to_batches())


def choose_rows(wanted: pa.Table, max_ids: int | None) -> np.ndarray:
    """The ids that get a row, by place in `wanted`: old ones in their order, then new ones."""
    old_row, idle, own = (wanted[name].to_numpy() for name in ("old_row", "idle", "own"))
    kept = np.flatnonzero(old_row)
    kept = kept[np.lexsort((old_row[kept], -own[kept], idle[kept]))[:max_ids]]
    return np.append(kept[np.argsort(old_row[kept])], np.flatnonzero(old_row == 0))[:max_ids]


def carried_from(old: Vocabulary, chosen: pa.Table) -> Carried:
    """Where an earlier vocabulary's rows go in the one that was chosen."""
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
