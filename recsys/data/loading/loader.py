"""Batches as a function of the seed and the step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from recsys.data.encoder.rows import Rows, check_slice
from recsys.data.prefetch import ahead
from recsys.data.shuffle import fractions, shuffled_rows
from recsys.errors import require
from recsys.seeding import derive_key

if TYPE_CHECKING:
    from recsys.batch import Batch

_ALL = slice(None)


@dataclass(frozen=True)
class Loader:
    """One rank's view of one split. Each epoch holds every row once, on any number of ranks."""

    data: Rows
    batch_size: int
    """Global."""
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    shuffle: bool = False
    unknown_keys: Sequence[int] = ()
    """The keys, by position, whose out-of-vocabulary row needs `unknown_rate` to be trained."""
    unknown_rate: float = 0.0
    oldest_first: bool = False
    """Whether a loader that would `shuffle` takes the rows in order of time instead."""
    time_order: np.ndarray | None = None
    """That order, unless the rows lie in it."""

    def __post_init__(self) -> None:
        check_slice(self.batch_size, self.rank, self.world_size)

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Steps `start` to `stop`, by default to the end of the epoch, made in the background."""
        if stop is None:
            stop = (start // len(self) + 1) * len(self) if self.rows else start
        return ahead(map(self.batch, range(start, stop)), depth=2)

    def batch(self, step: int) -> Batch:
        """Steps count from 0 and run on over epochs."""
        key, size = derive_key(self.seed, "step", step), -(-self.batch_size // self.world_size)
        if self.data.needs_global_batch:
            rows = self._rows_of(step)
            forget = self._forgotten(step, len(rows)) if self.shuffle else None
            return self.data.batch(rows, self.batch_size, self.rank, self.world_size, key, forget)
        offset = self.rank * size
        rows, total = self._rows_of(step, slice(offset, offset + size)), len(self._places(step))
        forget = self._forgotten(step, len(rows), offset) if self.shuffle else None
        batch = self.data.batch(rows, size, 0, 1, key, forget)
        return replace(batch, total_rows=total, total_weight=float(total), offset=offset)

    def _places(self, step: int) -> range:
        """A step's stretch of its epoch's order."""
        require(step >= 0 and self.rows > 0, "step", step, "the split has no such batch")
        return range(self.rows)[step % self.steps_per_epoch * self.batch_size :][: self.batch_size]

    def _rows_of(self, step: int, part: slice = _ALL) -> np.ndarray:
        places = self._places(step)[part]
        start, stop, epoch = places.start, places.stop, step // self.steps_per_epoch
        if self.oldest_first and self.time_order is not None:
            return self.time_order[start:stop]
        if self.shuffle and not self.oldest_first and places:
            return shuffled_rows(derive_key(self.seed, "order", epoch), start, stop, self.rows)
        return np.arange(start, stop)

    def _forgotten(self, step: int, rows: int, first: int = 0) -> np.ndarray | None:
        return forgotten(self.unknown_keys, self.unknown_rate, self.seed, step, rows, first)


def forgotten(
    keys: Sequence[int], rate: float, seed: int, step: int, rows: int, first: int = 0
) -> np.ndarray | None:
    """For a global batch's rows from `first`: the key that shows row 0 instead, or -1."""
    if not keys or not rate:
        return None
    # One draw a row serves all keys: each owns a stretch of [0, 1).
    draws = fractions(derive_key(seed, "unknown", step), rows, first)
    stretch = np.minimum(draws / min(rate, 0.5 / len(keys)), len(keys)).astype(np.int64)
    return np.array([*keys, -1])[stretch]
