"""Cutting a log into input splits, and surveying and parsing those side by side.

A file's splits depend on no later file and on no executor, so what each gave can be cached.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.array_files import open_arrow
from recsys.data.cache import content_digest
from recsys.data.cells.chunk import Malformed
from recsys.data.cells.values import is_list
from recsys.data.encoder.hashing import hash_cells, hash_fields
from recsys.data.encoder.parsing import Parser
from recsys.data.field import Field
from recsys.data.prefetch import ahead
from recsys.data.preparation import shards
from recsys.data.preparation.executor import Executor
from recsys.data.preparation.shards import CELL_HASHES, ROW_HASHES, Facts, Keep, ShardCache
from recsys.data.readers.file_range import FileRange
from recsys.data.readers.reader import ReadWarnings
from recsys.data.readers.source import Source
from recsys.data.schema_inference.survey import Seen, Survey
from recsys.errors import UserError

SPLIT_BYTES = 32 * 2**20
"""Of text. The splits of a very large file are up to eight times as large."""
_SPLITS_OF_A_FILE = 256


@dataclass(frozen=True)
class InputSplit:
    """Some small files, one file, or a stretch of one."""

    source: Source
    content: str | None = None
    """The files' digest, where what they give is to be kept."""
    stretch: FileRange | None = None

    @property
    def key(self) -> list[Any]:
        return [self.content, self.stretch, self.source.interpretation()]


Work = Callable[[InputSplit, Keep], Facts]


def is_large(sources: Iterable[Source]) -> bool:
    """Whether it pays to start workers, and to cache what they parse."""
    return sum(it.text_bytes() for each in sources for it in each.readers.values()) > SPLIT_BYTES


def run_cached(
    stage: str, jobs: list[tuple[InputSplit, Work, Path]], executor: Executor
) -> list[tuple[list[Path], Facts]]:
    """Each job's files and facts, from its entry in the cache or else by doing its work."""
    found = executor.map(stage, _run, jobs, len(jobs))
    return [(shards.files_of(job[2], facts), facts) for facts, job in zip(found, jobs, strict=True)]


def _run(job: tuple[InputSplit, Work, Path]) -> Facts:
    split, work, entry = job

    def checked(keep: Keep) -> Facts:
        facts = work(split, keep)
        # An address forgets what its listing said.
        files = [file.absolute() for file in split.source.readers]
        if split.content is not None and content_digest(files) != split.content:
            raise UserError(f"{split.source.path} changed while it was being read.")
        return facts

    return shards.cached(entry, checked)


def cut(source: Source, executor: Executor, cache: ShardCache) -> list[InputSplit]:
    """The splits of a large source. Sequences stay whole, since items are counted across lines."""
    sizes = {path: reader.text_bytes() for path, reader in source.readers.items()}
    groups = [list(sizes)] if source.reading.format else _grouped(sizes)
    whole = [InputSplit(source.only(files), content_digest(files)) for files in groups]
    large = [
        it for it in whole if sizes[it.source.path] > SPLIT_BYTES and not source.reading.format
    ]
    jobs: list[tuple[InputSplit, Work, Path]] = []
    for split in large:
        times = sizes[split.source.path] // (SPLIT_BYTES * _SPLITS_OF_A_FILE)
        size = SPLIT_BYTES * min(max(times, 1), 8)
        jobs.append((split, partial(_cut, size), cache.entry("cuts", split.key, size)))
    parts = {}
    for split, (_, facts) in zip(
        large, run_cached("cutting the files", jobs, executor), strict=True
    ):
        path, stretches = split.source.path, [FileRange(*it) for it in facts["stretches"]]
        parts[path] = [
            replace(split, source=source.only([path], it), stretch=it) for it in stretches
        ]
    return [it for split in whole for it in parts.get(split.source.path) or [split]]


def _cut(size: int, split: InputSplit, _: Keep) -> Facts:
    return {"stretches": split.source.first.stretches(size)}


def _grouped(sizes: dict[Path, int]) -> Iterator[list[Path]]:
    """Only files too small to be worth a job each share one."""
    group: list[Path] = []
    total = 0
    for path, size in sizes.items():
        is_alone = size > SPLIT_BYTES // 8
        if group and (is_alone or total + size > SPLIT_BYTES):
            yield group
            group, total = [], 0
        group.append(path)
        total += SPLIT_BYTES if is_alone else size
    yield group


