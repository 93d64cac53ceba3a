"""How a table grows, and the layout of its map, which follows from that alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from recsys.data.declarations import MAX_TABLE_ROWS
from recsys.errors import require

Evict = Literal["lru", "lfu"]

_MOST_COUNT = 4095
"""Above this, a waiting id's count would leave too few bits to tell it from others."""
WAYS = 16
"""The waiting ids in one bucket, which is a cache line."""
STEP_BITS = 40
"""A row's `use` is its count of lookups, shifted by this, plus the last step that looked it up."""
MOST_COUNTED = 2**23 - 1
PARTITION_SHIFT = 58

_ROWS_IN_A_PARTITION, _MOST_PARTITIONS = 2**16, 64
_FEWEST_WAITING = 2**16


@dataclass(frozen=True)
class Growth:
    """The rows after row 0 are cut into partitions. A key's top bits say which one is its own.

    Each decides for itself, so it doesn't matter which rank holds it.
    """

    capacity: int
    admit_after: int = 1
    evict: Evict = "lru"

    def __post_init__(self) -> None:
        problem = f"must be from 2 to {MAX_TABLE_ROWS}: row 0 is for ids that have no row."
        require(2 <= self.capacity <= MAX_TABLE_ROWS, "capacity", self.capacity, problem)
        problem = f"must be from 1 to {_MOST_COUNT}."
        require(1 <= self.admit_after <= _MOST_COUNT, "admit_after", self.admit_after, problem)

    @property
    def partitions(self) -> int:
        """A power of two."""
        whole = max(1, self.capacity // _ROWS_IN_A_PARTITION)
        return min(_MOST_PARTITIONS, 1 << whole.bit_length() - 1)

    @property
    def buckets(self) -> int:
        """In each partition: room for one and a half waiting ids a row."""
        waiting = max(_FEWEST_WAITING, 3 * self.capacity // 2)
        return waiting // WAYS // self.partitions if self.admit_after > 1 else 1

    def rows_of(self, partition: int) -> range:
        first, stop = (
            (self.capacity - 1) * it // self.partitions for it in (partition, partition + 1)
        )
        return range(1 + first, 1 + stop)

    def partition_of(self, keys: np.ndarray) -> np.ndarray:
        return keys >> PARTITION_SHIFT & self.partitions - 1
