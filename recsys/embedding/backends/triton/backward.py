"""The update: each touched row is read once, given its summed gradient and written once."""

from typing import Any

import triton
import triton.language as tl

from recsys.embedding.backends.triton.records import BASE, CHANGES, STAMP, owner_of
from recsys.embedding.backends.triton.rows import catching_up, load_rows, stamp_of, store_rows
from recsys.embedding.backends.triton.summing import sum_runs


@triton.jit
def _load_arrays(shard: tl.tensor, row: tl.tensor, live: tl.tensor, form: tl.constexpr) -> Any:
    """Caught up. The compiler drops the loads of arrays that the rule doesn't read."""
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


@triton.jit(do_not_specialize=["shards", "count"])
def update(
    records: tl.tensor,
    shards: int,
    keys: tl.tensor,
    runs: tl.tensor,
    grad: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    count: int,
    rule: tl.constexpr,
    form: tl.constexpr,
    tile: tl.constexpr,
    together: tl.constexpr,
) -> None:
    """`runs` has where each begins, and then `count` to the end of the last tile and once more.

    The host doesn't know how many runs there are, so it starts programs for as many as can be.
    """
    first = runs + tl.program_id(0) * tile
    if tl.load(first) < count:
        run = first + tl.arange(0, tile)[:, None]
        start, stop = tl.load(run).to(tl.int32), tl.load(run + 1).to(tl.int32)
        # Sorting moves no id out of its shard's span.
        shard = owner_of(records, shards, start, form)
        live = (start < stop) & (tl.load(shard + CHANGES) != 0)
        row = tl.load(keys + start, live, 0) - tl.load(shard + BASE)
        arrays = _load_arrays(shard, row, live, form)
        gradient = sum_runs(grad, sources, weights, sums, count, start, stop, form, together)
        constants = (shard + form.constants).to(tl.pointer_type(tl.float32))
        arrays = rule(arrays, gradient, constants, tl.arange(0, form.padded)[None, :] < form.width)
        # Several warps read a row's single values, and one of them writes.
        tl.debug_barrier()
        for k in tl.static_range(len(arrays)):
            if form.written >> k & 1:
                store_rows(shard, row, live, arrays[k], k, form)
        if form.ensemble:
            tl.store(stamp_of(shard, row), tl.load(shard + STAMP).to(tl.int16), live)
