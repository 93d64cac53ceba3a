"""A softmax loss over many candidates, whose logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor

from recsys.batch import Choices

_LOGITS_AT_ONCE = {"cpu": 2**20, "cuda": 2**27}


def softmax_loss(users: Tensor, items: Tensor, choices: Choices) -> Tensor:
    """The weighted sum of -log p(target), for [examples, width] and [candidates, width].

    Each logit is lowered by `log_q`, except the target's, which is a candidate for certain.
    """
    with torch.autocast(users.device.type, enabled=False):
        dtype = choices.weights.dtype
        return _SoftmaxLoss.apply(users.to(dtype), items.to(dtype), choices)


class _SoftmaxLoss(torch.autograd.Function):
    """Works out the gradients while a block of logits is still in the cache."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, items: Tensor, choices: Choices) -> Tensor:
        of_users, of_items = torch.empty_like(users), torch.zeros_like(items)
        loss, bias = users.new_zeros(()), -choices.log_q
        step = max(64, _LOGITS_AT_ONCE[users.device.type] // len(items))
        for start in range(0, len(users), step):
            some = slice(start, start + step)
            targets, weights = choices.targets[some, None], choices.weights[some, None]
            logits = torch.addmm(bias, users[some], items.T)
            own = logits.gather(1, targets) - bias[targets]
            logits.scatter_(1, targets, own)
            top = logits.amax(1, keepdim=True)
            # Smaller terms change nothing, and their products would be slow denormal numbers.
            terms = logits.sub_(top).clamp_(min=-40).exp_()
            sums = terms.sum(1, keepdim=True)
            loss += (weights * (sums.log() + top - own)).sum()
            terms.scatter_add_(1, targets, -sums)
            of_users[some] = (terms @ items) * (weights / sums)
            of_items.addmm_(terms.T, users[some] * (weights / sums))
        ctx.save_for_backward(of_users, of_items)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        of_users, of_items = ctx.saved_tensors
        return grad * of_users, grad * of_items, None
