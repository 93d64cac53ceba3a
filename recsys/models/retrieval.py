"""Exact search for each user's best items under a retrieval model.

Of items with equal scores, the one that stands earlier in the catalog comes first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch
from recsys.errors import UserError
from recsys.models.top_items import SCORES_AT_ONCE, top_items

_ROWS_ON_A_RANK = 1024


class Items(Protocol):
    """All items of a catalog, in batches."""

    def __len__(self) -> int: ...

    def batches(self, batch_size: int, rank: int, world_size: int) -> Iterator[Batch]: ...


class Users(Protocol):
    """A catalog's users in batches, and the items that each has had."""

    def batches(
        self, batch_size: int, rank: int, world_size: int, only: np.ndarray
    ) -> Iterator[Batch]: ...

    def items_of_users(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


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
    users: Users,
    chosen: np.ndarray,
    items: Items,
    k: int,
    device: torch.device,
    allowed: np.ndarray | None = None,
) -> Iterator[BestItems]:
    """Rank all items for this rank's share of the `chosen` users, leaving out those they had.

    With `allowed`, which is bool [items], only those are ranked.
    Every rank holds all item vectors. A large `k` takes fewer users at a time, not more memory.
    All ranks must call, inside `evaluating`, and iterate to the end.
    """
    catalog = item_vectors(module, items, device)
    if allowed is not None:
        among = torch.tensor(np.append(np.flatnonzero(allowed), -1), device=device)
        catalog, places = catalog[among[:-1]], np.cumsum(allowed) - 1
    k, ranks = min(k, len(catalog)), distributed.world_size()
    size = min(_ROWS_ON_A_RANK, max(1, SCORES_AT_ONCE // max(k, 1)))
    for index, batch in enumerate(users.batches(size * ranks, distributed.rank(), ranks, chosen)):
        vectors = vectors_of(module, batch, "user", device)[batch.mask.to(device)]
        mine = chosen[index * size * ranks + batch.offset :][: len(vectors)]
        offsets, met = users.items_of_users(mine)
        rows = np.repeat(np.arange(len(mine)), np.diff(offsets))
        left_out = torch.tensor(np.stack([rows, met]), device=device)
        if allowed is None:
            scores, best = top_items(vectors, catalog, left_out, k)
        else:
            pairs = torch.tensor(np.stack([rows, places[met]])[:, allowed[met]], device=device)
            scores, best = top_items(vectors, catalog, pairs, k)
            best = among[best]
        yield BestItems(torch.tensor(mine, device=device), best, scores, left_out)


def most_popular(found: BestItems, items: int) -> Tensor:
    """In place of `found.items`, the first unseen ones: the catalog runs by falling count."""
    (rows, seen), (users, k) = found.left_out.contiguous(), found.items.shape
    # The pairs are sorted, so this many unseen items stand before each seen one.
    unseen = seen - (torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows))
    skipped = rows.new_zeros(users, k + 1)
    skipped.index_put_((rows, unseen.clamp(max=k)), torch.ones_like(rows), accumulate=True)
    popular = torch.arange(k, device=rows.device) + skipped.cumsum(1)[:, :k]
    return popular.masked_fill(popular >= items, -1)


def item_vectors(module: nn.Module, items: Items, device: torch.device) -> Tensor:
    """All items' vectors, on every rank. All ranks must call."""
    catalog, ranks = torch.empty(0, device=device), distributed.world_size()
    # Batches of one shape on any number of ranks, so that they meet the same kernels.
    size = _ROWS_ON_A_RANK * ranks
    for index, batch in enumerate(items.batches(size, distributed.rank(), ranks)):
        vectors = distributed.gather_rows(vectors_of(module, batch, "item", device))
        if index == 0:
            catalog = vectors.new_empty(len(items), vectors.shape[1])
        catalog[index * size :][:size] = vectors[: batch.total_rows]
    return catalog


def vectors_of(module: nn.Module, batch: Batch, role: str, device: torch.device) -> Tensor:
    """The `user` or `item` vectors of a batch, if they are finite. All ranks must call."""
    batch = batch.to(device)
    vectors = module(batch)[:, int(role == "item")]
    if distributed.sum_over_ranks((~vectors[batch.mask].isfinite()).sum()):
        raise UserError(
            f"The model's {role} vectors are not finite, so items can't be ranked. Start a new run "
            "with a lower optimizer.lr or dense_optimizer.lr."
        )
    return vectors
