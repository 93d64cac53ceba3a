"""A lookup's input, free of TorchRec."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from recsys.errors import UserError


@dataclass(frozen=True)
class Bags:
    """`batch_size` bags for each feature, feature after feature, as in a `KeyedJaggedTensor`."""

    ids: Tensor
    """[ids] int64 rows of the shard."""
    offsets: Tensor
    """[features * batch_size + 1] int64: where each bag starts in `ids`."""
    starts: list[int]
    """[features + 1]: where each feature starts in `ids`, known without asking the device."""
    weights: Tensor | None = None
    """[ids] float32."""
    checked: bool = False
    """Whether the ids and lengths are known to be in range, which spares a wait for a GPU."""
    uses: Any = None
    """What `Backend.sort` found."""

    def check_starts(self) -> None:
        """What the host can tell of the lengths without asking the device."""
        if self.starts != sorted(self.starts) or self.starts[-1] != len(self.ids):
            raise bad_lengths()

    @classmethod
    def from_lengths(cls, ids: Tensor, lengths: Tensor, weights: Tensor | None = None) -> "Bags":
        """`lengths` is [features, batch_size]."""
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        return cls(ids, offsets, [0, *accumulate(lengths.sum(1).tolist())], weights)

    @property
    def batch_size(self) -> int:
        return (len(self.offsets) - 1) // (len(self.starts) - 1)

    def features(self, first: int, stop: int) -> "Bags":
        if (first, stop) == (0, len(self.starts) - 1):
            return self
        low, high = self.starts[first], self.starts[stop]
        return Bags(
            self.ids[low:high],
            self.offsets[first * self.batch_size : stop * self.batch_size + 1] - low,
            [start - low for start in self.starts[first : stop + 1]],
            None if self.weights is None else self.weights[low:high],
            self.checked,
        )


def bad_lengths() -> UserError:
    """The error for bags whose lengths don't fit their ids."""
    return UserError("The bags' lengths are negative, or don't add up to the number of ids.")
