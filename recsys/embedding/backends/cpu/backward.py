"""The update kernel: each touched row's gradient is summed and handed to the rule, once.

Rows go through the stages a few at a time, so that their sums stay in the first-level cache.
"""

from typing import Any

from recsys.embedding.backends.cpu.forward import is_valid
from recsys.embedding.backends.cpu.grouping import (
    COUNTS_SIZE,
    LOW_HALF,
    PADDING,
    list_runs,
    list_uses,
    sort_by_row,
)
from recsys.embedding.backends.cpu.job import SHARD_SIZE, job_at, shard_at
from recsys.kernels.memory import call, copy_bytes, int64s, prefetch_row, take_ticket
from recsys.kernels.simd import LANES, inline

_AT_ONCE = 16
_BAGS_AHEAD = 16


def scratch_size(capacity: int, width: int, arrays: int, spares: int, gathered_size: int) -> int:
    """Bytes for one thread: the sort's counts, three lists of uses, a gathered gradient, and
    the rows that `_update_rows` works on.
    """
    lists = COUNTS_SIZE + 24 * (capacity + PADDING)
    rows = 4 * (width + LANES) * (_AT_ONCE * (1 + arrays) + spares) + 8 * (arrays + 2 * PADDING)
    return -(-(lists + gathered_size + rows) // 4096) * 4096


@inline
def _gather_gradient(job: Any, shard: Any, target: int) -> None:
    """Copy the shard's columns into one block. Scattered, they crowd a few sets of the cache."""
    step, pitch = 4 * job.stride, 4 * shard.width
    for feature in range(shard.first_feature, shard.stop_feature):
        source = job.vectors + 4 * int64s(job.columns)[feature]
        for _ in range(job.batch_size):
            prefetch_row(source + _BAGS_AHEAD * step, pitch, 0)
            copy_bytes(target, source, pitch)
            source, target = source + step, target + pitch


@inline
def _update_rows(address: int, source: Any, runs: int, distinct: int, sums: int, lag: bool) -> None:
    """Behind the sums lie the rule's spare rows, each array's copies, and two lists of those."""
    shard = shard_at(address, 0)
    grad, uses, weights, places = source
    width, direct = shard.width, shard.direct
    padded = (width + LANES - 1) // LANES * 4 * LANES
    spares = sums + _AT_ONCE * padded
    first_copy = spares + shard.spares * padded
    copies = first_copy + shard.array_count * _AT_ONCE * padded
    in_order = copies + 8 * shard.array_count
    for i in range(_AT_ONCE * padded // 8):
        int64s(sums)[i] = 0
    for k in range(shard.array_count):
        int64s(copies)[k] = first_copy + k * _AT_ONCE * padded
    for i in range(PADDING):
        int64s(in_order)[i] = i % _AT_ONCE << 32
    arrays, low = shard.addresses if direct else copies, 0
    for first in range(0, distinct, _AT_ONCE):
        some, count = runs + 8 * first, min(_AT_ONCE, distinct - first)
        high, rows = int64s(some)[count - 1] & LOW_HALF, some if direct else in_order
        call(shard.add_up, (grad, uses + 8 * low, high - low, weights, places, sums, width))
        if not direct:
            call(shard.stage, (address, some, count, copies))
        if lag:
            call(shard.catch_up, (address, some, count, arrays, rows))
        call(shard.rule, (arrays, rows, count, sums, spares, width, shard.constants))
        if not direct:
            call(shard.unstage, (address, some, count, copies))
        low = high


def update(address: int) -> None:
    """Every thread runs this on one JOB. A task is one of a shard's 2^k sets of rows."""
    job = job_at(address, 0)
    counts = job.scratch + take_ticket(address + 8) * job.scratch_size
    list_size = 8 * ((job.capacity + PADDING) // 8 * 8)
    lists = counts + COUNTS_SIZE
    places, gathered = lists + 2 * list_size, lists + 3 * list_size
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
        if shard.gathers:
            _gather_gradient(job, shard, gathered)
        count = list_uses(job, shard, numbers[1], numbers[2], int64s(lists), int64s(places))
        uses, runs = sort_by_row(lists, lists + list_size, count, shard.rows, counts)
        distinct = list_runs(int64s(uses), count, int64s(runs))
        grad = gathered if shard.gathers else job.vectors
        source = grad, uses, job.weights + 4 * base if job.weights else 0, places
        record = job.shards + numbers[0] * SHARD_SIZE
        may_lag = shard.stamps != 0 and not (shard.in_place and job.looked_up)
        _update_rows(record, source, runs, distinct, gathered + job.gathered_size, may_lag)
