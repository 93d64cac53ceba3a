"""A linear layer that trains on oneDNN's matrix products.

torch's own go to MKL, which reaches half their speed on AMD's processors with AVX-512.
"""

from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST = 1 << 22
"""Multiplications in a product, below which the call costs more than it saves."""


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        fits = self.training and input.is_cpu and input.shape[1:] == (self.in_features,)
        float32 = input.dtype == self.weight.dtype == torch.float32
        if fits and float32 and len(input) * self.weight.numel() >= _SMALLEST and _suits():
            return OneDnnProduct.apply(input, self.weight, self.bias)
        return super().forward(input)


def _suits() -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        return _linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, _, for_bias = ctx.needs_input_grad
        # The left factor is copied into rows, so the narrower of the two goes there.
        narrow = x.shape[1] < grad.shape[1]
        weight_grad = _linear(x.T, grad.T).T if narrow else _linear(grad.T, x.T)
        return (
            _linear(grad, weight.T) if for_x else None,
            weight_grad,
            grad.sum(0) if for_bias else None,
        )
