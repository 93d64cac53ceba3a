"""A linear layer and its ReLU, whose three matrix products skip the zeros that ReLUs make."""

from typing import Any

import torch
from torch import Tensor, nn

from recsys.kernels.matmul import matmul

_SMALLEST = 1 << 22
"""Multiplications in a product, below which the call costs more than it saves."""


def linear_relu(x: Tensor, layer: nn.Linear, follows_relu: bool) -> Tensor:
    """`relu(layer(x))`. `follows_relu` says whether `x` has many zeros."""
    # Wider vector units make the library's dense product as fast as ours, or faster.
    suits_processor = x.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2"
    float32 = x.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled(
        "cpu"
    )
    fits = x.dim() == 2 and x.shape[1] == layer.in_features and not torch.compiler.is_exporting()
    if suits_processor and float32 and fits and len(x) * layer.weight.numel() >= _SMALLEST:
        return LinearReLU.apply(x, layer.weight, layer.bias, follows_relu)
    return torch.relu_(layer(x))


class LinearReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, follows_relu: bool = True
    ) -> Tensor:
        if follows_relu:
            y = matmul(x, weight.T, bias=bias, relu=True)
        else:
            y = torch.addmm(bias, x, weight.T).relu_()
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        x, weight, y = ctx.saved_tensors
        x_grad = matmul(grad, weight, gate=y) if ctx.needs_input_grad[0] else None
        bias_grad = weight.new_zeros(len(weight))
        return x_grad, matmul(grad.T, x, gate=y.T, row_sums=bias_grad), bias_grad, None
