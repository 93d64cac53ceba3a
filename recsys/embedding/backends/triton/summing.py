"""Each row's gradient, summed in an order that depends on the batch alone.

A row's uses form a run among the sorted ids. Wherever a run covers a whole aligned chunk of 16, 256
or 4,096 places, some other block sums that chunk beforehand. The block that updates a hot row then
adds a few dozen terms, and nothing is added atomically.
"""

from typing import Any

import triton
import triton.language as tl

FAN = tl.constexpr(16)
LEVELS = tl.constexpr(3)


@triton.jit
def _rows_of(matrix: tl.tensor, row: tl.tensor, live: tl.tensor, form: tl.constexpr) -> Any:
    column = tl.arange(0, form.padded)[None, :]
    return matrix + row.to(tl.int64) * form.width + column, live & (column < form.width)


@triton.jit
def _use(
    grad: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _rows_of(grad, tl.load(sources + at, live, 0), live, form)
    term = tl.load(pointers, mask, 0)
    if weights is not None:
        term *= tl.load(weights + at, live, 0)
    return term


@triton.jit(
    do_not_specialize=["keys", "sources", "weights", "count", "size", "first_part", "first_sum"]
)
def sum_chunks(
    keys: tl.tensor,
    grad: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    count: int,
    size: int,
    first_part: int,
    first_sum: int,
    form: tl.constexpr,
    tile: tl.constexpr,
    of_uses: tl.constexpr,
) -> None:
    """One level. `sums` holds a row for each chunk, level after level."""
    chunk = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    live = chunk < count // size
    first = keys + chunk * size
    live &= tl.load(first, live, 0) == tl.load(first + (size - 1), live, 0)
    if tl.max(live.to(tl.int32)) > 0:
        total = tl.full([tile, form.padded], 0, tl.float32)
        for k in tl.static_range(FAN):
            if of_uses:
                total += _use(grad, sources, weights, chunk * FAN + k, live, form)
            else:
                parts, inside = _rows_of(sums, first_part + chunk * FAN + k, live, form)
                total += tl.load(parts, inside, 0)
        pointers, mask = _rows_of(sums, first_sum + chunk, live, form)
        tl.store(pointers, total, mask)


@triton.jit
def sum_runs(
    grad: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    form: tl.constexpr,
    together: tl.constexpr,
) -> tl.tensor:
    """Walks each run, by the largest chunk that begins where it stands and fits."""
    total = _use(grad, sources, weights, start, start < stop, form)
    at = start + 1
    while tl.max(stop - at) > 0:
        for _ in tl.static_range(together):
            stride, slot, first_sum = at * 0 + 1, at, count * 0
            for level in tl.static_range(1, LEVELS + 1):
                fits = ((at & (FAN**level - 1)) == 0) & (stop - at >= FAN**level)
                stride = tl.where(fits, FAN**level, stride)
                slot = tl.where(fits, first_sum + at // FAN**level, slot)
                first_sum += count // FAN**level
            pointers, mask = _rows_of(sums, slot, stride > 1, form)
            total += tl.load(pointers, mask, 0)
            total += _use(grad, sources, weights, at, (stride == 1) & (at < stop), form)
            at += stride
    return total
