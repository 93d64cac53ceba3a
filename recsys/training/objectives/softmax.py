"""A softmax loss over many candidates, whose logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor

from recsys.batch import SoftmaxTargets

LOGITS_AT_ONCE = {"cpu": 2**20, "cuda": 2**27}


def softmax_loss(users: Tensor, items: Tensor, choices: SoftmaxTargets) -> Tensor:
    """The weighted sum of -log p(target), for [examples, width] and [candidates, width].

    Each logit is lowered by `log_q`, except the target's, which is a candidate for certain.
    Under autocast the matrix products are rounded, and the sums are not.
    """
    device, dtype = users.device.type, choices.weights.dtype
    rounded = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    with torch.autocast(device, enabled=False):
        return _SoftmaxLoss.apply(users.to(dtype), items.to(dtype), choices, rounded)


class _SoftmaxLoss(torch.autograd.Function):
    """Works out the gradients while a block of logits is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any, users: Tensor, items: Tensor, choices: SoftmaxTargets, dtype: torch.dtype
    ) -> Tensor:
        of_users, of_items = torch.empty_like(users), torch.zeros_like(items)
        loss, bias, items = users.new_zeros(()), -choices.log_q, items.to(dtype)
        step = max(64, LOGITS_AT_ONCE[users.device.type] // len(items))
        for start in range(0, len(users), step):
            some = slice(start, start + step)
            targets, weights = choices.targets[some, None], choices.weights[some, None]
            logits = (users[some].to(dtype) @ items.T).to(users.dtype).add_(bias)
            own = logits.gather(1, targets) - bias[targets]
            logits.scatter_(1, targets, own)
            top = logits.amax(1, keepdim=True)
            # Smaller terms change nothing, and their products would be slow denormal numbers.
            terms = logits.sub_(top).clamp_(min=-40).exp_()
            sums = terms.sum(1, keepdim=True)
            loss += (weights * (sums.log() + top - own)).sum()
            terms = terms.scatter_add_(1, targets, -sums).to(dtype)
            of_users[some] = (terms @ items) * (weights / sums)
            of_items += terms.T @ (users[some] * (weights / sums)).to(dtype)
        ctx.save_for_backward(of_users, of_items)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        of_users, of_items = ctx.saved_tensors
        return grad * of_users, grad * of_items, None, None
