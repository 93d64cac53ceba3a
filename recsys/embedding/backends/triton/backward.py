"""The update: each touched row is read once, given its summed gradient and written once."""

import triton
import triton.language as tl

from recsys.embedding.backends.triton.records import BASE, CHANGES, STAMP, owner_of
from recsys.embedding.backends.triton.rows import load_arrays, run_program, stamp_of, store_rows
from recsys.embedding.backends.triton.summing import sum_runs


@triton.jit(do_not_specialize=["shards", "keys", "sources", "weights", "count"])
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
    halted: tl.tensor,
    rule: tl.constexpr,
    form: tl.constexpr,
    tile: tl.constexpr,
    together: tl.constexpr,
) -> None:
    """`runs` has where each begins, and then `count` to the end of the last tile and once more.

    The host doesn't know how many runs there are, so it starts programs for as many as can be.
    """
    first = runs + tl.program_id(0) * tile
    if (tl.load(first) < count) & (tl.load(halted) == 0):
        run = first + tl.arange(0, tile)[:, None]
        start, stop = tl.load(run).to(tl.int32), tl.load(run + 1).to(tl.int32)
        # Sorting moves no id out of its shard's span.
        shard = owner_of(records, shards, start, form)
        live = (start < stop) & (tl.load(shard + CHANGES) != 0)
        row = tl.load(keys + start, live, 0) - tl.load(shard + BASE)
        arrays = load_arrays(shard, row, live, form)
        gradient = sum_runs(grad, sources, weights, sums, count, start, stop, form, together)
        arrays = run_program(rule, shard, arrays, gradient, form)
        # Several warps read a row's single values, and one of them writes.
        tl.debug_barrier()
        for k in tl.static_range(len(arrays)):
            if form.written >> k & 1:
                store_rows(shard, row, live, arrays[k], k, form)
        if form.ensemble:
            tl.store(stamp_of(shard, row), tl.load(shard + STAMP).to(tl.int16), live)
