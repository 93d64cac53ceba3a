"""A prepared data set in a store, as this machine reads it: from a copy, or page by page."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recsys.data.array_files import mapped
from recsys.data.cache import verify
from recsys.data.encoder.rows import Rows
from recsys.errors import UserError
from recsys.storage import Address, ChecksumManifest, DamagedFileError, reading
from recsys.storage.copies import local_copy, most_local_bytes
from recsys.storage.moving import download
from recsys.storage.pages import PagedArray, PagePool


class Fetched:
    """The files of a data set in a store, copied here or else read by pages."""

    def __init__(self, entry: Address) -> None:
        verify(entry)
        self._entry, self._seal, most = entry, ChecksumManifest.of(entry), most_local_bytes()
        sizes = self._seal.sizes
        too_large = sum(sizes.values()) > most
        self.paged = {it: size for it, size in sizes.items() if too_large and it.endswith(".bin")}
        """The arrays that aren't copied, with their sizes."""
        self._copied = {it: size for it, size in sizes.items() if it not in self.paged}
        self._room = most - sum(self._copied.values())
        self._verified = False

    def folder(self) -> Path:
        """It is fetched again if it has had to make room since."""
        key = (self._seal.checksums, sorted(self._copied))
        folder = local_copy(key, sum(self._copied.values()), self._fetch, self._is_whole)
        self._verified = True
        return folder

    def array(self, name: str, dtype: np.dtype) -> Any:
        if not self.paged.get(name):
            return np.zeros(0, dtype) if name in self.paged else mapped(self.folder() / name, dtype)
        return PagedArray(self._pool, self._entry / name, self.paged[name], dtype)

    @cached_property
    def _pool(self) -> PagePool:
        files = {self._entry / name: size for name, size in self.paged.items()}
        return PagePool(self._seal.checksums, files, self._room)

    def _fetch(self, folder: Path) -> None:
        with reading(self._entry):
            sources = {it.resolve(): it for it in self._entry.rglob("*")}
        download({sources[self._entry / name]: folder / name for name in self._copied})
        if (error := self._damage_in(folder)) is not None:
            name = error.path.relative_to(folder).as_posix()
            raise UserError(
                f"{DamagedFileError(self._entry / name, error.problem)} "
                f"Delete {self._entry}, and the data is prepared again."
            )

    def _is_whole(self, folder: Path) -> bool:
        return self._verified or self._damage_in(folder) is None

    def _damage_in(self, folder: Path) -> DamagedFileError | None:
        try:
            ChecksumManifest(
                folder, self._copied, {it: self._seal.checksums[it] for it in self._copied}
            ).verify()
        except DamagedFileError as error:
            return error
        return None


@dataclass(frozen=True)
class PagedRows(Rows):
    """Its arrays are `PagedArray`s. The records that a step needs are fetched at once."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.records[rows]

    def only(self, rows: np.ndarray) -> Rows:
        return Rows(self.format, self.take(rows), self.values, self.weights)

    def pieces(self, size: int) -> Iterator[Rows]:
        for start in range(0, len(self), size):
            yield self.only(np.arange(start, min(start + size, len(self))))
