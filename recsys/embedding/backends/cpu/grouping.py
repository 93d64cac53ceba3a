"""Bringing the uses of each row together, in the order in which they occur in the batch.

That order is the same for any number of threads, so sums are too. A use is one int64: the row in
the high half, and in the low half where its gradient is.
"""

from typing import Any

import numpy as np

from recsys.kernels.memory import int32s, int64s
from recsys.kernels.simd import inline

LOW_HALF = 2**32 - 1
PADDING = 128
"""Entries behind the end of a list that prefetching may read."""
_DIGIT_BITS, _MAX_DIGIT_BITS = 11, 17
"""The counts of the first fit the first-level cache, and those of the second the next."""
COUNTS_SIZE = 4 << _MAX_DIGIT_BITS


@inline
def list_uses(job: Any, shard: Any, part: int, parts: int, uses: Any, places: Any) -> int:
    """List the uses of this part's rows, and return their number.

    The low half is the gradient's offset in floats; with weighted ids it is the id's index among
    the shard's, and `places` has the offset.
    """
    ids, offsets, size = int64s(job.ids), int64s(job.offsets), job.batch_size
    base, stride = offsets[shard.first_feature * size], shard.width if shard.gathers else job.stride
    weighted, pooled, count = job.weights != 0, job.pooled, 0
    for feature in range(shard.first_feature, shard.stop_feature):
        place = int64s(job.columns)[feature]
        if shard.gathers:
            place = (feature - shard.first_feature) * size * stride
        for bag in range(feature * size, (feature + 1) * size):
            first, stop = offsets[bag], offsets[bag + 1]
            if pooled and parts == 1 and not weighted:
                for i in range(first, stop):
                    uses[i - base] = ids[i] << 32 | place
                first, count = stop, stop - base
            for i in range(first, stop):
                row, low = ids[i], place if pooled else i * stride
                if weighted:
                    places[i - base] = low
                    low = i - base
                uses[count] = row << 32 | low
                # Runs of 32 rows stay with one thread, so that no cache line is shared.
                count += (row >> 5) & (parts - 1) == part
            place += stride
    return count


@inline
def sort_by_row(
    source: int, target: int, count: int, rows: int, counts_address: int
) -> tuple[int, int]:
    """A stable radix sort. Returns the list that holds the result, and the other one."""
    counts = int32s(counts_address)
    bits = 1
    while rows > 1 << bits:
        bits += 1
    passes = (bits + _DIGIT_BITS - 1) // _DIGIT_BITS
    if bits <= _MAX_DIGIT_BITS and 1 << bits <= 2 * count:
        passes = 1
    digit_bits = (bits + passes - 1) // passes
    mask = (1 << digit_bits) - 1
    for shift in range(32, 32 + bits, digit_bits):
        uses, spare = int64s(source), int64s(target)
        for digit in range(mask + 1):
            counts[digit] = 0
        for i in range(count):
            counts[(uses[i] >> shift) & mask] += np.int32(1)
        start = 0
        for digit in range(mask + 1):
            counts[digit], start = start, start + counts[digit]
        for i in range(count):
            use = uses[i]
            digit = (use >> shift) & mask
            slot = counts[digit]
            counts[digit] = slot + 1
            spare[slot] = use
        source, target = target, source
    return source, target


@inline
def list_runs(uses: Any, count: int, runs: Any) -> int:
    """For each distinct row: the row in the high half, and where its uses end in the low half."""
    distinct = 0
    uses[count] = -1
    for i in range(count):
        row = uses[i] >> 32
        runs[distinct] = row << 32 | (i + 1)
        distinct += row != uses[i + 1] >> 32
    return distinct
