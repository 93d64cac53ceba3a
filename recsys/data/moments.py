"""Means and spreads that add up over chunks."""

from dataclasses import dataclass

import numpy as np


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
