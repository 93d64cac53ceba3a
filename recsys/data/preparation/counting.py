"""Adding up counts of ids in bounded memory, and choosing a table's vocabulary from them.

Each table's ids are dealt by their hashes into shares. One job adds up a share over all pieces, and
another then puts a table's wanted ids in order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.encode.vocabulary import Carried, Vocabulary
from recsys.data.engine import quick_hash
from recsys.data.preparation.pieces.files import Facts, PieceWriter, reading_piece
from recsys.data.preparation.pieces.workshop import Workshop
from recsys.data.preparation.scratch import table_on_disk

SHARE_IDS = 2**20
_MOST_SHARES = 256
_PINNED = -1
UNWANTED = pa.schema({"id": pa.large_string(), "count": pa.int64(), "idle": pa.int32()})
_COUNTED = pa.schema([*UNWANTED, ("own", pa.int64()), ("old_row", pa.int32())])


class CountedTable(NamedTuple):
    min_count: int
    most_ids: int
    """About how many sightings there will be."""
    shares: int

    @classmethod
    def of(cls, min_count: int, most_ids: int) -> "CountedTable":
        return cls(min_count, most_ids, min(most_ids // SHARE_IDS + 1, _MOST_SHARES))


class Sightings:
    """Writes the ids that one job has seen."""

    def __init__(self, tables: Mapping[str, CountedTable], writer: PieceWriter) -> None:
        self._tables, self._writer = tables, writer
        self._waiting: dict[tuple[str, pa.Schema], list[pa.Table]] = defaultdict(list)
        self._waiting_ids = 0

    def add(self, table: str, ids: pa.Array, **numbers: np.ndarray) -> None:
        """`own` counts this run's training rows, and `added` those that no other call has.

        They are 0 unless given, and so are `idle` and `old_row`.
        """
        for start in range(0, len(ids), SHARE_IDS):
            some = pa.table({"id": ids, **numbers}).slice(start, SHARE_IDS)
            self._waiting[table, some.schema].append(some)
            self._waiting_ids += len(some)
            if self._waiting_ids > 4 * SHARE_IDS:
                self.flush()

    def pin(self, table: str, ids: pa.Array) -> None:
        """These are wanted however few they are."""
        self.add(table, ids, idle=np.full(len(ids), _PINNED, np.int32))

    def remember(self, table: str, counted: pa.Table, has_rows: bool = False) -> None:
        """An earlier run's counts. Ids that have rows in its table stay wanted."""
        start = 1
        for batch in counted.to_batches(SHARE_IDS):
            count, idle = (batch[name].to_numpy() for name in ("count", "idle"))
            rows = np.arange(start, start + len(batch), dtype=np.int32) * has_rows
            self.add(table, batch["id"], added=count, idle=idle + 1, old_row=rows)
            start += len(batch)

    def flush(self) -> None:
        for (table, _), tables in self._waiting.items():
            seen, shares = pa.concat_tables(tables).combine_chunks(), self._tables[table].shares
            bounds = [0, len(seen)]
            if shares > 1:
                hashes = quick_hash(seen["id"].chunk(0)) >> np.uint64(32)
                dealt = (hashes * np.uint64(shares) >> np.uint64(32)).astype(np.uint8)
                seen = seen.take(np.argsort(dealt, kind="stable"))
                bounds = [0, *np.bincount(dealt, minlength=shares).cumsum()]
            for share, (start, stop) in enumerate(pairwise(bounds)):
                self._writer.add(f"{table}/{share}", seen.slice(start, stop - start))
        self._waiting.clear()
        self._waiting_ids = 0


def counted(
    tables: Mapping[str, CountedTable],
    sightings: list[Path],
    drop_after: int | None,
    workshop: Workshop,
) -> Iterator[tuple[str, pa.Table, Iterator[pa.Table]]]:
    """For each table, the ids that it wants, and the others as `UNWANTED`.

    The wanted have the columns of `Vocabulary.table`: commonest first, then by spelling.
    """
    groups = list(_grouped(tables))
    key = [file.name for file in sightings]
    jobs = [(group, share) for group in groups for share in range(tables[group[0]].shares)]
    files = {job: workshop.shelf.place("sums", key, job) for job in jobs}
    work = partial(_add_up, dict(tables), sightings, drop_after or 2**31)
    list(workshop.make("adding up the counts", work, jobs, list(files.values())))

    sums = [[files[group, share] for share in range(tables[group[0]].shares)] for group in groups]
    ranked = [workshop.shelf.place("ranks", key, group) for group in groups]
    done = workshop.make("ordering the ids", _rank, zip(groups, sums, strict=True), ranked)
    for group, own, file, _ in zip(groups, sums, ranked, done, strict=True):
        with reading_piece(file) as piece:
            for table in group:
                yield table, next(piece.tables(table)), _read(own, f"{table}/others")


