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

    @classmethod
    def of(
        cls, lengths: np.ndarray, places: np.ndarray, times: np.ndarray, last: np.ndarray
    ) -> InBlocks:
        """There is always a block. The last is filled up with sequences of one event."""

        def cut(values: np.ndarray, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.zeros(max(1, -(-len(values) // BLOCK)) * BLOCK, dtype)
            whole[: len(values)] = values
            return whole.reshape(-1, BLOCK)

        positions = cut(ranges(np.zeros_like(lengths), lengths), np.int64)
        return cls(cut(places, np.int64), positions, cut(times, np.float64), last.astype(np.int64))

    def as_tensors(self, items: Batch | None = None, offset: int = 0) -> SequenceBatch:
        import torch

        from recsys.batch import SequenceBatch

        places, positions, times, last = map(torch.from_numpy, self)
        return SequenceBatch(
            places, positions, times, last, int(self.positions.max()) + 1, items, offset
        )
