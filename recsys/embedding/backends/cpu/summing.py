"""Summing the gradients of some rows' uses, in the order of the batch."""

import functools

from recsys.embedding.backends.cpu.grouping import LOW_HALF
from recsys.kernels.memory import floats, int64s, load, of_int64s, prefetch_vector, store
from recsys.kernels.simd import LANES, compiled, masked, zeros


@functools.cache
def summer(lanes: int, only_width: int, weighted: bool) -> int:
    """The address of a function that puts a padded row into `sums` for each row of `count` uses.

    Each use stores its row's sum so far, which costs less than a mispredicted branch for each row.
    """
    ahead = max(16, 1024 // max(16, lanes))  # About 64 lines are always on their way.

    def add_up(
        grad: int, listed: int, count: int, weights: int, places: int, sums: int, width: int
    ) -> None:
        uses, total, width = int64s(listed), zeros(lanes), only_width or width
        pitch, column = (width + LANES - 1) // LANES * 4 * LANES, 0
        while column < width:
            column = min(column, width - lanes)
            source, target, before = grad + 4 * column, sums + 4 * column - pitch, -1
            for i in range(count):
                row, low = uses[i] >> 32, uses[i] & LOW_HALF
                is_new = (before - row) >> 63  # -1 or 0, since rows rise.
                if weighted:
                    term = floats(weights)[low] * load(total, source + 4 * int64s(places)[low])
                else:
                    prefetch_vector(total, source + 4 * (uses[i + ahead] & LOW_HALF))
                    term = load(total, source + 4 * low)
                total = masked(total, ~is_new) + term
                target += pitch & is_new
                store(target, total)
                before = row
            column += lanes

    return compiled(add_up, of_int64s(7)).address
