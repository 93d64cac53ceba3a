"""Sequences of any lengths, laid end to end in blocks of one size."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from recsys.data.arrays import ranges
from recsys.features import BLOCK

if TYPE_CHECKING:
    from recsys.batch import Batch, SequenceBatch


class InBlocks(NamedTuple):
    """The arrays of a `SequenceBatch`, which describes them."""

    places: np.ndarray
    positions: np.ndarray
    times: np.ndarray
    last: np.ndarray
    waits: np.ndarray

    @classmethod
    def of(
        cls,
        lengths: np.ndarray,
        places: np.ndarray,
        times: np.ndarray,
        last: np.ndarray,
        now: np.ndarray | float = np.nan,
    ) -> InBlocks:
        """There is always a block. The last is filled up with sequences of one event.

        `now` has, for each event, the time of the request that its sequence leads up to, or NaN.
        """

        def cut(values: np.ndarray, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.zeros(max(1, -(-len(values) // BLOCK)) * BLOCK, dtype)
            whole[: len(values)] = values
            return whole.reshape(-1, BLOCK)

        positions = ranges(np.zeros_like(lengths), lengths)
        is_followed = (positions + 1 < lengths.repeat(lengths)) & ~np.isnan(now)
        waits = cut(np.where(is_followed, np.append(times[1:], times[:1]), now) - times, np.float64)
        places, positions = cut(places, np.int64), cut(positions, np.int64)
        return cls(places, positions, cut(times, np.float64), last.astype(np.int64), waits)

    def as_tensors(self, items: Batch | None = None, offset: int = 0) -> SequenceBatch:
        import torch

        from recsys.batch import SequenceBatch

        places, positions, times, last, waits = map(torch.from_numpy, self)
        longest = int(self.positions.max()) + 1
        return SequenceBatch(places, positions, times, last, waits, longest, items, offset)
