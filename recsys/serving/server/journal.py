"""Batches of rows in numbered files of JSON Lines, which many processes append to and follow.

The newest file lies in `.open`, where a stream doesn't look, and is moved out to seal it. Each line
of a batch but its last ends in a space, so a batch that a kill cut short is known, and removed.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from recsys.storage import sync

BATCH_END = b"}\n"


class Position(NamedTuple):
    """A place between two batches."""

    file: int
    offset: int = 0


class Journal:
    """The files `NAME-000000000001.jsonl` and so on, each sealed `seconds` after its first row."""

    def __init__(self, folder: Path, name: str, seconds: float) -> None:
        self.folder, self._name, self._seconds = folder, name, seconds
        self._open, self._due = folder / ".open", (0, 0.0)
        self._open.mkdir(parents=True, exist_ok=True)
        with self.locked(mend=True):
            for path in (folder, folder.resolve().parent):
                sync(path)

    @contextmanager
    def locked(self, mend: bool = False) -> Iterator[Position]:
        """Keep other threads and processes from writing, and give the journal's end."""
        with (self.folder / ".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            numbers = [int(it.name) for it in self._open.iterdir() if it.name.isdigit()]
            number = min(numbers) if numbers else self._begin(max(self.sealed(), default=0) + 1)
            with (self._open / str(number)).open("r+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                if size and (mend or os.pread(file.fileno(), 2, max(size - 2, 0)) != BATCH_END):
                    file.seek(0)
                    # A power cut can leave zeros in place of what was not yet on the disk.
                    written = file.read().partition(b"\0")[0]
                    size = file.truncate(sum(map(len, written.rpartition(BATCH_END)[:2])))
            yield Position(number, size)

    def end(self) -> Position:
        with self.locked() as end:
            return end

    def sealed(self) -> list[int]:
        names = self.folder.glob(f"{self._name}-{'[0-9]' * 12}.jsonl")
        return [int(it.stem[-12:]) for it in names]

    def append(self, end: Position, rows: Iterable[dict[str, Any]]) -> Position:
        """Write a batch at the `locked` end, wait until it is on the disk, and give the new end."""
        batch = b" \n".join(to_json(row, inf_nan_mode="null") for row in rows) + b"\n"
        path = self._open / str(end.file)
        try:
            with path.open("ab") as file:
                file.write(batch)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(path, end.offset)
            raise
        return Position(end.file, end.offset + len(batch))

    def between(self, start: Position, end: Position) -> Iterator[tuple[int, bytes]]:
        """Each file's number and content. It needs no lock, and passes over deleted files."""
        for number in range(start.file, end.file + 1) if start < end else ():
            first = start.offset if number == start.file else 0
            for path in (self._open / str(number), self._path(number)):
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(first)
                    yield number, file.read(end.offset - first if number == end.file else -1)
                    break

    def seal(self, now: bool = False) -> None:
        """Seal the open file if it has rows, and is due."""
        with self.locked() as (number, size):
            if size and self._due[0] != number:
                self._due = number, time.monotonic() + self._seconds
            if size and (now or time.monotonic() >= self._due[1]):
                # First, so that no number is used twice, even if all sealed files are deleted.
                self._begin(number + 1)
                sync(path := self._open / str(number))
                path.rename(self._path(number))
                sync(self.folder)
                sync(self._open)

    def _begin(self, number: int) -> int:
        (self._open / str(number)).touch()
        sync(self._open)
        return number

    def _path(self, number: int) -> Path:
        return self.folder / f"{self._name}-{number:012d}.jsonl"


def rows_of(content: bytes) -> list[dict[str, Any]]:
    """Parse whole lines."""
    return from_json(b"[%b]" % content.rstrip().replace(b"\n", b","))
