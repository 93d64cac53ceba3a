"""An export's files, mapped. Those too large to verify at once are verified where they are read."""

from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.storage import Blocks

_HEADER_BYTES = 2**22
"""More than Arrow or NumPy put at either end of a file, whatever its number of columns."""


class MappedFiles:
    """A reader says what it is about to read, by address, and damage raises before it does."""

    def __init__(self, unverified: Mapping[Path, Blocks] | None = None) -> None:
        """All other files have been verified, or have no checksums."""
        self._unverified = dict(unverified or {})
        self.is_verified = not unverified
        self._mapped: list[tuple[int, pa.Buffer, Blocks]] = []
        self._addresses: list[int] = []

    def bytes_of(self, path: Path) -> pa.Buffer:
        # Unlike NumPy's mapping, Arrow's keeps no descriptor open, and there may be thousands.
        with pa.memory_map(str(path)) as file:
            content = file.read_buffer()
        if blocks := self._unverified.get(path):
            place = bisect_right(self._addresses, content.address)
            self._mapped.insert(place, (content.address, content, blocks))
            self._addresses.insert(place, content.address)
        return content

    def table(self, path: Path) -> pa.Table:
        return pa.ipc.open_file(self._with_headers(path)).read_all()

    def array(self, path: Path) -> np.ndarray:
        content = self._with_headers(path)
        form = np.load(path, mmap_mode="r", allow_pickle=False)
        return np.frombuffer(content, form.dtype, form.size, len(content) - form.nbytes)

    def verify_all(self) -> None:
        if not self.is_verified:
            for blocks in self._unverified.values():
                blocks.verify_all()
            self.is_verified = True

    def verify(self, address: int, length: int) -> None:
        if found := self._file_at(address):
            found[0].verify(found[1], length)

    def verify_arrays(self, *arrays: np.ndarray) -> None:
        for array in arrays:
            self.verify(array.ctypes.data, array.nbytes)

    def verify_rows(self, array: np.ndarray, rows: np.ndarray) -> None:
        if found := self._file_at(array.ctypes.data):
            width = array.strides[0]
            found[0].verify_each(found[1] + rows.astype(np.int64) * width, width)

    def verify_cells(self, cells: pa.Array, start: int, stop: int) -> None:
        """Of numbers, strings, or lists of those."""
        start, stop = start + cells.offset, stop + cells.offset
        validity, second, *rest = cells.buffers()
        if validity is not None:
            self.verify(validity.address + start // 8, -(-stop // 8) - start // 8)
        if not rest:
            width = cells.type.byte_width
            self.verify(second.address + start * width, (stop - start) * width)
            return
        large = pa.types.is_large_list(cells.type) or pa.types.is_large_string(cells.type)
        offsets = self.view(np.frombuffer(second, np.int64 if large else np.int32))[
            start : stop + 1
        ]
        if pa.types.is_nested(cells.type):
            self.verify_cells(cells.values, offsets[0], offsets[-1])
        elif offsets[-1] > offsets[0]:
            self.verify(rest[0].address + offsets[0], offsets[-1] - offsets[0])

    def view(self, array: np.ndarray) -> Any:
        """To index or slice, with plain values where `array` has no fields."""
        values = array if array.dtype.names else array.data
        return values if self.is_verified else _Verifying(self, array, values)

    def _file_at(self, address: int) -> tuple[Blocks, int] | None:
        if not self.is_verified and (place := bisect_right(self._addresses, address)):
            start, content, blocks = self._mapped[place - 1]
            if address < start + content.size:
                return blocks, address - start
        return None

    def _with_headers(self, path: Path) -> pa.Buffer:
        content = self.bytes_of(path)
        length = min(content.size, _HEADER_BYTES)
        for start in (0, content.size - length):
            self.verify(content.address + start, length)
        return content


class _Verifying:
    def __init__(self, files: MappedFiles, array: np.ndarray, values: Any) -> None:
        self._files, self._values = files, values
        self._address, self._width = array.ctypes.data, array.itemsize

    def __getitem__(self, at: int | slice) -> Any:
        start, stop = (at.start, at.stop) if isinstance(at, slice) else (at, at + 1)
        self._files.verify(self._address + start * self._width, (stop - start) * self._width)
        return self._values[at]
