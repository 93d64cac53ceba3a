"""A softmax loss over many candidates, whose logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor

from recsys.batch import SoftmaxTargets
from recsys.kernels.triton.trial import suits_triton, tried

LOGITS_AT_ONCE = {"cpu": 2**20, "cuda": 2**27}


def softmax_loss(
    users: Tensor, items: Tensor, choices: SoftmaxTargets, ids: Tensor | None = None
) -> Tensor:
    """The weighted sum of -log p(target), for [examples, width] and [candidates, width].

    Each logit is lowered by `log_q`, except the target's, which is a candidate for certain.
    Given their `ids`, the candidates are a batch's own items: the target's logit is lowered too,
    and its other copies, which would be false negatives, are left out.
    Under autocast the matrix products are rounded, and the sums are not.
    """
    device, dtype = users.device.type, choices.weights.dtype
    rounded = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    with torch.autocast(device, enabled=False):
        return _SoftmaxLoss.apply(users.to(dtype), items.to(dtype), choices, ids, rounded)


class _SoftmaxLoss(torch.autograd.Function):
    """Works out the gradients while a block of logits is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        users: Tensor,
        items: Tensor,
        choices: SoftmaxTargets,
        ids: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        step = max(64, LOGITS_AT_ONCE[users.device.type] // len(items))
        parts, items = [], items.to(dtype)
        for start in range(0, max(1, len(users)), step):
            some = slice(start, start + step)
            examples = choices.targets[some], choices.weights[some]
            inputs = users[some], items, choices.log_q, *examples, ids
            if suits_triton(inputs[0]):
                from recsys.kernels.triton.softmax import sampled_softmax

                its, of_users, more = tried(sampled_softmax, _of_block, ids is None, *inputs)
            else:
                its, of_users, more = _of_block(*inputs)
            parts.append(of_users)
            if not start:
                loss, of_items = its, more.to(users.dtype)
            else:
                loss, of_items = loss + its, of_items.add_(more)
        of_users = parts[0] if len(parts) == 1 else torch.cat(parts)
        ctx.save_for_backward(of_users.to(users.dtype), of_items)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_users, of_items = ctx.saved_tensors
        return grad * of_users, grad * of_items, None, None, None


def _of_block(
    users: Tensor,
    items: Tensor,
    log_q: Tensor,
    targets: Tensor,
    weights: Tensor,
    ids: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the gradients of `users` and `items`. Products take the type of `items`."""
    targets, weights = targets[:, None], weights[:, None]
    logits = (users.to(items.dtype) @ items.T).to(users.dtype).sub_(log_q)
    own = logits.gather(1, targets)
    if ids is None:
        own += log_q[targets]
    else:
        logits.masked_fill_(ids[targets] == ids, -torch.inf)
    logits.scatter_(1, targets, own)
    top = logits.amax(1, keepdim=True)
    # Smaller terms change nothing, and their products would be slow denormal numbers.
    terms = logits.sub_(top).clamp_(min=-40).exp_()
    sums = terms.sum(1, keepdim=True)
    terms, scale = terms.scatter_add_(1, targets, -sums).to(items.dtype), weights / sums
    loss = (weights * (sums.log() + top - own)).sum()
    return loss, (terms @ items) * scale, terms.T @ (users * scale).to(items.dtype)
