"""Causal attention over sequences that lie end to end, with no padding between them.

A block of events is compared with itself and with the few blocks before it in which one of its
sequences can begin. So all products are dense, and the work follows the number of events.
"""

import torch
from torch import Tensor, nn

from recsys.batch import SequenceBatch
from recsys.features import BLOCK
from recsys.models.layers.indexing import take_rows

GAP_BUCKETS = 130


def gap_buckets(seconds: Tensor) -> Tensor:
    """HSTU's buckets of a time between two events, and a last one for NaN."""
    buckets = (seconds.clamp(min=1).log() / 0.301).floor().clamp(max=GAP_BUCKETS - 2)
    return torch.where(seconds == seconds, buckets, GAP_BUCKETS - 1).long()


def blocks_behind(longest: int) -> int:
    """How far back an event's sequence can begin."""
    return -(-(longest - 1) // BLOCK)


class Band:
    """Each event's keys: [blocks, heads, BLOCK, keys] is the shape of anything said of a pair."""

    def __init__(self, past: SequenceBatch, timed: bool) -> None:
        behind, device = blocks_behind(past.longest), past.places.device
        steps = torch.arange(-behind, 1, device=device)
        blocks = torch.arange(len(past.places), device=device)
        self._blocks = (blocks.unsqueeze(1) + steps).clamp(min=0).flatten()
        keys = torch.arange(-behind * BLOCK, BLOCK, device=device)
        self._keys = len(keys)
        self.distances = torch.arange(BLOCK, device=device).unsqueeze(1) - keys
        """[BLOCK, keys]: by how many events the key comes first."""
        self.visible = (self.distances >= 0) & (self.distances <= past.positions[:, None, :, None])
        self.gaps = self._gaps(past.times) if timed else None
        """The bucket of the time between the two."""

    def _gaps(self, times: Tensor) -> Tensor:
        earlier = times.index_select(0, self._blocks).view(-1, 1, 1, self._keys)
        return gap_buckets(times[:, None, :, None] - earlier)

    def products(self, queries: Tensor, keys: Tensor, heads: int) -> Tensor:
        """Of two [events, width]."""
        queries = queries.reshape(-1, BLOCK, heads, queries.shape[1] // heads).transpose(1, 2)
        return queries @ self._of_keys(keys, heads).transpose(2, 3)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """[events, width]: the weighted sums of `values`."""
        mixed = weights @ self._of_keys(values, weights.shape[1])
        return mixed.transpose(1, 2).reshape(-1, values.shape[1])

    def _of_keys(self, x: Tensor, heads: int) -> Tensor:
        found = take_rows(x.reshape(-1, BLOCK, x.shape[1]), self._blocks)
        return found.view(-1, self._keys, heads, x.shape[1] // heads).transpose(1, 2)


class RelativeBias(nn.Module):
    """A learned term for each distance in events, and for each bucket of the time between."""

    def __init__(self, max_length: int, timed: bool) -> None:
        super().__init__()
        self.distances = nn.Parameter(torch.zeros(max_length))
        self.gaps = nn.Parameter(torch.zeros(GAP_BUCKETS)) if timed else None

    def forward(self, band: Band) -> Tensor:
        bias = _taken(self.distances, band.distances.clamp(0, len(self.distances) - 1))
        if self.gaps is None or band.gaps is None:
            return bias
        return bias + _taken(self.gaps, band.gaps)


def _taken(values: Tensor, places: Tensor) -> Tensor:
    return take_rows(values, places.flatten()).view(places.shape)
