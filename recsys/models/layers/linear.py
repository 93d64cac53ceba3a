"""A linear layer that takes each of its three matrix products from the fastest source on a CPU.

Where a ReLU has left a factor half zeros, that is our product, which skips them. Otherwise it is
torch's own, unless MKL is slow here: then oneDNN's, or ours for what oneDNN is bad at. A GPU's
large products are padded to suit its tensor cores.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recsys.kernels import processor
from recsys.kernels.matmul import matmul
from recsys.kernels.triton.trial import rounds_products

_SMALLEST = 1 << 22
"""Multiplications in a product, below which the call costs more than it saves."""
SMALLEST_PADDED = 1 << 31
"""On a GPU, smaller products take less time than it takes to start the copies."""
_USUAL_ROWS = 32
"""oneDNN takes 2 ms to compile for each new shape. Batches mostly have a multiple of so many rows,
and the entries of histories another number in each step."""
_MANY_WEIGHTS = 1 << 16
"""Held to AVX2 we lead by a sixth, and a smaller gradient has too few tiles for all threads."""


class Linear(nn.Linear):
    """`nn.Linear`, with faster matrix products."""

    def forward(self, input: Tensor) -> Tensor:
        if _suits(input, self.weight):
            return Product.apply(input, self.weight, self.bias, False, False)
        if _is_misaligned(input, self.weight):
            return _padded(input, self.weight, self.bias)
        return super().forward(input)


def linear(x: Tensor, layer: nn.Module, relu: bool, follows_relu: bool) -> Tensor:
    """`layer(x)`, then a ReLU if asked. `follows_relu` says that `x` has many zeros."""
    # A layer that its user has hooked, wrapped or quantized has to be called.
    is_plain = type(layer) is nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks)
    if is_plain and isinstance(layer, nn.Linear):
        if _suits(x, layer.weight):
            return Product.apply(x, layer.weight, layer.bias, relu, follows_relu)
        if _is_misaligned(x, layer.weight):
            y = _padded(x, layer.weight, layer.bias)
            return y.relu() if relu else y
    return torch.relu_(layer(x)) if relu else layer(x)


def _suits(x: Tensor, weight: Tensor) -> bool:
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(x, Tensor)
    if traced or torch._C._are_functorch_transforms_active():
        return False
    fits = processor.SKIPS_ZEROS and x.is_cpu and x.shape[1:] == weight.shape[1:]
    float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return fits and float32 and len(x) * weight.numel() >= _SMALLEST


def _is_misaligned(x: Tensor, weight: Tensor) -> bool:
    """Tensor cores take their fast kernels for rows of a multiple of 16 bytes."""
    if torch.compiler.is_compiling() or not (type(x) is Tensor and x.is_cuda and rounds_products()):
        return False
    multiple = 8 if torch.is_autocast_enabled("cuda") else 4
    is_large = x.numel() * len(weight) >= SMALLEST_PADDED
    return is_large and any(size % multiple for size in weight.shape)


def _padded(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The zeros are added on the way, so the stored weights are the same on any device."""
    outputs, inputs = (-size % 8 for size in weight.shape)
    x = pad(x, (0, inputs)) if inputs else x
    bias = None if bias is None else pad(bias, (0, outputs))
    y = nn.functional.linear(x, pad(weight, (0, inputs, 0, outputs)), bias)
    return y[..., : len(weight)] if outputs else y


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`x @ weight.T + bias`, then a ReLU if asked."""
    is_usual = len(x) % _USUAL_ROWS == 0 and torch.backends.mkldnn.is_available()
    mkl_is_slow = weight.numel() >= processor.MKL_IS_SLOW_FROM
    if mkl_is_slow and is_usual:
        # Without oneDNN's own ReLU, which turns NaN into zero.
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    elif mkl_is_slow:
        return matmul(x, weight.T, bias=bias, relu=relu)
    else:
        y = nn.functional.linear(x, weight, bias)
    return y.relu_() if relu else y


def weight_gradients(grad: Tensor, x: Tensor, follows_relu: bool) -> tuple[Tensor, Tensor]:
    """Of the weight and the bias. oneDNN would first have torch transpose a factor, slowly."""
    if follows_relu:
        return matmul(x.T, grad).T, grad.sum(0)
    weights = grad.shape[1] * x.shape[1]
    if weights < processor.MKL_IS_SLOW_FROM or (weights < _MANY_WEIGHTS and not processor.AVX512):
        return grad.T @ x, grad.sum(0)
    bias_grad = grad.new_zeros(grad.shape[1])
    return matmul(grad.T, x, row_sums=bias_grad), bias_grad


class Product(torch.autograd.Function):
    """A linear layer's forward and backward, optionally fused with ReLU."""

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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        x_grad: Tensor | None
        for_x, _, for_bias = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # For gradients of gradients.
            grad = grad if y is None else grad * (y > 0)
            x_grad, weight_grad, bias_grad = grad @ weight, grad.T @ x, grad.sum(0)
        elif y is not None:
            x_grad = matmul(grad, weight, gate=y) if for_x else None
            bias_grad = weight.new_zeros(len(weight))
            weight_grad = matmul(grad.T, x, gate=y.T, row_sums=bias_grad)
        else:
            x_grad = dense_product(grad, weight.T) if for_x else None
            weight_grad, bias_grad = weight_gradients(grad, x, ctx.follows_relu)
        return x_grad, weight_grad, bias_grad if for_bias else None, None, None
