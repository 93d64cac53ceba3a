"""Reading and writing a tile of rows, each of any shard. `shard` and `row` are [rows, 1]."""

from typing import Any

import triton
import triton.language as tl

from recsys.embedding.backends.triton.records import (
    ACROSS,
    ADDRESS,
    ARRAYS,
    FIRST,
    KEY,
    MATRICES,
    PER_ARRAY,
    STAMP,
    STAMPS,
)
from recsys.kernels.triton.dropout import random_bits


@triton.jit
def _locate(
    shard: tl.tensor, row: tl.tensor, live: tl.tensor, k: tl.constexpr, form: tl.constexpr
) -> Any:
    """Pointers to the rows of array `k`, their mask, and the columns. bf16 is held as int16."""
    width: tl.constexpr = 1 if form.per_row >> k & 1 else form.width
    padded: tl.constexpr = 1 if form.per_row >> k & 1 else form.padded
    stored: tl.constexpr = tl.int16 if form.bf16 >> k & 1 else tl.float32
    address = tl.load(shard + (ARRAYS + PER_ARRAY * k + ADDRESS))
    first = tl.multiple_of(address.to(tl.pointer_type(stored)), [16, 16])
    column = tl.arange(0, padded)[None, :]
    return first + row * width + column, live & (column < width), column


@triton.jit
def load_rows(
    shard: tl.tensor, row: tl.tensor, live: tl.tensor, k: tl.constexpr, form: tl.constexpr
) -> tl.tensor:
    """As float32, and 0 where not `live`."""
    pointers, mask, _ = _locate(shard, row, live, k, form)
    values = tl.load(pointers, mask, 0)
    if form.bf16 >> k & 1:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store_rows(
    shard: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    k: tl.constexpr,
    form: tl.constexpr,
) -> None:
    """Rounds as `round_to_bf16` does."""
    pointers, mask, column = _locate(shard, row, live, k, form)
    if form.bf16 >> k & 1:
        array = shard + (ARRAYS + PER_ARRAY * k)
        place = tl.load(array + FIRST) + row * tl.load(array + ACROSS) + column
        noise = random_bits(tl.load(array + KEY), place).to(tl.int32) & 0xFFFF
        bits = (values.to(tl.int32, bitcast=True) + noise) >> 16
        tl.store(pointers, tl.where(values == values, bits, 0x7FC0).to(tl.int16), mask)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def stamp_of(shard: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A pointer to each row's stamp."""
    return tl.load(shard + STAMPS).to(tl.pointer_type(tl.int16)) + row


@triton.jit
def catching_up(shard: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Pointers to the 2x2 matrices that bring the rows of an ensemble up to date."""
    stamp = tl.load(stamp_of(shard, row), live, 0).to(tl.int64) & 0x7FFF
    matrices = tl.load(shard + MATRICES).to(tl.pointer_type(tl.float32))
    return matrices + 4 * tl.minimum(stamp, tl.load(shard + STAMP))


@triton.jit
def load_arrays(shard: tl.tensor, row: tl.tensor, live: tl.tensor, form: tl.constexpr) -> Any:
    """With an ensemble's events. The compiler drops the loads that the rule doesn't need."""
    fast = load_rows(shard, row, live, 0, form)
    weights = fast
    if form.ensemble:
        matrix = catching_up(shard, row, live)
        weights = tl.load(matrix) * fast
        if form.slow:
            slow = load_rows(shard, row, live, form.slow, form)
            weights += tl.load(matrix + 1) * slow
    arrays = (weights,)  # type: Any
    for k in tl.static_range(1, tl.constexpr(form.arrays)):
        if k == form.slow:
            arrays += (tl.load(matrix + 2) * fast + tl.load(matrix + 3) * slow,)
        else:
            arrays += (load_rows(shard, row, live, k, form),)
    return arrays


@triton.jit
def run_program(
    program: tl.constexpr,
    shard: tl.tensor,
    arrays: tl.tuple,
    gradient: tl.tensor,
    form: tl.constexpr,
) -> Any:
    """The arrays after a `tile_function`, with the constants in each row's record."""
    constants = (shard + form.constants).to(tl.pointer_type(tl.float32))
    return program(arrays, gradient, constants, tl.arange(0, form.padded)[None, :] < form.width)