def survey_splits(
    log: Source,
    splits: list[InputSplit],
    malformed: Malformed,
    executor: Executor,
    cache: ShardCache,
    columns: list[str],
) -> Survey:
    """The survey that one pass would give.

    Rows are drawn by position, so a split whose position was misjudged is read again.
    """
    log.begin(columns)

    def job(split: InputSplit, start: int) -> tuple[InputSplit, Work, Path]:
        entry = cache.entry("survey", split.key, columns, malformed.skip, start)
        return split, partial(_look, columns, malformed, start), entry

    def look() -> list[tuple[list[Path], Facts]]:
        return run_cached("looking at the columns", list(map(job, splits, starts)), executor)

    starts = [0]
    for split in splits[:-1]:
        # Where nobody knows, so many rows that the splits after it draw few in vain.
        known, likely = shards.stored_facts(job(split, starts[-1])[2]), split.stretch
        starts.append(starts[-1] + (known["rows"] if known else likely.rows if likely else 2**32))
    found = look()
    if starts != (starts := [0, *accumulate(facts["rows"] for _, facts in found[:-1])]):
        found = look()
    seen = Seen(columns)
    for files, facts in found:
        seen.extend(facts["seen"])
        malformed.add(*facts["malformed"])
        for table in (open_arrow(file).read_all() for file in files):
            seen.sample.add(table.remove_column(0), table[0].to_numpy())
    return seen.survey(log, malformed)


def _look(
    columns: list[str], policy: Malformed, start: int, split: InputSplit, keep: Keep
) -> Facts:
    seen, malformed = Seen(columns, start), Malformed(policy.skip, policy.advice)
    seen.add(split.source.read(columns, malformed, ReadWarnings()))
    if seen.sample:
        table, positions = seen.sample.thinned()
        keep(table.add_column(0, "", [positions]).to_batches()[0])
    return {"rows": seen.rows, "seen": seen.to_json(), "malformed": malformed.tally}


@dataclass(frozen=True)
class SplitParser:
    """The work that turns an input split into shard files."""

    parser: Parser
    """With no side tables."""
    fields: list[Field]
    """See `stored_fields`."""
    hashed: list[Field]
    deciding: list[str] | None
    """The columns whose cells a stable split goes by."""
    ones: Field | None
    """The weight, where the files lack it."""
    policy: Malformed
    advance: Callable[[float], None] | None = None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.parser.columns, *(self.deciding or ())]))

    def interpretation(self) -> str:
        own = [self.fields, self.hashed, self.deciding, self.ones, self.policy.skip]
        return self.parser.interpretation() + repr(own)

    def __call__(self, split: InputSplit, keep: Keep) -> Facts:
        # The reader's thread keeps its own tally.
        malformed, unreadable = (Malformed(self.policy.skip, self.policy.advice) for _ in "ab")
        remarks, ids, chunks = ReadWarnings(), Counter[int](), []
        raw = ahead(split.source.read(self.columns, unreadable, remarks, self.advance))
        for parsed, chunk in (it for some in raw for it in self.parser.parse(some, malformed)):
            if not len(chunk):
                continue
            if self.ones:
                parsed[self.ones] = pa.array(np.ones(len(chunk)))
            columns = {str(n): parsed[it] for n, it in enumerate(self.fields) if it in parsed}
            columns[ROW_HASHES] = hash_fields(parsed, self.hashed)
            if self.deciding is not None:
                columns[CELL_HASHES] = hash_cells(chunk, self.deciding)
            keep(pa.record_batch(columns))
            chunks.append([len(chunk), sum(it.get_total_buffer_size() for it in parsed.values())])
            for place, values in enumerate(map(parsed.get, self.fields)):
                ids[place] += _most_ids(values, len(chunk))
        found = {"chunks": chunks, "ids": list(ids.values()), "remarks": remarks.to_json()}
        return found | {"malformed": malformed.tally, "unreadable": unreadable.tally}


def _most_ids(values: pa.Array | None, rows: int) -> int:
    if isinstance(values, pa.DictionaryArray):
        return len(values.dictionary)
    return len(values.values) if values is not None and is_list(values.type) else rows
