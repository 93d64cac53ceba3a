"""Encoding the parsed log into the files that the loader maps."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np

from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.negatives import DrawnNegatives
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms
from recsys.data.preparation.executor import Executor
from recsys.data.preparation.hidden_events import HiddenEvents
from recsys.data.preparation.parsed_log import ParsedLog, ShardRows
from recsys.data.preparation.row_summary import RowCounts, RowSummary
from recsys.data.schema import Schema
from recsys.data.settings import FROZEN, SPLITS
from recsys.storage import Address


def write_rows(
    fitted: Transforms, log: ParsedLog, folder: Path, chosen: np.ndarray | None = None
) -> RowSummary:
    """Encode all rows, or the `chosen` ones.

    Each job encodes a shard into files of its own. Once their sizes tell where they belong, jobs
    copy those into place.
    """
    shared, form = log.resources.cache.folder, fitted.row_format
    names = [*SPLITS, "values", "weights", *["train-times"] * ("time" in fitted.schema.roles)]
    names += [FROZEN[it] for it in _frozen_splits(fitted.schema, log)]
    encoder = _ShardEncoder(fitted, log, names)
    masks = None if chosen is None else (np.array(chosen[it.place]) for it in log.shards)
    summary, sizes, jobs = RowSummary(fitted), dict.fromkeys(names, 0), []
    for stem, own, counts in log.each("encoding", encoder.encode, masks):
        summary.counts.merge(counts)
        jobs.append((stem, dict(sizes)))
        sizes = {name: size + own[name] for name, size in sizes.items()}
    for name, size in sizes.items():
        with (folder / f"{name}.bin").open("wb") as file:
            file.truncate(size)
    # A data set for a store is put together on this machine, which other workers can't reach.
    executor = Executor() if isinstance(shared, Address) else log.resources.executor
    work = partial(_place, folder.absolute(), form.dtype, np.dtype(form.id_type).itemsize)
    list(executor.map("joining the shards", work, jobs, len(jobs)))
    return summary


def _frozen_splits(schema: Schema, log: ParsedLog) -> list[str]:
    """Those that are also encoded as if no event had arrived since they began."""
    if not (schema.reads_the_past and schema.tasks) or schema.sequence:
        return []
    splits = ["valid"] * bool(schema.counters and "group" in schema.roles) + ["test"]
    return [it for it in splits if log.rows[it]]


def _place(folder: Path, record: np.dtype, id_bytes: int, job: tuple[Path, dict[str, int]]) -> None:
    stem, offsets = job
    for name, offset in offsets.items():
        source = stem.with_name(f"{stem.name}.{name}")
        content: bytes | memoryview = source.read_bytes()
        if name in (*SPLITS, *FROZEN.values()) and offsets["values"]:
            records = np.frombuffer(bytearray(content), record)
            records["starts"] += offsets["values"] // id_bytes
            content = records.view(np.uint8).data
        with (folder / f"{name}.bin").open("r+b") as file:
            file.seek(offset)
            file.write(content)


class _ShardEncoder:
    def __init__(self, fitted: Transforms, log: ParsedLog, names: list[str]) -> None:
        self._fitted, self._rows_of_path, self._names = fitted, log.rows_of_path, names
        self._hidden, self._folder = HiddenEvents.of(fitted, log.split), log.resources.cache.folder
        self._drawers = [DrawnNegatives(fitted, it) for it in SPLITS if fitted.schema.negatives]
        fitted.build_lookups()
        frozen = (it for it in FROZEN if FROZEN[it] in names)
        self._frozen = {it: replace(fitted, state=fitted.state.before(it)) for it in frozen}

    def encode(
        self, shard: ShardRows, chosen: np.ndarray | None
    ) -> tuple[Path, dict[str, int], RowCounts]:
        """The stem of the files that it has written, their sizes, and what the rows came to."""
        stem, counts = self._folder / uuid4().hex, RowCounts()
        sizes = dict.fromkeys(self._names, 0)
        with ExitStack() as stack:
            paths = (stem.with_name(f"{stem.name}.{name}") for name in sizes)
            files = {
                name: stack.enter_context(it.open("wb"))
                for name, it in zip(sizes, paths, strict=True)
            }
            for name, array in self._arrays(shard, chosen):
                files[name].write(np.ascontiguousarray(array).view(np.uint8).data)
                sizes[name] += array.nbytes
                if name in SPLITS:
                    counts.add(name, array)
        return stem, sizes, counts

    def _arrays(
        self, shard: ShardRows, chosen: np.ndarray | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        schema, written = self._fitted.schema, 0
        is_sampled = schema.negatives_kept < 1 and shard.shard.place.start < self._rows_of_path
        for parsed, parts in self._with_negatives(self._visible(shard, chosen)):
            if "time" in schema.roles:
                yield "train-times", parsed[schema.role("time")].to_numpy()[parts == 0]
            for rows, splits, names in self._encoded(parsed, parts):
                if is_sampled:
                    # Metrics are those of the whole log. Training shifts its logits instead.
                    negatives = (splits > 0) & (rows.records["labels"][:, 0] == 0)
                    rows.records["weight"][negatives] /= schema.negatives_kept
                rows.records["starts"] += written
                written += len(rows.values)
                yield from (("values", rows.values), ("weights", rows.weights))
                for place, name in names.items():
                    yield name, rows.take(np.flatnonzero(splits == place))

    def _encoded(
        self, parsed: Parsed, parts: np.ndarray
    ) -> Iterator[tuple[Rows, np.ndarray, dict[int, str]]]:
        """Rows, their splits, and the file of each split: as they happened, and then frozen."""
        training = parts == 0 if self._fitted.schema.hides_held_out else None
        yield self._fitted.encode(parsed, training=training)[0], parts, dict(enumerate(SPLITS))
        for split, frozen in self._frozen.items():
            if len(own := np.flatnonzero(parts == (place := SPLITS.index(split)))):
                rows = frozen.encode({field: it.take(own) for field, it in parsed.items()})[0]
                yield rows, parts[own], {place: FROZEN[split]}

    def _visible(
        self, shard: ShardRows, chosen: np.ndarray | None
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        start = 0
        for parsed, parts in shard.chunks():
            if chosen is not None:
                rows = np.flatnonzero(chosen[start : (start := start + len(parts))])
                parsed, parts = {field: it.take(rows) for field, it in parsed.items()}, parts[rows]
            if len(parts):
                yield self._hidden.removed_from(parsed, parts) if self._hidden else parsed, parts

    def _with_negatives(
        self, chunks: Iterable[tuple[Parsed, np.ndarray]]
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        for parsed, parts in chunks:
            if not self._drawers:
                yield parsed, parts
            for place, negatives in enumerate(self._drawers):
                rows = np.flatnonzero(parts == place)
                own = {field: values.take(rows) for field, values in parsed.items()}
                for both, sources in negatives.added_to(own):
                    yield both, np.full(len(sources), place)