def _grouped(tables: Mapping[str, CountedTable]) -> Iterator[tuple[str, ...]]:
    """Small tables share a job."""
    group: list[str] = []
    total = 0
    for name, table in tables.items():
        if group and total + table.most_ids >= SHARE_IDS:
            yield tuple(group)
            group, total = [], 0
        group.append(name)
        total += table.most_ids
    if group:
        yield tuple(group)


def _read(files: Iterable[Path], section: str) -> Iterator[pa.Table]:
    for file in files:
        with reading_piece(file) as piece:
            yield from piece.tables(section)


def _add_up(
    tables: dict[str, CountedTable],
    sightings: list[Path],
    drop_after: int,
    job: tuple[tuple[str, ...], int],
    writer: PieceWriter,
) -> Facts:
    group, share = job
    seen = {table: [pa.table({"id": pa.array([], pa.large_string())})] for table in group}
    sizes = dict.fromkeys(group, 0)
    for file in sightings:
        with reading_piece(file) as piece:
            for table in group:
                for more in piece.tables(f"{table}/{share}"):
                    seen[table].append(more)
                    sizes[table] += len(more)
                    if sizes[table] > max(2 * SHARE_IDS, len(seen[table][0])):
                        seen[table], sizes[table] = [pa.table(_sums(seen[table]))], 0
    for table in group:
        found, fewest = _sums(seen.pop(table)), tables[table].min_count
        own, idle = found["own"], found["idle"]
        found |= {"count": (count := np.maximum(own, found["added"])), "idle": np.maximum(idle, 0)}
        wanted = (found["old_row"] > 0) | (idle == _PINNED) | (fewest == 0)
        wanted |= (own > 0) & (count >= fewest)
        all_ids, kept = pa.table({name: found[name] for name in _COUNTED.names}), idle < drop_after
        writer.add(f"{table}/wanted", all_ids.filter(kept & wanted))
        writer.add(f"{table}/others", all_ids.select(UNWANTED.names).filter(kept & ~wanted))
    return {}


def _sums(seen: list[pa.Table]) -> dict[str, pa.Array | np.ndarray]:
    """Columns with one row for each id, in the order in which they were first seen."""
    ids = (chunk.cast(pa.large_string()) for it in seen for chunk in it["id"].chunks)
    coded = pa.concat_arrays([*chain(ids, [pa.array([], pa.large_string())])]).dictionary_encode()
    size, places, start = len(coded.dictionary), coded.indices.to_numpy(), 0
    found = {name: np.zeros(size, np.int64) for name in ("own", "added")}
    found |= {"old_row": np.zeros(size, np.int32), "idle": np.full(size, 2**31 - 1, np.int32)}
    ways = {"own": np.add, "added": np.add, "old_row": np.maximum, "idle": np.minimum}
    for some in seen:
        here = places[start : (start := start + len(some))].astype(np.intp)
        for name in some.column_names[1:]:
            ways[name].at(found[name], here, some[name].to_numpy().astype(found[name].dtype))
        if "idle" not in some.column_names:
            np.minimum.at(found["idle"], here, np.int32(0))
    return {"id": coded.dictionary, **found}


def _rank(job: tuple[tuple[str, ...], list[Path]], writer: PieceWriter) -> Facts:
    group, sums = job
    wanted: dict[str, list[pa.Table]] = defaultdict(list)
    for file in sums:
        with reading_piece(file) as piece:
            for table in group:
                wanted[table] += piece.tables(f"{table}/wanted")
    for table in group:
        whole = pa.concat_tables(wanted.pop(table)).combine_chunks()
        writer.add(table, whole.sort_by([("count", "descending"), ("id", "ascending")]))
    return {}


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
