"""The log once it is parsed: its shards, each row's split, and passes over them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from recsys.data.cells.chunk import Malformed
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.parsing import Side, parser_for
from recsys.data.field import Field
from recsys.data.preparation.executor import Executor, Result
from recsys.data.preparation.parse import InputSplit, SplitParser, run_cached
from recsys.data.preparation.shards import ROW_HASHES, Shard, ShardCache, ShardReader, stored_fields
from recsys.data.schema import Schema
from recsys.data.schema_inference.sources import PATH_KEYS, Sources
from recsys.data.settings import SPLITS, Split
from recsys.errors import UserError

SHARD_ROWS = 2**20
_SHARD_BYTES = 2**28


@dataclass(frozen=True)
class Resources:
    """What a preparation works with."""

    scratch: Path
    """A folder on this machine."""
    executor: Executor
    cache: ShardCache
    splits: Mapping[str, list[InputSplit]]
    """Of a large log, by part. A small one is parsed in one go."""

    @classmethod
    def within(cls, scratch: Path, executor: Executor | None = None) -> "Resources":
        """For work too small to share out or to keep."""
        return cls(scratch, executor or Executor(), ShardCache(scratch), {})


@dataclass(frozen=True)
class ShardRows:
    """What a job gets of the log."""

    reader: ShardReader
    shard: Shard
    parts: np.ndarray

    def chunks(
        self, fields: Collection[Field] | None = None
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Parsed rows and their parts."""
        start = self.shard.place.start
        for parsed, at in self.reader.read(self.shard, fields):
            yield parsed, self.parts[at.start - start : at.stop - start]


