"""Dropout whose mask depends on the step and the row's place in the global batch."""

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require
from recsys.kernels.random import dropout_factors
from recsys.seeding import random_bits

_LEVELS = 2**16


class Dropout(nn.Module):
    """Zero each element of [B, ...] with probability `rate`, rounded down to 1/65536."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        require(0 <= rate < 1, "dropout", rate, "must be at least 0 and below 1")
        self.dropped_levels = int(rate * _LEVELS)
        # Drawn like a weight, so it differs between layers and is equal on all ranks.
        self.salt = int(torch.randint(2**62, ())) if self.dropped_levels else 0

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not (self.training and self.dropped_levels):
            return x
        return x * self.factors(x, batch)

    @property
    def kept_factor(self) -> float:
        return _LEVELS / (_LEVELS - self.dropped_levels)

    def factors(self, x: Tensor, batch: Batch) -> Tensor:
        """Shaped like `x`: 0 where a unit is dropped, and `kept_factor` elsewhere."""
        rows, width = len(x), x.shape[1:].numel()
        draws = -(-width // 4)  # One 64-bit draw decides four elements.
        key, first = batch.key ^ self.salt, batch.offset * draws
        least = self.dropped_levels - _LEVELS // 2
        factor = self.kept_factor
        if x.is_cpu and x.dtype == torch.float32:
            factors = dropout_factors(key, first, rows * draws, least, factor)
        else:
            positions = torch.arange(first, first + rows * draws, device=x.device)
            factors = (random_bits(key, positions).view(torch.int16) >= least).to(x.dtype) * factor
        return factors.view(rows, 4 * draws)[:, :width].view(x.shape)
