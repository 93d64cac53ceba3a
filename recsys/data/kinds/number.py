"""`kind: number`, and fitting its transform."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from recsys.data.kinds.base import DenseKind
from recsys.data.moments import Moments

CLIP = 10.0
"""Standardised values stay within so many standard deviations."""
_OCTAVES = (2, 8)


def _signed_log(values: Any) -> Any:
    return np.copysign(np.log1p(np.abs(values)), values)


@dataclass(frozen=True)
class NumberScaler:
    """Standardises and clips a number, perhaps after a signed log."""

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
        scaled, waves = _signed_log(values) if self.transform == "log" else values, []
        if self.transform != "none":
            scaled = (scaled - self.mean) / self.std
            waves = self._waves(values, scaled) if self.drifts else []
            scaled = np.clip(scaled, -CLIP, CLIP)
        scaled = np.where(missing, self.mean if self.transform == "none" else 0, scaled)
        return [scaled, *waves, *[missing] * self.flags_missing]

    def apply_to_one(self, value: float) -> list[float]:
        """`apply` for one value that doesn't drift, at a request's cost."""
        if missing := math.isnan(value):
            value = self.mean if self.transform == "none" else 0
        elif self.transform != "none":
            value = float(_signed_log(value)) if self.transform == "log" else value
            value = min(max((value - self.mean) / self.std, -CLIP), CLIP)
        return [value, *[missing] * self.flags_missing]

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
        self._logged += Moments.of(_signed_log(values))

    def merge(self, later: "NumberSummary") -> None:
        self._rows += later._rows
        self._plain, self._logged = self._plain + later._plain, self._logged + later._logged

    def scaler(self, transform: str) -> NumberScaler:
        if transform == "auto":
            sample = np.concatenate(self.sample)
            skew = _skew(sample)
            transform = (
                "log" if skew > 2 and _skew(_signed_log(sample)) < 0.95 * skew else "standard"
            )
        moments = self._logged if transform == "log" else self._plain
        return NumberScaler(transform, moments.mean, moments.std, moments.count < self._rows)


def _skew(values: np.ndarray) -> float:
    if not len(values) or not values.std():
        return 0.0
    standard = (values - values.mean()) / values.std()
    return abs(float(np.mean(standard * standard * standard)))


class Number(DenseKind):
    """One dense input."""

    name, reads, scaler = "number", "number", NumberScaler

    def fit(self, summary: NumberSummary) -> NumberScaler:
        return summary.scaler(self.spec.transform)

    def details(self, scaler: NumberScaler) -> str:
        return {"standard": "standardised", "log": "log-scaled", "none": "as it is"}[
            scaler.transform
        ]
