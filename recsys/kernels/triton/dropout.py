"""Dropout in one pass each way. The mask is drawn again for the gradient, and never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys import seeding
from recsys.kernels.triton.launching import VALUES_AT_ONCE, start

_GAMMA = tl.constexpr(seeding.GAMMA % 2**64)
_MIX_1 = tl.constexpr(seeding.MIX_1 % 2**64)
_MIX_2 = tl.constexpr(seeding.MIX_2 % 2**64)


@triton.jit
def random_bits(key: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """As `seeding.random_bits`, unsigned."""
    x = positions.to(tl.uint64) * _GAMMA + key.to(tl.uint64)
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


def dropout(x: Tensor, key: int, offset: int, least: int, factor: float) -> Tensor:
    """As in `models.layers.dropout`."""
    return _Dropout.apply(x, (key, offset, least, factor))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: tuple[int, int, int, float]) -> Tensor:
        x, ctx.mask, width = x.contiguous(), mask, x.shape[1:].numel()
        out, count, tile = torch.empty_like(x), len(x) * triton.cdiv(width, 4), VALUES_AT_ONCE // 4
        start(_drop, (triton.cdiv(count, tile),), x, out, count, *mask, width, tile)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Dropout.apply(grad, ctx.mask), None


@triton.jit(do_not_specialize=["count", "key", "offset", "least"])
def _drop(
    x: tl.tensor,
    out: tl.tensor,
    count: int,
    key: tl.int64,
    offset: tl.int64,
    least: int,
    factor: float,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    draws: tl.constexpr = (width + 3) // 4
    draw, lane = tl.program_id(0) * tile + tl.arange(0, tile)[:, None], tl.arange(0, 4)[None, :]
    bits = random_bits(key, offset.to(tl.int64) * draws + draw)
    levels = (bits >> (16 * lane).to(tl.uint64)).to(tl.int16)
    column = draw % draws * 4 + lane
    at, live = draw // draws * width + column, (draw < count) & (column < width)
    factors = tl.where(levels >= least, factor, 0.0)
    tl.store(out + at, tl.load(x + at, live).to(tl.float32) * factors, live)
