"""`kind: vector`, and fitting its transform."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.arrays import list_lengths
from recsys.data.declarations import Feature
from recsys.data.field import Field
from recsys.data.kinds.base import DenseKind
from recsys.data.kinds.number import CLIP
from recsys.errors import require

_VECTORS_AT_ONCE = 1024


@dataclass(frozen=True)
class VectorScaler:
    """Centres each component and divides all by one number, which keeps a vector's geometry."""

    transform: str
    """`standard` or `none`."""
    mean: list[float]
    std: float
    """The root mean square distance from the mean, so that a vector weighs as one number does."""
    flags_missing: bool

    @property
    def width(self) -> int:
        return len(self.mean)

    @cached_property
    def _centre(self) -> np.ndarray:
        return np.array(self.mean, np.float32)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """[rows, width] -> [columns, rows]."""
        missing = np.isnan(values[:, :1])
        scaled = np.where(missing, self._centre, values)
        if self.transform != "none":
            with np.errstate(over="ignore"):
                scaled = np.clip((scaled - self._centre) / self.std, -CLIP, CLIP)
        return (np.hstack([scaled, missing]) if self.flags_missing else scaled).T


class VectorSummary:
    """As `Moments`, for vectors."""

    def __init__(self, width: int) -> None:
        self._mean, self._squares = np.zeros(width), 0.0
        self._count = self._rows = 0

    def add(self, values: np.ndarray) -> None:
        self._rows += len(values)
        for start in range(0, len(values), _VECTORS_AT_ONCE):
            some = values[start : start + _VECTORS_AT_ONCE]
            if len(gaps := some[~np.isnan(some[:, 0])] - self._mean):
                self._count += len(gaps)
                shift = gaps.sum(axis=0) / self._count
                self._squares += float((gaps * (gaps - shift)).sum())
                self._mean += shift

    def merge(self, later: "VectorSummary") -> None:
        rows, count, mean, squares = later._rows, later._count, later._mean, later._squares
        self._rows += rows
        if count:
            gap, total = mean - self._mean, self._count + count
            self._squares += squares + float(np.square(gap).sum()) * self._count * count / total
            self._mean += gap * (count / total)
            self._count = total

    def scaler(self, transform: str) -> VectorScaler:
        std = (max(self._squares, 0) / max(self._count, 1)) ** 0.5
        std = std if std > max(1e-6 * np.abs(self._mean).max(), 1e-30) else 1.0
        transform = "none" if transform == "none" else "standard"
        return VectorScaler(transform, self._mean.tolist(), std, self._count < self._rows)


def as_matrix(found: pa.Array, width: int) -> np.ndarray:
    """Parsed vectors as [rows, width] with NaN in the rows that have none."""
    matrix = np.full((len(found), width), np.nan, np.float32)
    matrix[list_lengths(found) > 0] = found.flatten().to_numpy().reshape(-1, width)
    return matrix


class Vector(DenseKind):
    """A dense input for each of a list's numbers, such as those of a text's embedding."""

    name, reads, scaler = "vector", "vector", VectorScaler
    keys = (*DenseKind.keys, "separator", "width")

    def __init__(self, spec: Feature) -> None:
        super().__init__(spec)
        require(spec.transform != "log", "transform", "log", "a vector takes standard or none")
        self._width = spec.width or 0
        self.fields = [Field("vector", str(spec.column), spec.separator or "|", width=self._width)]

    def fit(self, summary: VectorSummary) -> VectorScaler:
        return summary.scaler(self.spec.transform)

    def values(self, parsed: pa.Array) -> np.ndarray:
        return as_matrix(parsed, self._width)

    def few_values(self, cells: list[Any]) -> np.ndarray:
        return np.array([it or [np.nan] * self._width for it in cells], np.float32)
