"""A sample of rows by their hashes, to tell later which other rows were among them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_MOST_HASHES = 2**15
_FEWEST_ROWS = 10
_FILE = "trained-on.npy"


@dataclass(frozen=True)
class RowSample:
    """Every distinct hash up to `limit`. Equal rows are thus in two samples, or in neither."""

    hashes: np.ndarray
    limit: int
    rows: int
    """How many rows it stands for."""
    fields: list[str]
    """What the hashes are made of."""

    @classmethod
    def of(cls, hashes: np.ndarray, limit: int, rows: int, fields: list[str]) -> "RowSample":
        hashes = np.unique(hashes[hashes <= np.uint64(limit)])
        if len(hashes) > _MOST_HASHES:
            hashes, limit = hashes[:_MOST_HASHES], int(hashes[_MOST_HASHES - 1])
        return cls(hashes, limit, rows, fields)

    def joined_with(self, other: "RowSample") -> "RowSample":
        hashes = np.concatenate([self.hashes, other.hashes])
        return self.of(hashes, min(self.limit, other.limit), self.rows + other.rows, self.fields)

    def save(self, folder: Path) -> dict[str, Any]:
        """Returns what `load` needs beside the folder."""
        np.save(folder / _FILE, self.hashes)
        return {"limit": self.limit, "rows": self.rows, "fields": self.fields}

    @classmethod
    def load(cls, folder: Path, stored: dict[str, Any]) -> "RowSample":
        return cls(np.load(folder / _FILE, allow_pickle=False), **stored)


def is_above_chance(share: float, by_chance: float, rows: float) -> bool:
    """Whether a share of these rows beats chance by a hundredth and four standard errors."""
    if share * rows < _FEWEST_ROWS or by_chance >= 1:
        return False
    return share > by_chance + 0.01 + 4 * math.sqrt(by_chance * (1 - by_chance) / rows)
