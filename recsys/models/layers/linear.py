"""A linear layer that takes each of its three matrix products from the fastest source on a CPU.

Where a ReLU has left a factor half zeros, that is our product, which skips them. Otherwise it is
torch's own, unless MKL is slow here: then oneDNN's, or ours for what oneDNN is bad at.
"""

from typing import Any

import torch
from torch import Tensor, nn

from recsys.kernels import processor
from recsys.kernels.matmul import matmul

_SMALLEST = 1 << 22
"""Multiplications in a product, below which the call costs more than it saves."""
_USUAL_ROWS = 32
"""oneDNN takes 2 ms to compile for each new shape. Batches mostly have a multiple of so many rows,
and the entries of histories another number in each step."""


class Linear(nn.Linear):
    """`follows_relu` says that the input has many zeros, which only changes the speed."""

    def __init__(self, before: int, after: int, bias: bool = True, follows_relu: bool = False):
        super().__init__(before, after, bias)
        self.follows_relu = follows_relu

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        fits = input.dim() == 2 and input.shape[1] == self.in_features
        if fits and _suits(input, self.weight):
            return Product.apply(input, self.weight, self.bias, relu, self.follows_relu)
        y = super().forward(input)
        return torch.relu_(y) if relu else y


def _suits(x: Tensor, weight: Tensor) -> bool:
    if not (processor.SKIPS_ZEROS and x.is_cpu) or torch.compiler.is_exporting():
        return False
    float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return float32 and len(x) * weight.numel() >= _SMALLEST


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`x @ weight.T + bias`, then a ReLU if asked."""
    if not processor.MKL_IS_SLOW:
        y = nn.functional.linear(x, weight, bias)
    elif len(x) % _USUAL_ROWS == 0 and torch.backends.mkldnn.is_available():
        # Without oneDNN's own ReLU, which turns NaN into zero.
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        return matmul(x, weight.T, bias=bias, relu=relu)
    return y.relu_() if relu else y


def weight_gradients(grad: Tensor, x: Tensor, follows_relu: bool) -> tuple[Tensor, Tensor]:
    """Of the weight and the bias. oneDNN would first have torch transpose a factor, slowly."""
    if follows_relu:
        return matmul(x.T, grad).T, grad.sum(0)
    if not processor.MKL_IS_SLOW:
        return grad.T @ x, grad.sum(0)
    bias_grad = grad.new_zeros(grad.shape[1])
    return matmul(grad.T, x, row_sums=bias_grad), bias_grad


class Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, follows_relu: bool
    ) -> Tensor:
        if follows_relu:
            y = matmul(x, weight.T, bias=bias, relu=relu)
        else:
            y = dense_product(x, weight, bias, relu)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.follows_relu = follows_relu
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, _, for_bias = ctx.needs_input_grad[:3]
        if y is not None:
            x_grad = matmul(grad, weight, gate=y) if for_x else None
            bias_grad = weight.new_zeros(len(weight))
            weight_grad = matmul(grad.T, x, gate=y.T, row_sums=bias_grad)
        else:
            x_grad = dense_product(grad, weight.T) if for_x else None
            weight_grad, bias_grad = weight_gradients(grad, x, ctx.follows_relu)
        return x_grad, weight_grad, bias_grad if for_bias else None, None, None
