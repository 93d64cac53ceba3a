"""A rank's file in a store: numbered objects of one size, each of which is sent on its own."""

import io
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from recsys.storage import Address
from recsys.storage.ranges import RangeReader
from recsys.storage.stores import RefusedError

PART_BYTES = 2**24
_AT_ONCE = 4


class PartWriter:
    """Writes a file to a store as numbered parts, several at a time."""

    def __init__(self, path: Address) -> None:
        self._path, self._count = path, 0
        self._filling: list[bytes] = []
        self._room = PART_BYTES
        self._pool = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="recsys-parts")
        self._sending: deque[Future[None]] = deque()

    def write(self, data: memoryview) -> None:
        while data:
            self._filling.append(bytes(piece := data[: self._room]))
            data, self._room = data[len(piece) :], self._room - len(piece)
            if not self._room:
                self._send()

    def close(self) -> None:
        """Once it returns, all parts are in the store."""
        if self._filling:
            self._send()
        while self._sending:
            self._sending.popleft().result()
        self._pool.shutdown()

    def _send(self) -> None:
        if len(self._sending) == _AT_ONCE:
            self._sending.popleft().result()
        part = _part(self._path, self._count)
        self._sending.append(self._pool.submit(part.put, b"".join(self._filling)))
        self._filling, self._room, self._count = [], PART_BYTES, self._count + 1


def open_parts(path: Path, part_bytes: int) -> io.BufferedReader:
    """It ends at the first part that is short. They may have been copied to a disk."""

    def read_range(start: int, stop: int) -> bytes:
        number, at = divmod(start, part_bytes)
        part, length = _part(path, number), min(stop - start, part_bytes - at)
        if isinstance(part, Address):
            try:
                return part.read_range(at, at + length)
            except RefusedError:
                if at < part.stat().st_size:
                    raise
                return b""
        with part.open("rb") as file:
            file.seek(at)
            return file.read(length)

    return io.BufferedReader(RangeReader(read_range, 2**62))


def _part(path: Path, number: int) -> Address:
    return path.with_name(f"{path.name}.{number:06d}")  # type: ignore[return-value]
