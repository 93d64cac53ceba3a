"""The update kernel: each touched row's gradient is summed and handed to the rule, once."""

from typing import Any

import numpy as np

from recsys.embedding.backends.cpu.catching_up import catch_up
from recsys.embedding.backends.cpu.forward import is_valid, load_values
from recsys.embedding.backends.cpu.grouping import (
    COUNTS_SIZE,
    LOW_HALF,
    list_runs,
    list_uses,
    sort_by_row,
)
from recsys.embedding.backends.cpu.job import array_at, job_at, shard_at
from recsys.kernels.memory import (
    call,
    floats,
    int16s,
    int32s,
    int64s,
    load,
    prefetch,
    prefetch_row,
    prefetch_vector,
    store,
    take_ticket,
)
from recsys.kernels.random import random_bits
from recsys.kernels.simd import LANES, inline, zeros

_USES_AHEAD = 16
_ROWS_AHEAD = 8


def scratch_size(capacity: int, width: int, rows: int) -> int:
    """Bytes for one thread: three lists of uses, the sort's counts, and `rows` padded rows."""
    lists = 24 * (capacity + 8) + COUNTS_SIZE
    return -(-(lists + rows * (4 * (width + LANES) + 8)) // 4096) * 4096


@inline
def _sum(
    zero: Any, lanes: int, source: Any, low: int, high: int, g: int, column: int, width: int
) -> int:
    """Sum uses `low` to `high` into `g`, for as many blocks of `lanes` columns as still fit."""
    grad, uses, weights, places = source
    while column + lanes <= width:
        total, at = zero, grad + 4 * column
        if weights:
            for i in range(low, high):
                index = uses[i] & LOW_HALF
                total += floats(weights)[index] * load(zero, at + 4 * places[index])
        else:
            for i in range(low, high):
                prefetch_vector(zero, at + 4 * (uses[i + _USES_AHEAD] & LOW_HALF))
                total += load(zero, at + 4 * (uses[i] & LOW_HALF))
        store(g + 4 * column, total)
        column += lanes
    return column


@inline
def _sum_gradient(source: Any, low: int, high: int, g: int, width: int) -> None:
    column = _sum(zeros(64), 64, source, low, high, g, np.int64(0), width)
    if column < width:
        column = _sum(zeros(16), 16, source, low, high, g, column, width)
        if column < width:
            column = _sum(zeros(4), 4, source, low, high, g, column, width)
            _sum(zeros(1), 1, source, low, high, g, column, width)


@inline
def _stage(array: Any, row: int, copy: int) -> None:
    """Copy a row as float32, padded with zeros to whole vectors."""
    store(copy + 4 * LANES * ((array.values - 1) // LANES), zeros(LANES))
    source, size, whole = (
        array.address + row * array.values * array.size,
        array.size,
        array.values // LANES,
    )
    for j in range(whole):
        store(copy + 4 * LANES * j, load_values(zeros(LANES), source + size * LANES * j, size))
    for j in range(whole * LANES, array.values):
        store(copy + 4 * j, load_values(zeros(1), source + size * j, size))


@inline
def _unstage(array: Any, row: int, copy: int) -> None:
    """Copy a row back. bf16 is rounded exactly as by `round_to_bf16`."""
    bits, target = int32s(copy), array.address + row * array.values * array.size
    if array.size == 4:
        for j in range(array.values):
            int32s(target)[j] = bits[j]
        return
    first = array.first_position + row * array.row_positions
    for j in range(array.values):
        finite = bits[j] & 0x7FFFFFFF < 0x7F800000
        noise = random_bits(array.key, first + j) & 0xFFFF if finite else 0
        int16s(target)[j] = (bits[j] + noise) >> 16


@inline
def _bring_up_to_date(shard: Any, row: int, ahead: int, w: int, ema: int) -> None:
    stamps = shard.stamps
    prefetch(stamps + 2 * ahead)
    if int16s(stamps)[row] != shard.stamp:
        catch_up(shard, int16s(stamps)[row], w, ema)
        int16s(stamps)[row] = shard.stamp


@inline
def _update_rows(shard: Any, source: Any, runs: Any, distinct: int, g: int) -> None:
    """Behind the gradient lie the rule's spare rows, a copy of each array's row, and their list."""
    arrays, count, width = shard.arrays, shard.array_count, shard.width
    padded = (width + LANES - 1) // LANES * 4 * LANES
    copies = g + (1 + shard.spares) * padded
    listed = copies + count * padded
    for k in range(count):
        int64s(listed)[k] = copies + k * padded
    store(g + padded - 4 * LANES, zeros(LANES))
    direct, stamps, rule, constants = shard.direct, shard.stamps, shard.rule, shard.constants
    addresses = shard.addresses if direct else listed
    w, ema = int64s(addresses)[0], int64s(addresses)[shard.ema]
    low = np.int64(0)
    for run in range(distinct):
        row, high, ahead = runs[run] >> 32, runs[run] & LOW_HALF, runs[run + _ROWS_AHEAD] >> 32
        if not direct:
            for k in range(count):
                array = array_at(arrays, k)
                prefetch_row(array.address, array.values * array.size, ahead)
                _stage(array, row, copies + k * padded)
        _sum_gradient(source, low, high, g, width)
        at = row * direct
        if stamps:
            _bring_up_to_date(shard, row, ahead, w + at * padded, ema + at * padded)
        call(rule, (addresses, at, ahead * direct, g, width, constants))
        if not direct:
            for k in range(count):
                if array_at(arrays, k).changes:
                    _unstage(array_at(arrays, k), row, copies + k * padded)
        low = high


def update(address: int) -> None:
    """Every thread runs this on one JOB. A task is one of a shard's 2^k sets of rows."""
    job = job_at(address, 0)
    counts = job.scratch + take_ticket(address + 8) * job.scratch_size
    # Prefetching reads a little past a list's end, which lands in what follows it here.
    list_size = 8 * ((job.capacity + 8) // 8 * 8)
    lists = counts + COUNTS_SIZE
    while True:
        task = take_ticket(address)
        if task >= job.task_count:
            return
        numbers = int64s(job.tasks + 24 * task)
        shard = shard_at(job.shards, numbers[0])
        first, stop = shard.first_feature * job.batch_size, shard.stop_feature * job.batch_size
        base = int64s(job.offsets)[first]
        if (
            not is_valid(job, first, stop, shard.rows)
            or int64s(job.offsets)[stop] - base > job.capacity
        ):
            job.failed = 1
            continue
        uses, spare, places = (
            int64s(lists),
            int64s(lists + list_size),
            int64s(lists + 2 * list_size),
        )
        count = list_uses(job, shard, numbers[1], numbers[2], uses, places)
        uses, runs = sort_by_row(uses, spare, count, shard.rows, counts)
        distinct = list_runs(uses, count, runs)
        source = job.vectors, uses, job.weights + 4 * base if job.weights else 0, places
        _update_rows(shard, source, runs, distinct, lists + 3 * list_size)
