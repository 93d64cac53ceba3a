"""`dense_optimizer=muon`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from recsys.errors import require

_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAMS_RMS = 0.2
"""Muon's step is scaled to that of AdamW (Liu et al., 2025), so that one rate suits both."""


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the hidden layers' matrices, and AdamW for all the rest.

    Args:
        lr: The learning rate of both.
        momentum: The decay of Muon's Nesterov momentum.
        betas: AdamW's.
        eps: Added to AdamW's denominator, and to the norm that Muon divides by.
        weight_decay: Decoupled, on all dense weights.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, fused=True)
        require(
            0 <= momentum < 1, "dense_optimizer.momentum", momentum, "must be from 0 to below 1"
        )
        self.momentum = momentum
        self.matrices: list[Tensor] = []
        """The weights that Muon steps."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight, grad in [(it, it.grad) for it in self.matrices if it.grad is not None]:
            weight.grad = None  # AdamW then leaves it alone.
            if not (state := self.state[weight]):  # AdamW loads no state that lacks a step.
                state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
            ahead = grad.lerp(state["momentum"].lerp_(grad, 1 - self.momentum), self.momentum)
            rate = group["lr"] * _ADAMS_RMS * max(weight.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(_orthogonal(ahead, group["eps"]), alpha=rate)
        return super().step(closure)


def hidden_matrices(model: nn.Module, outputs: int) -> list[Tensor]:
    """The weights of the linear layers that have more units than the model has outputs."""
    weights = (it.weight for it in model.modules() if isinstance(it, nn.Linear))
    return list(
        dict.fromkeys(it for it in weights if len(it) > max(outputs, 1) and it.shape[1] > 1)
    )


def _orthogonal(matrix: Tensor, eps: float) -> Tensor:
    """Newton-Schulz in fp32. torch's is in bf16, whose rounding would tell world sizes apart."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T, eps).T
    (a, b, c), x = _QUINTIC, matrix / (matrix.norm() + eps)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
