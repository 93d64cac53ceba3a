"""Parsed rows in plain Arrow files, and the cache that keeps those of a large log."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.array_files import open_arrow, write_arrow
from recsys.data.cache import cache_dir, digest_of, holding, remove_entry
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.parsing import Side, join_sides
from recsys.data.field import Field
from recsys.data.readers.files.walk import split_pattern
from recsys.data.schema import Schema
from recsys.storage import checksum_of_file, resolve_path, write_whole
from recsys.storage.lease import Held
from recsys.storage.moving import in_parallel

SHARDS = "pieces"
KEPT_DAYS = 14
ROW_HASHES, CELL_HASHES = "row hashes", "cell hashes"
# Raised whenever a job would leave other files, to leave old ones unused.
_REVISION = 3
_LABEL = "label.json"

Facts = dict[str, Any]
Keep = Callable[[pa.RecordBatch], None]


def files_of(entry: Path, facts: Facts) -> list[Path]:
    """The Arrow files that a job left with these facts."""
    return [entry.with_name(f"{entry.name}-{n}.arrow") for n in range(len(facts["checksums"]))]


def stored_facts(entry: Path) -> Facts | None:
    """What a job that has finished found out."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(entry.read_bytes()))
    return None


def cached(entry: Path, work: Callable[[Keep], Facts]) -> Facts:
    """Run a job unless it has been run. Each batch that it keeps gets a file beside its facts.

    Checksums stand in for waiting for the disk: files that a power cut has spoilt are made again.
    """
    with suppress(FileNotFoundError):
        facts = stored_facts(entry)
        if facts and list(map(checksum_of_file, files_of(entry, facts))) == facts["checksums"]:
            return facts
    checksums: list[str] = []

    def keep(batch: pa.RecordBatch) -> None:
        file = entry.with_name(f"{entry.name}-{len(checksums)}.arrow")
        file.unlink(missing_ok=True)  # Another try at this job may have it mapped.
        checksums.append(checksum_of_file(write_arrow(file, batch.schema, [batch])))

    entry.write_bytes(text := json.dumps(work(keep) | {"checksums": checksums}).encode())
    return dict(json.loads(text))


class CacheLabel(NamedTuple):
    """What `recsys cache` shows of a `ShardCache`."""

    log: str = ""
    used: float = 0.0
    """When a preparation last began or ended."""
    entry: str = ""
    """The fingerprint of the last data set that was made of the shards."""

    @classmethod
    def of(cls, folder: Path) -> "CacheLabel":
        with suppress(OSError, json.JSONDecodeError, UnicodeError, TypeError):
            return cls(*json.loads((folder / _LABEL).read_bytes()))
        return cls()


class ShardCache:
    """A folder that all workers see. It keeps what the last preparation of one log parsed."""

    def __init__(self, folder: Path, log: str = "") -> None:
        self.folder, self._log = folder, log
        self._kept = {_LABEL}

    @classmethod
    def of_log(cls, pattern: str) -> "ShardCache":
        """The one for a file, or for all globs that start in one folder."""
        root, rest = split_pattern(path := resolve_path(pattern))
        log = str((path if rest and path.is_file() else root).resolve())
        return cls(cache_dir() / SHARDS / digest_of(log), log)

    def entry(self, *key: object) -> Path:
        """For the job that depends on `key` alone, which JSON can hold. It outlasts `tidy`."""
        self._kept.add(name := digest_of([_REVISION, key]))
        return self.folder / name

    @contextmanager
    def held(self) -> Iterator[None]:
        """Held by one preparation at a time, so that none removes what another reads."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with holding(self.folder):
            self._label(CacheLabel.of(self.folder).entry)
            _remove_old(self.folder.parent)
            yield

    def tidy(self, entry: str) -> None:
        """Remove all that the data set with this fingerprint wasn't parsed from."""
        unused = [it for it in self.folder.iterdir() if it.name.split("-")[0] not in self._kept]
        in_parallel(lambda file: file.unlink(missing_ok=True), unused)
        self._label(entry)

    def _label(self, entry: str) -> None:
        write_whole(self.folder / _LABEL, json.dumps(CacheLabel(self._log, time.time(), entry)))


def _remove_old(caches: Path) -> None:
    def is_old(folder: Path) -> bool:
        return folder.is_dir() and time.time() - CacheLabel.of(folder).used > KEPT_DAYS * 86400

    for folder in filter(is_old, list(caches.glob("[!.]*"))):
        with suppress(Held), holding(folder, wait=False):
            if is_old(folder):
                remove_entry(folder)


def stored_fields(schema: Schema) -> list[Field]:
    """All that a shard may hold. Each column is named by its field's position here."""
    return list(dict.fromkeys([*schema.fields(labels=True), *schema.given_fields()]))


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of the log, in a file for each chunk: the work of one job after parsing."""

    files: list[Path]
    place: slice
    """Of its rows in the log."""
    backwards: bool = False
    """Whether each file's rows are taken from the last to the first."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        for file in self.files:
            batch = open_arrow(file).get_batch(0)
            yield batch[::-1] if self.backwards else batch

    def hashes(self, name: str) -> np.ndarray:
        return np.concatenate([batch[name].to_numpy() for batch in self.batches()])


class ShardReader:
    """Reads shards as fields. Side tables are joined only here, so that they may change."""

    def __init__(self, schema: Schema, sides: Sequence[Side]) -> None:
        self._sides, self._schema = sides, schema
        self._names = {field: str(place) for place, field in enumerate(stored_fields(schema))}

    def read(
        self, shard: Shard, fields: Iterable[Field] | None = None
    ) -> Iterator[tuple[Parsed, slice]]:
        """Each chunk with its place in the log. It has all of the log's own fields."""
        wanted = self._names if fields is None else fields
        joined, start = [it for it in wanted if it.column in self._schema.joined], shard.place.start
        for batch in shard.batches():
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            parsed = {
                field: columns[name] for field, name in self._names.items() if name in columns
            }
            join_sides(parsed, self._sides if joined else (), joined)
            yield parsed, slice(start, start := start + len(batch))
