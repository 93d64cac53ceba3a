"""Exact search for each user's best items under a retrieval model, with the items sharded.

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


@dataclass(frozen=True)
class ItemShard:
    """The vectors of this rank's items. The ranks take blocks of the catalog in turn."""

    vectors: Tensor
    positions: np.ndarray
    """In the catalog, ascending."""

    @classmethod
    def of(
        cls,
        module: nn.Module,
        items: Items,
        device: torch.device,
        allowed: np.ndarray | None = None,
    ) -> "ItemShard":
        """Of all items, or of the `allowed` ones, given as bool [items]. All ranks must call."""
        size, ranks = _ROWS_ON_A_RANK, distributed.world_size()
        starts = np.arange(size * distributed.rank(), len(items), size * ranks)
        positions = (starts[:, None] + np.arange(size)).ravel()
        positions = positions[: positions.searchsorted(len(items))]
        positions = positions if allowed is None else positions[allowed[positions]]
        kept, rows = torch.empty(0), torch.tensor(positions % size, device=device)
        for start, vectors in _item_batches(module, items, device):
            kept = kept if start else vectors.new_empty(len(positions), vectors.shape[1])
            here = slice(*positions.searchsorted([start, start + size * ranks]))
            kept[here] = vectors[rows[here]]
        return cls(kept, positions)

    def pairs(self, rows: np.ndarray, items: np.ndarray) -> Tensor:
        """[2, pairs]: those whose item is here, with its row in `vectors`."""
        own = positions_in(self.positions, items)
        return torch.tensor(np.stack([rows, own])[:, own >= 0], device=self.vectors.device)


def positions_in(ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value stands among distinct ones, or -1."""
    if not len(ascending):
        return np.full(len(values), -1)
    places = ascending.searchsorted(values)
    return np.where(ascending.take(places, mode="clip") == values, places, -1)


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

    With `allowed`, which is bool [items], only those are ranked. Each rank searches its shard for
    all users, and merges the shards' lists for its own. A large `k` takes fewer users at a time.
    All ranks must call, inside `evaluating`, and iterate to the end.
    """
    shard, ranks = ItemShard.of(module, items, device, allowed), distributed.world_size()
    counts = distributed.gather_objects(len(shard.positions))
    k, from_each = min(k, sum(counts)), max(1, min(k, max(counts)))
    among = torch.tensor(np.append(shard.positions, -1), device=device)
    size, done = min(_ROWS_ON_A_RANK, max(1, SCORES_AT_ONCE // (from_each * ranks))), 0
    for batch in users.batches(_ROWS_ON_A_RANK * ranks, distributed.rank(), ranks, chosen):
        for vectors in user_vectors(module, batch, device).split(size):
            some, done = chosen[done : done + len(vectors)], done + len(vectors)
            pairs = shard.pairs(*_seen(users, some))
            scores, best = top_items(vectors, shard.vectors, pairs, from_each)
            mine = slice(*((distributed.rank() + it) * len(some) // ranks for it in (0, 1)))
            scores, best = _merged(scores, among[best], mine)
            left_out = torch.tensor(np.stack(_seen(users, some[mine])), device=device)
            who = torch.tensor(some[mine], device=device)
            yield BestItems(who, best[:, :k], scores[:, :k], left_out)


def _seen(users: Users, some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    offsets, items = users.items_of_users(some)
    return np.arange(len(some)).repeat(np.diff(offsets)), items


def _merged(scores: Tensor, best: Tensor, mine: slice) -> tuple[Tensor, Tensor]:
    """For some of the users, all ranks' [U, k] lists as one."""
    if distributed.world_size() == 1:
        return scores, best
    scores, best = (
        distributed.gather_rows(it[None])[:, mine].transpose(0, 1).flatten(1)
        for it in (scores, best)
    )
    best, order = best.sort(dim=1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores, best.gather(1, order)


def most_popular(found: BestItems, items: int) -> Tensor:
    """In place of `found.items`, the first unseen ones: the catalog runs by falling count."""
    (rows, seen), (users, k) = found.left_out.contiguous(), found.items.shape
    # The pairs are sorted, so this many unseen items stand before each seen one.
    unseen = seen - (torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows))
    skipped = rows.new_zeros(users, k + 1)
    skipped.index_put_((rows, unseen.clamp(max=k)), torch.ones_like(rows), accumulate=True)
    popular = torch.arange(k, device=rows.device) + skipped.cumsum(1)[:, :k]
    return popular.masked_fill(popular >= items, -1)


def item_vectors(module: nn.Module, items: Items, device: torch.device) -> np.ndarray:
    """All items' vectors, whole on every rank, for a recommender. All ranks must call."""
    catalog = torch.empty(0)
    for start, own in _item_batches(module, items, device):
        vectors = distributed.gather_rows(own)[: len(items) - start]
        catalog = catalog if start else vectors.new_empty(len(items), vectors.shape[1])
        catalog[start : start + len(vectors)] = vectors
    return catalog.float().cpu().numpy()


def user_vectors(module: nn.Module, batch: Batch, device: torch.device) -> Tensor:
    """Those of the global batch's rows, if they are finite. All ranks must call."""
    vectors = distributed.gather_rows(module(batch.uploaded(device))[:, 0])[: batch.total_rows]
    _require_none((~vectors.isfinite()).sum(), "user")
    return vectors


def _item_batches(
    module: nn.Module, items: Items, device: torch.device
) -> Iterator[tuple[int, Tensor]]:
    """Where each global batch starts, and this rank's vectors of it, with the padding's."""
    faults, ranks = torch.zeros((), dtype=torch.int64, device=device), distributed.world_size()
    # Batches of one shape on any number of ranks, so that they meet the same kernels.
    size = _ROWS_ON_A_RANK * ranks
    for index, batch in enumerate(items.batches(size, distributed.rank(), ranks)):
        vectors = module(batch.uploaded(device))[:, 1]
        faults += (~vectors[: max(batch.total_rows - batch.offset, 0)].isfinite()).sum()
        yield index * size, vectors
    _require_none(distributed.sum_over_ranks(faults), "item")


def _require_none(faults: Tensor, role: str) -> None:
    if faults:
        raise UserError(
            f"The model's {role} vectors are not finite, so items can't be ranked. Start a new run "
            "with a lower optimizer.lr or dense_optimizer.lr."
        )
