"""Causal attention over sequences that lie end to end, with no padding between them.

A block of events is compared with itself and with the few blocks before it in which one of its
sequences can begin. So all products are dense, and the work follows the number of events.
"""

import torch
from torch import Tensor, nn

from recsys.batch import SequenceBatch
from recsys.features import BLOCK, GAP_BUCKET_SIZE, GAP_BUCKETS
from recsys.kernels.triton.trial import suits_triton, tried
from recsys.models.layers.indexing import take_rows

_WIDEST_HEAD = 128
"""Of the GPU's kernel, whose blocks must fit in shared memory."""


def gap_buckets(seconds: Tensor) -> Tensor:
    """HSTU's buckets of a time between two events, and a last one for NaN."""
    buckets = (seconds.clamp(min=1).log() / GAP_BUCKET_SIZE).floor().clamp(max=GAP_BUCKETS - 2)
    return torch.where(seconds == seconds, buckets, GAP_BUCKETS - 1).long()


def blocks_behind(longest: int) -> int:
    """How far back an event's sequence can begin."""
    return -(-(longest - 1) // BLOCK)


class RelativeBias(nn.Module):
    """A learned term for each distance in events, and for each bucket of the time between."""

    def __init__(self, max_length: int, timed: bool) -> None:
        super().__init__()
        self.distances = nn.Parameter(torch.zeros(max_length))
        self.gaps = nn.Parameter(torch.zeros(GAP_BUCKETS)) if timed else None


class Band:
    """The pairs of an event and an earlier one of its sequence, which all layers share."""

    def __init__(self, past: SequenceBatch) -> None:
        self._past = past
        self._pairs: _Pairs | None = None

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: RelativeBias,
        heads: int,
        softmax: bool,
    ) -> Tensor:
        """[events, width]: `values`, weighted by a softmax of scaled logits, or by their SiLU."""
        inputs = queries, keys, values, bias.distances, bias.gaps, self._past, heads, softmax
        fits = values.shape[1] <= _WIDEST_HEAD * heads and self._past.longest <= len(bias.distances)
        if suits_triton(queries) and fits:
            from recsys.kernels.triton.attention import attention

            form = values.shape[1], heads, softmax, bias.gaps is None
            return tried(attention, self._with_tensors, form, *inputs)
        return self._with_tensors(*inputs)

    def _with_tensors(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        distances: Tensor,
        gaps: Tensor | None,
        past: SequenceBatch,
        heads: int,
        softmax: bool,
    ) -> Tensor:
        if self._pairs is None:
            self._pairs = _Pairs(past, timed=gaps is not None)
        pairs, head = self._pairs, values.shape[1] // heads
        queries = (queries * head**-0.5 if softmax else queries).reshape(-1, BLOCK, heads, head)
        logits = queries.transpose(1, 2) @ pairs.of_keys(keys, heads).transpose(2, 3)
        bias = _taken(distances, pairs.distances.clamp(0, len(distances) - 1))
        logits = logits + (bias if gaps is None else bias + _taken(gaps, pairs.gaps))
        if softmax:
            weights = torch.where(pairs.visible, logits, -torch.inf).softmax(dim=3)
        else:
            weights = nn.functional.silu(logits) * pairs.visible
        mixed = weights @ pairs.of_keys(values, heads)
        return mixed.transpose(1, 2).reshape(-1, values.shape[1])


class _Pairs:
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
        if timed:
            earlier = past.times.index_select(0, self._blocks).view(-1, 1, 1, self._keys)
            self.gaps = gap_buckets(past.times[:, None, :, None] - earlier)
            """The bucket of the time between the two."""

    def of_keys(self, x: Tensor, heads: int) -> Tensor:
        found = take_rows(x.reshape(-1, BLOCK, x.shape[1]), self._blocks)
        return found.view(-1, self._keys, heads, x.shape[1] // heads).transpose(1, 2)


def _taken(values: Tensor, places: Tensor) -> Tensor:
    return take_rows(values, places.flatten()).view(places.shape)
