"""The step that ends a cross layer."""

from typing import Any

import torch
from torch import Tensor


def crossed(x0: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """`x0 * y + x`, and `x0` for its later uses, whose gradient then costs no pass of its own."""
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if traced or not y.requires_grad:
        return torch.addcmul(x, x0, y), x0
    return _Crossed.apply(x0, y, x)


class _Crossed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x0: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x0, y)
        ctx.set_materialize_grads(False)
        return torch.addcmul(x, x0, y), x0

    @staticmethod
    def backward(ctx: Any, grad: Tensor, later: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        x0, y = ctx.saved_tensors
        return grad * y if later is None else torch.addcmul(later, grad, y), grad * x0, grad
