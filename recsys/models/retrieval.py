"""Exact search for each user's best items under a retrieval model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from recsys import comm
from recsys.batch import Batch

SEARCH_BATCH = 1024
_SCORES_AT_ONCE = 2**24


@dataclass
class BestItems:
    """The results for this rank's users of one batch."""

    users: Tensor
    """[U] positions in the catalog of users."""
    items: Tensor
    """[U, k] positions in the catalog of items, best first; -1 where too few are left."""
    scores: Tensor
    """[U, k]."""
    left_out: Tensor
    """[2, pairs]: the seen pairs, as a position in `users` and one in the catalog of items."""


def search(
    module: nn.Module,
    users: Iterable[Batch],
    items: Iterable[Batch],
    seen: tuple[np.ndarray, np.ndarray],
    k: int,
    device: torch.device,
) -> Iterator[BestItems]:
    """Rank all items for this rank's users, leaving out `seen` (offsets by user, and items).

    The batches are this rank's slices of the two catalogs. Every rank holds all item vectors.
    All ranks must call, inside `evaluating`, and iterate to the end.
    """
    catalog = torch.cat(
        [comm.gather_rows(module(batch.to(device))[:, 1])[: batch.total_rows] for batch in items]
    )
    start = 0
    for batch in users:
        vectors = module(batch.to(device))[:, 0][batch.mask.to(device)]
        first, last = start + batch.offset, start + batch.offset + len(vectors)
        start += batch.total_rows
        offsets = seen[0][min(first, start) : min(last, start) + 1]
        rows = np.repeat(np.arange(len(vectors)), np.diff(offsets))
        left_out = torch.tensor(np.stack([rows, seen[1][offsets[0] : offsets[-1]]]), device=device)
        scores, best = _best(vectors, catalog, left_out, k)
        yield BestItems(torch.arange(first, last, device=device), best, scores, left_out)


def _best(vectors: Tensor, catalog: Tensor, left_out: Tensor, k: int) -> tuple[Tensor, Tensor]:
    seen_rows, seen_items = left_out
    scores, items = vectors[:, :0], seen_items.new_zeros(len(vectors), 0)
    step = _SCORES_AT_ONCE // max(len(vectors), 1)
    for start in range(0, len(catalog), step):
        block = vectors @ catalog[start : start + step].T
        here = (seen_items >= start) & (seen_items < start + step)
        block[seen_rows[here], seen_items[here] - start] = -torch.inf
        top = block.topk(min(k, block.shape[1]))
        scores = torch.cat([scores, top.values], dim=1)
        scores, kept = scores.topk(min(k, scores.shape[1]))
        items = torch.cat([items, top.indices + start], dim=1).gather(1, kept)
    return scores, items.masked_fill(~scores.isfinite(), -1)
