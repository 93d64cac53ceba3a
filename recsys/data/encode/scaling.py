"""Fitting and applying the transforms of numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

CLIP = 10.0
"""Standardised values stay within so many standard deviations."""
_VECTORS_AT_ONCE = 1024
_OCTAVES = (2, 8)


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


@dataclass(frozen=True)
class Moments:
    """A mean and a spread. Those of two sets add up by Chan, Golub and LeVeque's formula."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        mean = float(values.mean()) if len(values) else 0.0
        return cls(len(values), mean, float(np.square(values - mean).sum()))

    def __add__(self, more: "Moments") -> "Moments":
        if not more.count:
            return self
        gap, total = more.mean - self.mean, self.count + more.count
        squares = self.squares + more.squares + gap**2 * self.count * more.count / total
        return Moments(total, self.mean + gap * (more.count / total), squares)

    @property
    def std(self) -> float:
        """1 for constant values, so that it is safe to divide by."""
        std = (self.squares / max(self.count, 1)) ** 0.5
        return std if std > 1e-12 * abs(self.mean) else 1.0


@dataclass(frozen=True)
class Scaler:
    transform: str
    """`standard`, `log` or `none`."""
    mean: float
    std: float
    flags_missing: bool
    """Whether a last column says where the value was missing, and so taken as the mean."""
    drifts: bool = False
    """Whether later values may lie far from those it was fitted to. See `_waves`."""

    @property
    def width(self) -> int:
        return 1 + self.drifts * 2 * (1 + len(_OCTAVES))

    def apply(self, values: np.ndarray) -> list[np.ndarray]:
        """Columns."""
        missing = np.isnan(values)
        scaled, waves = signed_log(values) if self.transform == "log" else values, []
        if self.transform != "none":
            scaled = (scaled - self.mean) / self.std
            waves = self._waves(values, scaled) if self.drifts else []
            scaled = np.clip(scaled, -CLIP, CLIP)
        scaled = np.where(missing, self.mean if self.transform == "none" else 0, scaled)
        return [scaled, *waves, *[missing] * self.flags_missing]

    def _waves(self, values: np.ndarray, standard: np.ndarray) -> list[np.ndarray]:
        """Sines and cosines that tell apart the values that standardising clips or squeezes.

        Those of the logarithm follow a change of unit, and those of the standardised value a shift.
        They are 0 for usual values, where they would only be noise. Being fixed functions of one
        value, they let a model adapt to a drift with no new encoder.
        """
        octaves, distance = np.log2(np.where(values == 0, 1, np.abs(values))), np.abs(standard)
        # A column that was empty or constant has a `std` of 1, and no usual values.
        unusual = distance - 2 if self.std != 1 else np.ones_like(distance)
        if self.transform == "standard" and self.mean:
            unusual = np.maximum(unusual, np.log2(abs(self.mean)) - octaves - 2)
        height = 2 * np.clip(unusual, 0, 1)
        turns = [(octaves / period, height * np.sign(values)) for period in _OCTAVES]
        # Far out, float32 no longer holds the phase.
        turns.append((standard / 8, height * np.clip(2 - distance / 1000, 0, 1)))
        waves = (top * wave(2 * np.pi * turn) for turn, top in turns for wave in (np.sin, np.cos))
        return [np.where(np.isnan(values), 0, wave) for wave in waves]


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


class NumberSummary:
    """A column's exact moments, and a sample of its values for its shape."""

    def __init__(self) -> None:
        self._plain, self._logged = Moments(), Moments()
        self.sample = [np.zeros(0)]
        self._rows = 0

    @property
    def count(self) -> int:
        """Of the values that aren't missing."""
        return self._plain.count

    def add(self, values: np.ndarray) -> None:
        self._rows += len(values)
        values = values.compress(~np.isnan(values))
        self._plain += Moments.of(values)
        self._logged += Moments.of(signed_log(values))

    def merge(self, later: "NumberSummary") -> None:
        self._rows += later._rows
        self._plain, self._logged = self._plain + later._plain, self._logged + later._logged

    def scaler(self, transform: str) -> Scaler:
        if transform == "auto":
            sample = np.concatenate(self.sample)
            skew = _skew(sample)
            transform = (
                "log" if skew > 2 and _skew(signed_log(sample)) < 0.95 * skew else "standard"
            )
        moments = self._logged if transform == "log" else self._plain
        return Scaler(transform, moments.mean, moments.std, moments.count < self._rows)

    def edges(self, buckets: int) -> list[float]:
        """The lowest value of each bucket but the first."""
        values, counts = np.unique(np.concatenate(self.sample), return_counts=True)
        if len(values) <= buckets:
            return values[1:].tolist()
        # A very common value, such as zero, would use up many quantiles; count it as one bucket.
        shares = counts.astype(float)
        for _ in range(100):
            shares = np.minimum(shares, shares.sum() / buckets)
        bucket = np.floor((np.cumsum(shares) - shares / 2) / shares.sum() * buckets)
        return values[1:][np.diff(bucket) > 0].tolist()


def _skew(values: np.ndarray) -> float:
    if not len(values) or not values.std():
        return 0.0
    standard = (values - values.mean()) / values.std()
    return abs(float(np.mean(standard * standard * standard)))


def bucket_rows(values: np.ndarray, edges: list[float]) -> np.ndarray:
    """Row 0 is for missing values."""
    return np.where(np.isnan(values), 0, np.searchsorted(edges, values, side="right") + 1)
