"""Arrays in a store that are too large to copy, read through a pool of pages on this machine.

fsspec's block cache is one process's own, in RAM, and asks for one block at a time. Every rank
reads all pages of a shuffled window, so with it each would fetch and hold the whole window.
"""

import os
import time
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from recsys.storage.checksums import BLOCK_BYTES as PAGE
from recsys.storage.copies import local_copy, locked
from recsys.storage.formats import DamagedFileError, reading
from recsys.storage.moving import in_parallel
from recsys.storage.paths import Address

_LEAST_SLOTS, _PAGES_A_REQUEST, _REQUESTS_AT_ONCE = 16, 64, 16
_ITEMS_AT_ONCE = 2**16


class PagePool:
    """A bounded cache of pages on the local disk, which all ranks of a machine share."""

    def __init__(self, key: object, files: Mapping[Address, int], most_bytes: int) -> None:
        """`files` gives each file's size. Each must have `Blocks`, to verify its pages by."""
        self._sizes, self._first, pages = dict(files), {}, 0
        for file, size in files.items():
            self._first[file], pages = pages, pages + -(-size // PAGE)
        self.slots = max(_LEAST_SLOTS, (most_bytes - 16 * pages) // (PAGE + 16))
        lengths = {"data": (self.slots + 1) * PAGE, "index": 8 * (2 * pages + 2 * self.slots)}

        def begin(folder: Path) -> None:
            with (folder / "index").open("wb") as index:
                for file in files:
                    with reading(blocks := file.with_name(f"{file.name}.blocks")):
                        index.write(blocks.read_bytes())
            for name, length in lengths.items():
                with (folder / name).open("ab") as stream:
                    os.posix_fallocate(stream.fileno(), 0, length)

        # Nothing is synced, so what a machine held before it started again can't be trusted.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        folder = local_copy((key, self.slots, boot), sum(lengths.values()), begin)
        self._data = np.asarray(np.memmap(folder / "data", np.uint8, "r+"))
        index = np.asarray(np.memmap(folder / "index", "<i8", "r+"))
        # Slots and pages count from 1 in each other's lists, where 0 stands for none.
        self._checksums, self._slot_of, self._page_in, self._used = np.split(
            index, np.cumsum([pages, pages, self.slots])
        )
        descriptor = os.open(folder / "index", os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._lock = Path(f"/proc/self/fd/{descriptor}")  # It outlives the copy's name.

    def read(self, file: Address, starts: np.ndarray, length: int) -> np.ndarray:
        """Read `length` bytes from each of `starts`, as [starts, length]."""
        at = starts.astype(np.int64) + self._first[file] * PAGE
        offsets = np.append(np.arange(0, length, PAGE), length - 1)
        pages = np.unique((at[:, None] + offsets) // PAGE)
        if len(pages) > self.slots // 2 and len(starts) > 1:
            order, found = np.argsort(starts), np.empty((len(starts), length), np.uint8)
            for half in np.array_split(order, 2):
                found[half] = self.read(file, starts[half], length)
            return found
        with locked(self._lock):
            self._fetch(file, pages)
            found = np.empty((len(at), length), np.uint8)
            if (inside := at % PAGE + length <= PAGE).any():
                found[inside] = sliding_window_view(self._data, length)[self._placed(at[inside])]
            found[~inside] = self._data[self._placed(at[~inside, None] + np.arange(length))]
        return found

    def _placed(self, at: np.ndarray) -> np.ndarray:
        return (self._slot_of[at // PAGE] - 1) * PAGE + at % PAGE

    def _fetch(self, file: Address, pages: np.ndarray) -> None:
        """A kill may come anywhere, so a page is listed only while its slot holds it."""
        slots = self._slot_of[pages] - 1
        self._used[slots[slots >= 0]] = time.monotonic_ns()
        if not len(missing := pages[slots < 0]):
            return
        free = np.argpartition(self._used, len(missing) - 1)[: len(missing)]
        old = self._page_in[free] - 1
        self._slot_of[old[(old >= 0) & (self._slot_of[old] == free + 1)]] = 0
        self._page_in[free], self._used[free] = missing + 1, time.monotonic_ns()

        def fetch(run: np.ndarray) -> None:
            start = int(missing[run[0]] - self._first[file]) * PAGE
            with reading(file):
                content = file.read_range(start, min(start + len(run) * PAGE, self._sizes[file]))
            for place, (page, slot) in enumerate(zip(missing[run], free[run], strict=True)):
                data = np.frombuffer(content, np.uint8)[place * PAGE :][:PAGE]
                if xxhash.xxh3_64_intdigest(data.data) != int(self._checksums[page]) % 2**64:
                    problem = f"it fails its checksum from byte {start + place * PAGE:,} on"
                    raise DamagedFileError(file, problem)
                self._data[slot * PAGE :][: len(data)] = data
                self._slot_of[page] = slot + 1

        breaks = (np.diff(missing) > 1) | (missing[1:] % _PAGES_A_REQUEST == 0)
        runs = np.split(np.arange(len(missing)), np.flatnonzero(breaks) + 1)
        in_parallel(fetch, runs, _REQUESTS_AT_ONCE)


class PagedArray:
    """An array that is read through a pool, by an array of positions or by a field's name."""

    def __init__(self, pool: PagePool, file: Address, size: int, dtype: np.dtype) -> None:
        self._pool, self._file, self._length, self.dtype = pool, file, size // dtype.itemsize, dtype

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: np.ndarray | str) -> np.ndarray:
        if isinstance(at, str):
            pieces = np.array_split(np.arange(len(self)), 1 + len(self) // _ITEMS_AT_ONCE)
            return np.concatenate([self[piece][at].copy() for piece in pieces])
        size = self.dtype.itemsize
        found = self._pool.read(self._file, at.astype(np.int64) * size, size)
        return found.view(self.dtype).reshape(-1)
