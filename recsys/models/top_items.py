"""The items whose vectors have the largest dot products with a user's, with one rule for ties."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**22


def top_items(users: Tensor, items: Tensor, left_out: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """[U, k] float32 scores and positions in `items`, best first; -1 where too few are left.

    `left_out` is [2, pairs] of a user and an item. Of equal scores, the earlier item comes first.
    Scores are summed in float64, since float32 would round by a block's shape, and so tell equal
    items apart. The quicker float32 product chooses the items wherever its error leaves no doubt.
    """
    if k >= len(items) or k * users.numel() > 4 * SCORES_AT_ONCE:
        return _exact(users, items, left_out, k)
    rough, best = _in_blocks(users, items, left_out, k + 1, _any_top_columns)
    best = best[:, :k].sort(dim=1).values
    scores = (items[best].double() @ users.double().unsqueeze(2)).squeeze(2).float()
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    best = best.gather(1, order)
    rounding = (users.shape[1] + 1) * torch.finfo(torch.float32).eps
    error = rounding * users.norm(dim=1) * items.norm(dim=1).max()
    doubtful = ~(rough[:, k - 1] - rough[:, k] > 2 * error)
    if doubtful.any():
        theirs = left_out[:, doubtful[left_out[0]]]
        theirs[0] = (doubtful.cumsum(0) - 1)[theirs[0]]
        scores[doubtful], best[doubtful] = _exact(users[doubtful], items, theirs, k)
    return scores, best


def _exact(users: Tensor, items: Tensor, left_out: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return _in_blocks(users.double(), items, left_out, k, _first_top_columns)


def score_blocks(users: Tensor, items: Tensor, left_out: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Where each block of items starts, and its [U, block] float32 scores, summed as `users` are.

    The pairs that are `left_out` score -inf.
    """
    step = max(1, SCORES_AT_ONCE // max(users.shape))
    seen_items, order = left_out[1].sort()
    starts = torch.arange(0, len(items) + step, step, device=items.device)
    seen_rows, bounds = left_out[0][order], torch.searchsorted(seen_items, starts).tolist()
    for index, start in enumerate(range(0, len(items), step)):
        block = (users @ items[start : start + step].to(users.dtype).T).float()
        here = slice(bounds[index], bounds[index + 1])
        block.index_put_(
            (seen_rows[here], seen_items[here] - start), block.new_full((), -torch.inf)
        )
        yield start, block


def _in_blocks(
    users: Tensor, items: Tensor, left_out: Tensor, k: int, choose: Callable[[Tensor, int], Tensor]
) -> tuple[Tensor, Tensor]:
    best = left_out.new_zeros(len(users), k)
    scores = torch.full_like(best, -torch.inf, dtype=torch.float32)
    for start, block in score_blocks(users, items, left_out):
        columns = choose(block, min(k, block.shape[1]))
        scores = torch.cat([scores, block.gather(1, columns)], dim=1)
        scores, order = (x[:, :k] for x in scores.sort(dim=1, descending=True, stable=True))
        best = torch.cat([best, columns + start], dim=1).gather(1, order)
    return scores, best.masked_fill(scores == -torch.inf, -1)


def _any_top_columns(block: Tensor, k: int) -> Tensor:
    return block.topk(k, sorted=False).indices


def _first_top_columns(block: Tensor, k: int) -> Tensor:
    """In ascending order. Of those that tie for the last place, the first are taken."""
    values = block.topk(k).values
    last = values[:, -1:]
    equal, places_left = block == last, (values == last).sum(1, keepdim=True)
    taken = (block > last) | (equal & (equal.cumsum(1, dtype=torch.int32) <= places_left))
    return taken.nonzero()[:, 1].view(-1, k)
