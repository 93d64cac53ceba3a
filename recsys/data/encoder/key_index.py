"""The keys by which a growing table knows its ids, and their rows once it has been trained."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.engine import quick_hash


def keys_of(ids: pa.Array) -> np.ndarray:
    """Each id's XXH3-64 as an int64. No id has the key 0, which stands for row 0."""
    return np.maximum(quick_hash(ids), 1).view(np.int64)


def _key_of(id_: str) -> int:
    unsigned = xxh3_64_intdigest(id_.encode()) or 1
    return unsigned - (unsigned >> 63 << 64)


@dataclass(frozen=True)
class KeyIndex:
    """Finds a growing table's rows by their ids' keys."""

    keys: np.ndarray
    """Ascending."""
    rows: np.ndarray
    """int32, beside `keys`."""
    files: MappedFiles = field(default_factory=MappedFiles)
    newer: "KeyIndex | None" = None
    """The rows that were given to other ids since, with the key 0 where one is free again."""

    @classmethod
    def of(cls, keys: np.ndarray) -> Self:
        """From the key of each row after row 0, which is 0 where the row is free."""
        taken = np.flatnonzero(keys)
        return cls._sorted(keys[taken], taken + 1)

    @classmethod
    def _sorted(cls, keys: np.ndarray, rows: np.ndarray) -> Self:
        order = np.argsort(keys)
        return cls(keys[order], rows[order].astype(np.int32))

    def changed(self, rows: np.ndarray, keys: np.ndarray) -> Self:
        """With these distinct rows given to these keys."""
        if self.newer is not None:
            stay = ~np.isin(self.newer.rows, rows)
            keys, rows = (
                np.append(self.newer.keys[stay], keys),
                np.append(self.newer.rows[stay], rows),
            )
        return replace(self, newer=self._sorted(keys, rows))

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """int32; 0 for a key that has none."""
        if not len(self.keys):
            return self._up_to_date(keys, np.zeros(len(keys), np.int32))
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        found = (self.keys[places] == keys) & (keys != 0)
        return self._up_to_date(keys, self.rows[places] * found)

    def rows_of_few(self, ids: Iterable[str]) -> list[int]:
        """`rows_of` for a request's ids. It reads, and verifies, no more than it must."""
        (keys, rows), wanted, found = self._views, list(map(_key_of, ids)), []
        for key in wanted:
            place = bisect_left(keys, key, 0, len(self.keys))
            found.append(rows[place] if place < len(self.keys) and keys[place] == key else 0)
        if self.newer is None:
            return found
        return self._up_to_date(np.array(wanted, np.int64), np.array(found, np.int32)).tolist()

    def save(self, stem: Path) -> None:
        assert self.newer is None
        np.save(f"{stem}-keys.npy", self.keys)
        np.save(f"{stem}-rows.npy", self.rows)

    @classmethod
    def load(cls, stem: Path, files: MappedFiles) -> Self:
        keys, rows = (files.array(Path(f"{stem}-{it}.npy")) for it in ("keys", "rows"))
        return cls(keys, rows, files)

    def _up_to_date(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self.newer is None:
            return rows
        gone, new = self._changed_hands, self.newer.rows_of(keys)
        return np.where((new > 0) | (gone[np.searchsorted(gone, rows)] == rows), new, rows)

    @cached_property
    def _changed_hands(self) -> np.ndarray:
        """Ascending, and then one that no search can pass."""
        assert self.newer is not None
        return np.append(np.sort(self.newer.rows), np.int32(2**31 - 1))

    @cached_property
    def _views(self) -> tuple[Any, Any]:
        return self.files.view(self.keys), self.files.view(self.rows)
