"""Embeddings of numbers."""

import torch
from torch import Tensor, nn

from recsys.models.layers.indexing import take_rows

_SPAN = 10.0
"""Standard deviations on each side, which is where the encoder clips."""
_MOST_PIECES, _FEWEST_PIECES, _ALL_PIECES = 512, 32, 1 << 14
_SCALE = 0.3


class PiecewiseLinear(nn.Module):
    """[B, count] -> [B, count, width]: a learned curve of each standardised number.

    Gorishniy et al., "On Embeddings for Numerical Features in Tabular Deep Learning" (2022), on an
    even grid. The weights are the pieces' rises, so a step moves all values beyond a point
    together, as a tree's split does. The more numbers there are, the fewer pieces each has.
    """

    starts: Tensor

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.middle = min(max(_ALL_PIECES // count, _FEWEST_PIECES), _MOST_PIECES) // 2
        self.rises = nn.Parameter(torch.randn(count, 2 * self.middle, width) * 0.002)
        self.register_buffer("starts", torch.arange(count) * 2 * self.middle, persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        place = ((numbers / _SPAN + 1) * self.middle).clamp(0, 2 * self.middle)
        piece = place.detach().floor().clamp(max=2 * self.middle - 1)
        heights = self._sums_before()
        heights = heights - heights[:, self.middle : self.middle + 1]
        rows = (piece.long() + self.starts).flatten()
        height, rise = (take_rows(it.flatten(0, 1), rows) for it in (heights, self.rises))
        curve = (height + rise * (place - piece).reshape(-1, 1)) * _SCALE
        return curve.view(-1, len(self.rises), self.rises.shape[2])

    def _sums_before(self) -> Tensor:
        """Of each piece's earlier rises. On CUDA, `cumsum` promises no order of summing."""
        if not self.rises.is_cuda:
            return self.rises.cumsum(1) - self.rises
        rises = self.rises.double()  # Which neither TF32 nor autocast rounds.
        return (rises.new_ones(2 * self.middle, 2 * self.middle).tril(-1) @ rises).float()
