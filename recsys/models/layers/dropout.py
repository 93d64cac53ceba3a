"""Dropout whose mask depends on the step and the row's place in the global batch."""

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require
from recsys.kernels.random import dropout_factors
from recsys.kernels.triton.trial import suits_triton, tried
from recsys.models.layers.indexing import is_compiled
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
        if suits_triton(x):
            return _by_kernel(x, _mask(batch.key ^ self.salt, batch.offset, self.dropped_levels))
        return x * self.factors(x, batch)

    @property
    def kept_factor(self) -> float:
        return _mask(0, 0, self.dropped_levels)[-1]

    def factors(self, x: Tensor, batch: Batch) -> Tensor:
        """Shaped like `x`: 0 where a unit is dropped, and `kept_factor` elsewhere."""
        if not is_compiled():
            return _factors(x, *_mask(batch.key ^ self.salt, batch.offset, self.dropped_levels))
        # A compiled step has these on the host as tensors, so that it is not compiled for each.
        place = torch.as_tensor(batch.key), torch.as_tensor(batch.offset)
        return _opaque_factors(x.new_empty(x.shape), *place, self.salt, self.dropped_levels)


def _mask(key: int, offset: int, dropped_levels: int) -> tuple[int, int, int, float]:
    """A unit is kept, times the last of these, if its 16 signed bits reach the one before."""
    return key, offset, dropped_levels - _LEVELS // 2, _LEVELS / (_LEVELS - dropped_levels)


def _by_kernel(x: Tensor, mask: tuple[int, int, int, float]) -> Tensor:
    from recsys.kernels.triton.dropout import dropout

    return tried(dropout, _dropped, x.shape[1:], x, *mask)


def _dropped(x: Tensor, key: int, offset: int, least: int, factor: float) -> Tensor:
    return x * _factors(x, key, offset, least, factor)


def _factors(x: Tensor, key: int, offset: int, least: int, factor: float) -> Tensor:
    rows, width = len(x), x.shape[1:].numel()
    draws = -(-width // 4)  # One 64-bit draw decides four elements.
    if x.is_cpu and x.dtype == torch.float32:
        factors = dropout_factors(key, offset * draws, rows * draws, least, factor)
    else:
        positions = torch.arange(offset * draws, (offset + rows) * draws, device=x.device)
        factors = (random_bits(key, positions).view(torch.int16) >= least).to(x.dtype) * factor
    return factors.view(rows, 4 * draws)[:, :width].view(x.shape)


@torch.library.custom_op("recsys::dropout_factors", mutates_args=())
def _opaque_factors(like: Tensor, key: Tensor, offset: Tensor, salt: int, levels: int) -> Tensor:
    """The compiler's integers must not overflow, and the generator's do."""
    mask = _mask(int(key) ^ salt, int(offset), levels)
    if suits_triton(like):
        return _by_kernel(like.new_ones(like.shape), mask)
    return _factors(like, *mask).contiguous()


_opaque_factors.register_fake(lambda like, *_: like.new_empty(like.shape))
