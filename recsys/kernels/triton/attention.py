"""Causal attention over sequences that lie end to end, in one kernel each way.

No weight of a pair reaches memory. Each sum of the gradient belongs to one program and has a fixed
order, so nothing is added atomically.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys import features
from recsys.kernels.triton.launching import start
from recsys.kernels.triton.trial import rounds_products

BLOCK = tl.constexpr(features.BLOCK)
_BUCKETS = tl.constexpr(features.GAP_BUCKETS)
_BUCKET_SIZE = tl.constexpr(features.GAP_BUCKET_SIZE)
_PADDED_BUCKETS = tl.constexpr(triton.next_power_of_2(features.GAP_BUCKETS))


@dataclass(frozen=True)
class Form:
    """What the kernels are compiled with."""

    stride: int
    """Between two events' queries, keys or values."""
    width: int
    head: int
    padded: int
    scale: float
    softmax: bool
    timed: bool
    precision: str


def attention(*inputs: Any) -> Tensor:
    """As `models.layers.attention.Band.attend`."""
    return _Attention.apply(*inputs)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        distances: Tensor,
        gaps: Tensor | None,
        past: Any,
        heads: int,
        softmax: bool,
    ) -> Tensor:
        parts = queries, keys, values
        if any(it.stride() != (queries.stride(0), 1) for it in parts):
            parts = queries.contiguous(), keys.contiguous(), values.contiguous()
        (events, width), stride = values.shape, parts[0].stride(0)
        out, totals = values.new_empty(events, width), distances.new_empty(heads, events)
        ctx.grid, head = (events // features.BLOCK, heads), width // heads
        padded, scale = max(16, triton.next_power_of_2(head)), head**-0.5 if softmax else 1.0
        precision = "tf32" if rounds_products() else "ieee"
        ctx.form = Form(stride, width, head, padded, scale, softmax, gaps is not None, precision)
        ctx.warps = 8 if padded >= 64 else 4  # With fewer, wide heads would spill registers.
        bias = distances, distances if gaps is None else gaps, past.positions, past.times
        ctx.save_for_backward(*parts, *bias, out, totals)
        start(_attend, ctx.grid, *parts, *bias, out, totals, ctx.form, num_warps=ctx.warps)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        distances, out = saved[3], saved[-2]
        grads, count = out.new_empty(3, *out.shape), len(distances)
        of_bias = distances.new_zeros(ctx.grid[0] * ctx.grid[1], count + features.GAP_BUCKETS)
        start(
            _differentiate,
            ctx.grid,
            *saved,
            grad.contiguous(),
            *grads,
            of_bias,
            count,
            ctx.form,
            num_warps=ctx.warps,
        )
        of_distances, of_gaps = of_bias.sum(0).split([count, features.GAP_BUCKETS])
        return *grads, of_distances, of_gaps if ctx.form.timed else None, None, None, None


@triton.jit
def _places(block: tl.tensor, is_input: tl.constexpr, form: tl.constexpr) -> Any:
    """Of a block's values for this program's head, and which of them exist."""
    row, column = block * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, form.padded)[None, :]
    stride: tl.constexpr = form.stride if is_input else form.width
    return row.to(tl.int64) * stride + tl.program_id(1) * form.head + column, column < form.head


@triton.jit
def _load(matrix: tl.tensor, block: tl.tensor, is_input: tl.constexpr, form: tl.constexpr) -> Any:
    at, live = _places(block, is_input, form)
    return tl.load(matrix + at, live, 0).to(tl.float32)


@triton.jit
def _store(matrix: tl.tensor, values: tl.tensor, form: tl.constexpr) -> None:
    at, live = _places(tl.program_id(0), False, form)
    tl.store(matrix + at, values, live)