class ParsedLog:
    """All files of a data set, parsed once. The rows of `data.path` come first."""

    def __init__(
        self,
        sources: Sources,
        schema: Schema,
        sides: Sequence[Side],
        malformed: Malformed,
        resources: Resources,
    ) -> None:
        self.sources, self.schema, self.resources = sources, schema, resources
        self._reader = ShardReader(schema, sides)
        self.shards: list[Shard] = []
        self.notes: list[str] = []
        weight = schema.role("weight") if "weight" in schema.roles else None
        own = (it for it in schema.fields(labels=True) if it.column not in schema.joined)
        self.hashed = [field for field in own if field != weight]
        """The fields that `hashes` are made of."""
        self.most_ids = dict.fromkeys(stored_fields(schema), 0)
        """By field, a bound on the sum over chunks of their distinct ids."""
        sizes = {part: self._parse(part, sides, malformed) for part in sources.parts}
        self.rows_of_path = sizes["train"]
        self.parts = np.memmap(resources.scratch / "parts", np.int8, "w+", shape=len(self))
        """Each row's position in `SPLITS`. `split_log` holds out rows of `data.path`."""
        self.parts[sizes["train"] :] = 1
        self.parts[sizes["train"] + sizes.get("valid", 0) :] = 2
        self.split: Split | None = None
        """The one that has held out rows of `data.path`."""
        self.unmatched = [0] * len(sides)
        """For each side table, the rows whose key it lacks."""
        self.met = [np.zeros(len(side.table), bool) for side in sides]
        """For each side table, which of its keys the log has."""
        keyed = {i: it for i, it in enumerate(sides) if Field("id", it.key) in self.most_ids}
        for found in self.each("joining", partial(_meet, keyed)) if keyed else ():
            for i, (unmatched, met) in found.items():
                self.unmatched[i] += unmatched
                self.met[i][met] = True

    def __len__(self) -> int:
        return int(self.shards[-1].place.stop) if self.shards else 0

    @property
    def rows(self) -> dict[str, int]:
        """How many each split has."""
        counts = (np.bincount(self.parts[it.place], minlength=len(SPLITS)) for it in self.shards)
        return dict(zip(SPLITS, np.sum([*counts], axis=0).tolist(), strict=True))

    def hashes(self, name: str = ROW_HASHES) -> Iterator[tuple[np.ndarray, slice]]:
        """Each shard's hashes, which are equal where two rows are, and its place."""
        return ((shard.hashes(name), shard.place) for shard in self.shards)

    def reverse(self) -> None:
        """Take the rows of `data.path` from the last to the first."""
        rows = self.rows_of_path
        own = [shard for shard in self.shards if shard.place.start < rows]
        self.shards[: len(own)] = [
            Shard(it.files[::-1], slice(rows - it.place.stop, rows - it.place.start), True)
            for it in reversed(own)
        ]

    def chunks(
        self, stage: str, fields: Collection[Field] | None = None
    ) -> Iterator[tuple[Parsed, slice]]:
        """A pass in this process. Of the side tables' fields, it joins only these."""
        for shard in self.shards:
            self.resources.executor.report(stage, shard.place.start / len(self))
            yield from self._reader.read(shard, fields)

    def each(
        self,
        stage: str,
        work: Callable[[ShardRows, Any], Result],
        given: Iterable[Any] | None = None,
    ) -> Iterator[Result]:
        """A pass as jobs. `work` gets a shard's rows, and that job's value of those `given`."""
        pairs = zip(self.shards, repeat(None) if given is None else given, strict=False)
        jobs = ((shard, np.array(self.parts[shard.place]), own) for shard, own in pairs)
        on_shard = partial(_on_shard, self._reader, work)
        return self.resources.executor.map(stage, on_shard, jobs, len(self.shards))

    def _parse(self, part: str, sides: Sequence[Side], malformed: Malformed) -> int:
        schema, sources, executor = self.schema, self.sources, self.resources.executor
        source, stage = sources.parts[part], f"reading data.{PATH_KEYS[part]}"
        parser = parser_for(source, schema, sides, True, set(sources.log.names))
        splits = self.resources.splits.get(part) or [InputSplit(source)]
        outcome = {label.column for label in schema.labels.values()} | {schema.roles.get("weight")}
        # All that say which row it is, used or not, and none of its outcome.
        outcome |= {
            *source.index_columns,
            *(n for it in source.readers.values() for n in it.unreadable),
        }
        deciding = [name for name in source.names if name not in outcome]
        is_stable = part == "train" and sources.settings.chosen_split in ("stable", "auto")
        work = SplitParser(
            *(parser.without_sides(), list(self.most_ids), self.hashed),
            deciding if is_stable else None,
            schema.role("weight") if parser.counts_once else None,
            sources.malformed(),
            partial(executor.report, stage) if len(splits) == 1 else None,  # It then runs here.
        )
        lackable = {*work.columns} - {*parser.columns} | parser.optional
        remarks, unreadable = (
            source.begin(work.columns, lackable, schema.sparse_columns),
            Malformed(),
        )
        entry, before = partial(self.resources.cache.entry, part, work.interpretation()), len(self)
        for files, facts in run_cached(
            stage, [(it, work, entry(it.key)) for it in splits], executor
        ):
            self.shards += _shards_of(files, facts["chunks"], len(self))
            for field, ids in zip(self.most_ids, facts["ids"], strict=False):
                self.most_ids[field] += ids
            malformed.add(*facts["malformed"])
            unreadable.add(*facts["unreadable"])
            remarks.extend(facts["remarks"])
        source.end(remarks)
        malformed.add(*unreadable.tally)
        if len(self) == before:
            skipped = f" that can be read. {malformed.example}" if malformed.count else "."
            raise UserError(f"{source.path} holds no rows{skipped}")
        if parser.counts_once:
            key, weight = PATH_KEYS[part], schema.roles["weight"]
            self.notes.append(
                f"data.{key} has no column {weight!r}, so each of its rows counts once."
            )
        return len(self) - before


def _shards_of(files: list[Path], chunks: list[list[int]], start: int) -> Iterator[Shard]:
    group: list[Path] = []
    rows = size = 0
    for file, (own_rows, own_size) in zip(files, chunks, strict=True):
        if group and (rows + own_rows > SHARD_ROWS or size + own_size > _SHARD_BYTES):
            yield Shard(group, slice(start, start := start + rows))
            group, rows, size = [], 0, 0
        group.append(file)
        rows, size = rows + own_rows, size + own_size
    yield from [Shard(group, slice(start, start + rows))] if group else ()


def _on_shard(reader: ShardReader, work: Callable[..., Result], job: tuple[Any, ...]) -> Result:
    return work(ShardRows(reader, *job[:2]), job[2])


def _meet(sides: dict[int, Side], rows: ShardRows, _: None) -> dict[int, tuple[int, np.ndarray]]:
    found: dict[int, list[np.ndarray]] = {i: [] for i in sides}
    for parsed, _parts in rows.chunks([Field("id", side.key) for side in sides.values()]):
        for i, side in sides.items():
            found[i].append(side.keys.find(parsed[Field("id", side.key)]))
    whole = {i: np.concatenate(some) for i, some in found.items()}
    return {i: (int((it < 0).sum()), np.unique(it[it >= 0])) for i, it in whole.items()}
