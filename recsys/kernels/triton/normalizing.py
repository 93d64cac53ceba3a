"""Scaling vectors to one length, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys.kernels.triton.launching import VALUES_AT_ONCE, start


def normalize(x: Tensor, length: float, eps: float) -> Tensor:
    """As in `models.layers.norm`."""
    return _Normalize.apply(x, length, eps)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float, eps: float) -> Tensor:
        ctx.save_for_backward(x := x.contiguous())
        ctx.numbers = length, eps
        return _run(x, None, *ctx.numbers)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _run(ctx.saved_tensors[0], grad.contiguous(), *ctx.numbers), None, None


def _run(x: Tensor, grad: Tensor | None, length: float, eps: float) -> Tensor:
    out, width = torch.empty_like(x, dtype=torch.float32), x.shape[-1]
    rows, padded = x.numel() // width, triton.next_power_of_2(width)
    tile = max(1, VALUES_AT_ONCE // padded)
    grid = (triton.cdiv(rows, tile),)
    start(_normalize, grid, x, grad, out, rows, length, eps, width, padded, tile)
    return out


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    rows: int,
    length: float,
    eps: float,
    width: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The result, or given its `grad`, the gradient of `x`."""
    row, column = (
        tl.program_id(0) * tile + tl.arange(0, tile)[:, None],
        tl.arange(0, padded)[None, :],
    )
    at, live = row * width + column, (row < rows) & (column < width)
    values = tl.load(x + at, live, 0).to(tl.float32)
    norm = tl.sqrt_rn(tl.sum(values * values, 1, keep_dims=True))
    divisor = tl.where(norm < eps, eps, norm)
    result = values / divisor
    if grad is not None:
        given = tl.load(grad + at, live, 0)
        along = tl.where(norm < eps, 0.0, tl.sum(given * result, 1, keep_dims=True))
        result = (given - along * result) / divisor
    tl.store(out + at, result * length, live)
