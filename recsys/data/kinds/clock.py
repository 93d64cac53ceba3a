"""`kind: hour` and `kind: weekday`. Times with a zone count in UTC."""

from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.arrays import flags
from recsys.data.kinds.base import BinnedKind

_HOUR = 3600 * 10**6


class _Clock(BinnedKind):
    reads = "time"

    def of(self, moments: Any) -> Any:
        """The bin, from 0, of one time in microseconds or of an array of them."""
        raise NotImplementedError

    def rows(self, values: pa.Array, edges: np.ndarray) -> np.ndarray:
        return np.where(flags(values.is_valid()), 1 + self.of(values.fill_null(0).to_numpy()), 0)

    def few_rows(self, values: list[Any], edges: np.ndarray) -> list[int]:
        return [0 if it is None else 1 + self.of(it) for it in values]


class Hour(_Clock):
    """A row for the hour of the day."""

    name, words = "hour", "hour of the day"

    def of(self, moments: Any) -> Any:
        return moments // _HOUR % 24

    def bin_names(self, edges: list[float]) -> list[str]:
        return [f"{hour:02d}:00" for hour in range(24)]


class Weekday(_Clock):
    """A row for the day of the week."""

    name, words = "weekday", "day of the week"

    def of(self, moments: Any) -> Any:
        return (moments // (24 * _HOUR) + 3) % 7  # 1970 began on a Thursday.

    def bin_names(self, edges: list[float]) -> list[str]:
        return ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
