"""The one file that a finished job leaves: named sections, and then a few facts as JSON.

It appears whole or not at all. Checksums stand in for waiting for the disk: a file that a power
cut has spoilt is made again.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from recsys.storage import Address, DamagedFileError, Draft, checksum

Facts = dict[str, Any]
_DIGITS = 16
"""Of the footer's checksum and of its length, with which the file ends."""
_TAIL_BYTES = 2**16
"""Read first, so that one request to a store brings the footer too."""


class _Summing:
    """As much of a file as Arrow needs."""

    closed = False

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.size, self.checksum = stream, 0, xxhash.xxh3_64()

    def write(self, content: Any) -> None:
        self.checksum.update(content)
        self.size += self._stream.write(content)


class PieceWriter:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._size = stream, 0
        self._sections: dict[str, list[tuple[int, int, str]]] = defaultdict(list)

    def add(self, section: str, content: pa.Table | pa.RecordBatch | np.ndarray) -> None:
        """A section is a list of tables, or of arrays that are stored as their bare bytes."""
        sink = _Summing(self._stream)
        if isinstance(content, np.ndarray):
            sink.write(np.ascontiguousarray(content).reshape(-1).view(np.uint8).data)
        else:
            with pa.ipc.new_stream(sink, content.schema) as writer:
                writer.write(content)
        self._sections[section].append((self._size, sink.size, sink.checksum.hexdigest()))
        self._size += sink.size

    def finish(self, facts: Facts) -> None:
        footer = json.dumps([facts, self._sections]).encode()
        self._stream.write(footer + f"{checksum(footer)}{len(footer):0{_DIGITS}}".encode())


class PieceReader:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream = path, stream
        size = stream.seek(0, 2)
        end, tail = size - 2 * _DIGITS, min(size, _TAIL_BYTES)
        last = self._read(size - tail, tail).to_pybytes()[-2 * _DIGITS :]
        length = int(last[_DIGITS:]) if last[_DIGITS:].isdigit() else end + 1
        footer = self._read(end - length, length).to_pybytes() if length <= end else b""
        if checksum(footer).encode() != last[:_DIGITS]:
            raise DamagedFileError(path, "it fails its checksum")
        self.facts, self._sections = json.loads(footer)

    def tables(self, section: str) -> Iterator[pa.Table]:
        return (pa.ipc.open_stream(it).read_all() for it in self._contents(section))

    def arrays(self, section: str, dtype: np.dtype | type) -> Iterator[np.ndarray]:
        return (np.frombuffer(it, dtype) for it in self._contents(section))

    def verify(self) -> None:
        for start, length, expected in (it for some in self._sections.values() for it in some):
            if checksum(memoryview(self._read(start, length))) != expected:
                raise DamagedFileError(self._path, "it fails its checksum")

    def _contents(self, section: str) -> Iterator[pa.Buffer]:
        return (self._read(start, length) for start, length, _ in self._sections.get(section, ()))

    def _read(self, start: int, length: int) -> pa.Buffer:
        content = pa.allocate_buffer(length)
        self._stream.seek(start)
        if self._stream.readinto(content) != length:  # type: ignore[attr-defined]
            raise DamagedFileError(self._path, "it ends early")
        return content


@contextmanager
def reading_piece(path: Path) -> Iterator[PieceReader]:
    with path.open("rb") as stream:
        yield PieceReader(path, stream)


def facts_if_finished(path: Path, verify: bool = False) -> Facts | None:
    with suppress(FileNotFoundError, DamagedFileError), reading_piece(path) as piece:
        if verify:
            piece.verify()
        return dict(piece.facts)
    return None


def made(path: Path, make: Callable[[PieceWriter], Facts]) -> Facts:
    """Have `make` fill the file, unless that was done. Two that do so at once write the same."""
    if (facts := facts_if_finished(path, verify=True)) is not None:
        return facts
    draft = Draft.of(path)
    try:
        with draft.path.open("wb") as stream:
            writer = PieceWriter(stream)
            writer.finish(facts := make(writer))
        if isinstance(path, Address):
            draft.publish()
        else:
            draft.path.replace(path)
    finally:
        draft.discard()
    return dict(json.loads(json.dumps(facts)))  # Just as a later job would find them.
