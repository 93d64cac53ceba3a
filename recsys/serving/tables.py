"""An export's tables, which stay in their mapped file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recsys.serving.deltas import Changed


@dataclass(frozen=True)
class StoredTable:
    """Float weights, or int8 ones that stand for `weight * scale + offset`, row by row."""

    weight: np.ndarray
    scale: np.ndarray | None = None
    offset: np.ndarray | None = None
    before_reading: Callable[[np.ndarray], None] | None = None
    """Hears which rows are about to be read, and raises if they are damaged."""
    newer: Changed | None = None
    """The rows that deltas have replaced."""

    @classmethod
    def quantized(cls, weight: np.ndarray) -> "StoredTable":
        """Each value comes back within 1/510 of its row's range."""
        low, high = weight.min(axis=1, keepdims=True), weight.max(axis=1, keepdims=True)
        scale = (high - low) / 255
        with np.errstate(all="ignore"):
            levels = np.nan_to_num((weight - low) / scale, posinf=0).round().clip(0, 255) - 128
        return cls(levels.astype(np.int8), scale[:, 0], (low + 128 * scale)[:, 0])

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """[ids, width] float32."""
        if self.before_reading is not None:
            self.before_reading(ids)
        rows = self.weight.take(ids, axis=0)
        if self.scale is not None and self.offset is not None:
            return rows * self.scale.take(ids)[:, None] + self.offset.take(ids)[:, None]
        if self.newer is not None:
            places = np.minimum(np.searchsorted(self.newer.rows, ids), len(self.newer.rows) - 1)
            (changed,) = np.nonzero(self.newer.rows[places] == ids)
            rows[changed] = self.newer.values[places[changed]]
        return rows
