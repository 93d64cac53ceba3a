"""The sampled softmax's loss and its gradient, in one kernel between the matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys.kernels.triton.launching import start

_COLUMNS = 1024


def sampled_softmax(
    users: Tensor,
    items: Tensor,
    log_q: Tensor,
    targets: Tensor,
    weights: Tensor,
    ids: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As in `training.objectives.softmax`."""
    users = users.to(items.dtype)
    logits, losses = users @ items.T, torch.empty_like(weights)
    given = (None if it is None else it.contiguous() for it in (log_q, targets, weights, ids))
    start(_over_logits, (len(users),), logits, *given, losses, len(items), _COLUMNS)
    return losses.sum(), logits @ items, logits.T @ users


@triton.jit
def _corrected(
    logits: tl.tensor,
    log_q: tl.tensor,
    ids: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
) -> tl.tensor:
    values = tl.load(logits + column, column < count, float("-inf")).to(tl.float32)
    if ids is None:
        values -= tl.load(log_q + column, (column < count) & (column != target), 0)
    else:
        is_copy = (tl.load(ids + column, column < count) == tl.load(ids + target)) & (
            column != target
        )
        values = tl.where(
            is_copy, float("-inf"), values - tl.load(log_q + column, column < count, 0)
        )
    return values


@triton.jit(do_not_specialize=["log_q", "targets", "weights", "ids", "count"])
def _over_logits(
    logits: tl.tensor,
    log_q: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    losses: tl.tensor,
    count: int,
    tile: tl.constexpr,
) -> None:
    """A program takes one example, and writes the gradient over its logits."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * count
    target, weight = tl.load(targets + row), tl.load(weights + row)
    own = tl.load(logits + target).to(tl.float32)
    if ids is not None:
        own -= tl.load(log_q + target)
    top, total, first = own, own * 0, 0
    while first < count:
        values = _corrected(logits, log_q, ids, first + tl.arange(0, tile), count, target)
        higher = tl.maximum(top, tl.max(values))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        first += tile
    tl.store(losses + row, weight * (tl.log(total) + top - own))
    tl.debug_barrier()  # Every warp has read the target's logit.
    first = 0
    while first < count:
        column = first + tl.arange(0, tile)
        chances = tl.exp(_corrected(logits, log_q, ids, column, count, target) - top) / total
        tl.store(logits + column, weight * (chances - (column == target)), column < count)
        first += tile