@triton.jit
def _first_seen(positions: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The earliest block that any of this one's events attends to."""
    return tl.maximum(block * BLOCK - tl.load(positions + block * BLOCK).to(tl.int32), 0) // BLOCK


@triton.jit
def _logits(
    q: tl.tensor,
    k: tl.tensor,
    block: tl.tensor,
    earlier: tl.tensor,
    bias: tl.tuple,
    form: tl.constexpr,
) -> Any:
    """For the pairs of two blocks: the logits, whether they count, and their gaps' buckets."""
    distances, gaps, positions, times = bias[0], bias[1], bias[2], bias[3]
    row = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = earlier * BLOCK + tl.arange(0, BLOCK)[None, :]
    visible = (row >= column) & (row - column <= tl.load(positions + row))
    logits = tl.dot(q, tl.trans(k), input_precision=form.precision) * form.scale
    logits += tl.load(distances + (row - column), visible, 0)
    buckets = row - column
    if form.timed:
        seconds = tl.load(times + row) - tl.load(times + column)
        buckets = (tl.log(tl.where(seconds > 1, seconds, 1.0)) / _BUCKET_SIZE).to(tl.int32)
        buckets = tl.where(seconds == seconds, tl.minimum(buckets, _BUCKETS - 2), _BUCKETS - 1)
        logits += tl.load(gaps + buckets)
    return logits, visible, buckets


@triton.jit
def _totals_of(totals: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Pointers to the log of each event's softmax denominator."""
    return totals + (tl.program_id(1) * tl.num_programs(0) + block) * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["positions", "times"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    distances: tl.tensor,
    gaps: tl.tensor,
    positions: tl.tensor,
    times: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    form: tl.constexpr,
) -> None:
    """A program takes one block and head. It begins with the block itself, which all events see."""
    block, bias = tl.program_id(0), (distances, gaps, positions, times)
    q = _load(queries, block, True, form)
    earlier, first = block, _first_seen(positions, block)
    mixed = tl.full([BLOCK, form.padded], 0, tl.float32)
    top, total = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    while earlier >= first:
        k, v = _load(keys, earlier, True, form), _load(values, earlier, True, form)
        logits, visible, _ = _logits(q, k, block, earlier, bias, form)
        if form.softmax:
            logits = tl.where(visible, logits, float("-inf"))
            higher = tl.maximum(top, tl.max(logits, 1))
            weights, kept = tl.exp(logits - higher[:, None]), tl.exp(top - higher)
            top, total, mixed = higher, total * kept + tl.sum(weights, 1), mixed * kept[:, None]
        else:
            weights = tl.where(visible, logits / (1 + tl.exp(-logits)), 0.0)
        mixed += tl.dot(weights, v, input_precision=form.precision)
        earlier -= 1
    if form.softmax:
        mixed /= total[:, None]
        tl.store(_totals_of(totals, block), top + tl.log(total))
    _store(out, mixed, form)


@triton.jit
def _slopes(
    block: tl.tensor, earlier: tl.tensor, saved: tl.tuple, bias: tl.tuple, form: tl.constexpr
) -> Any:
    """For the pairs of two blocks: the logits' gradient, the weights, and what `_logits` gave."""
    q, k = _load(saved[0], block, True, form), _load(saved[1], earlier, True, form)
    v, g = _load(saved[2], earlier, True, form), _load(saved[5], block, False, form)
    logits, visible, buckets = _logits(q, k, block, earlier, bias, form)
    slopes = tl.dot(g, tl.trans(v), input_precision=form.precision)
    if form.softmax:
        weights = tl.exp(logits - tl.load(_totals_of(saved[4], block))[:, None])
        slopes -= tl.sum(g * _load(saved[3], block, False, form), 1)[:, None]
        slopes *= weights
    else:
        gate = 1 / (1 + tl.exp(-logits))
        weights = logits * gate
        slopes *= gate + weights * (1 - gate)
    buckets = tl.where(visible, buckets, _BUCKETS)
    return tl.where(visible, slopes, 0.0), tl.where(visible, weights, 0.0), buckets, q, k, g


@triton.jit(do_not_specialize=["positions", "times", "count"])
def _differentiate(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    distances: tl.tensor,
    gaps: tl.tensor,
    positions: tl.tensor,
    times: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    grad: tl.tensor,
    of_queries: tl.tensor,
    of_keys: tl.tensor,
    of_values: tl.tensor,
    of_bias: tl.tensor,
    count: int,
    form: tl.constexpr,
) -> None:
    """A program takes one block and head: as queries with their bias, and then as keys."""
    block, blocks, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    saved, bias = (queries, keys, values, out, totals, grad), (distances, gaps, positions, times)
    of_bias += (tl.program_id(1) * blocks + block).to(tl.int64) * (count + _BUCKETS)
    for_q, carried = tl.full([BLOCK, form.padded], 0, tl.float32), tl.zeros([BLOCK], tl.float32)
    number, by_bucket = tl.arange(0, _PADDED_BUCKETS), tl.zeros([_PADDED_BUCKETS], tl.float32)
    earlier, first, distance = block, _first_seen(positions, block), lane - BLOCK
    while earlier >= first:
        slopes, _weights, buckets, _q, k, _g = _slopes(block, earlier, saved, bias, form)
        for_q += tl.dot(slopes, k, input_precision=form.precision)
        # Rolled like this, column j holds the pairs at `distance[j]`, and below those a block more.
        rolled = tl.gather(slopes, (lane[:, None] - lane[None, :]) & (BLOCK - 1), 1)
        is_nearer = lane[:, None] < lane[None, :]
        nearer = carried + tl.sum(tl.where(is_nearer, rolled, 0.0), 0)
        tl.store(of_bias + distance, nearer, (distance >= 0) & (distance < count))
        carried = tl.sum(tl.where(is_nearer, 0.0, rolled), 0)
        if form.timed:
            bucket = tl.min(buckets)
            while bucket < _BUCKETS:
                its = tl.sum(tl.where(buckets == bucket, slopes, 0.0))
                by_bucket += tl.where(number == bucket, its, 0.0)
                bucket = tl.min(tl.where(buckets > bucket, buckets, _BUCKETS))
        earlier -= 1
        distance += BLOCK
    tl.store(of_bias + distance, carried, distance < count)
    tl.store(of_bias + count + number, by_bucket, number < _BUCKETS)
    _store(of_queries, for_q * form.scale, form)

    for_k, for_v = tl.zeros_like(for_q), tl.zeros_like(for_q)
    later = block
    while (later < blocks) & (_first_seen(positions, tl.minimum(later, blocks - 1)) <= block):
        slopes, weights, _buckets, q, _k, g = _slopes(later, block, saved, bias, form)
        for_k += tl.dot(tl.trans(slopes), q, input_precision=form.precision)
        for_v += tl.dot(tl.trans(weights), g, input_precision=form.precision)
        later += 1
    _store(of_keys, for_k * form.scale, form)
    _store(of_values, for_v, form)
