"""A file that is read by asking for ranges of it."""

import io
import os
from collections.abc import Callable
from typing import Any

_LEAST_BYTES, _MOST_BYTES = 2**16, 2**24


class RangeReader(io.RawIOBase):
    """Reads a file by ranges, which grow for as long as it reads on without a jump."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size = read_range, size
        self._position, self._start, self._held = 0, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, at = memoryview(buffer).cast("B"), self._position
        if at >= self._size:
            return 0
        if not self._start <= at < self._start + len(self._held):
            ahead = 2 * len(self._held) * (at == self._start + len(self._held))
            length = max(len(target), _LEAST_BYTES, min(ahead, _MOST_BYTES))
            self._held = memoryview(self._read_range(at, min(at + length, self._size)))
            self._start = at
        piece = self._held[at - self._start :][: len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
