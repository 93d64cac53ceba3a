"""The lookup kernel. A bag is summed in registers, a block of columns at a time."""

from typing import Any

import numpy as np

from recsys.embedding.backends.cpu.catching_up import catch_up_in_place, matrix_for
from recsys.embedding.backends.cpu.job import array_at, job_at, shard_at
from recsys.kernels.memory import (
    floats,
    int16s,
    int64s,
    load,
    load_bf16,
    prefetch,
    prefetch_vector,
    store,
    stream,
    take_ticket,
)
from recsys.kernels.simd import inline, zeros

_AHEAD = 16
"""How many ids early a row is prefetched."""


@inline
def load_values(like: Any, address: int, size: int) -> Any:
    return load(like, address) if size == 4 else load_bf16(like, address)


@inline
def is_valid(job: Any, first: int, stop: int, rows: int) -> bool:
    """Whether bags `first` to `stop` lie within the ids, and their ids within the shard."""
    offsets, ids = int64s(job.offsets), int64s(job.ids)
    signs = offsets[first] | (job.id_count - offsets[stop])
    for bag in range(first, stop):
        signs |= offsets[bag + 1] - offsets[bag]
    if signs >= 0:
        for i in range(offsets[first], offsets[stop]):
            signs |= ids[i] | (rows - 1 - ids[i])
    return signs >= 0


@inline
def _plain_sum(total: Any, table: int, pitch: int, ids: Any, low: int, high: int, last: int) -> Any:
    for i in range(low, high):
        prefetch_vector(total, table + ids[min(i + _AHEAD, last)] * pitch)
        total += load(total, table + ids[i] * pitch)
    return total


@inline
def _any_sum(total: Any, job: Any, shard: Any, column: int, low: int, high: int) -> Any:
    """As `_plain_sum`, with weighted ids, bf16, and the ensemble's rows caught up on the way."""
    weight, ema = array_at(shard.arrays, 0), array_at(shard.arrays, shard.ema)
    ids, last, width, stamps = int64s(job.ids), job.id_count - 1, shard.width, shard.stamps
    for i in range(low, high):
        here, ahead = ids[i], ids[min(i + _AHEAD, last)]
        at, soon = here * width + column, ahead * width + column
        prefetch_vector(total, weight.address + soon * weight.size)
        row = load_values(total, weight.address + at * weight.size, weight.size)
        if stamps:
            prefetch(stamps + 2 * ahead)
            prefetch_vector(total, ema.address + soon * ema.size)
            matrix = matrix_for(shard, int16s(stamps)[here])
            row = matrix[0] * row + matrix[1] * load_values(
                total, ema.address + at * ema.size, ema.size
            )
        total += row * floats(job.weights)[i] if job.weights else row
    return total


@inline
def _fill(
    zero: Any, lanes: int, job: Any, shard: Any, out: int, column: int, first: int, stop: int
) -> int:
    """Fill as many blocks of `lanes` columns as still fit, for a range of bags (unpooled: ids)."""
    blocks = (shard.width - column) // lanes
    if blocks == 0:
        return column
    weight = array_at(shard.arrays, 0)
    # In training the rows are about to be written anyway. Evaluation must leave them as they are.
    in_place = job.training and shard.stamps and shard.direct
    plain = weight.size == 4 and (in_place or not shard.stamps) and not job.weights
    table, pitch, step = weight.address, 4 * shard.width, 4 * job.stride
    ids, offsets, last = int64s(job.ids), int64s(job.offsets), job.id_count - 1
    pooled, streams, end = job.pooled, job.streams and lanes >= 16, column + blocks * lanes
    last_valid = (offsets[stop] if pooled else stop) - 1
    for bag in range(first, stop):
        low, high = (offsets[bag], offsets[bag + 1]) if pooled else (bag, bag + 1)
        if in_place and column == 0:
            catch_up_in_place(shard, ids, low, high, last_valid)
        at = column
        while at < end:
            if plain:
                total = _plain_sum(zero, table + 4 * at, pitch, ids, low, high, last)
            else:
                total = _any_sum(zero, job, shard, at, low, high)
            if streams:
                stream(out + bag * step + 4 * at, total)
            else:
                store(out + bag * step + 4 * at, total)
            at += lanes
    return end


def look_up(address: int) -> None:
    """Every thread runs this on one JOB. A task is a range of one feature's bags."""
    job = job_at(address, 0)
    while True:
        task = take_ticket(address)
        if task >= job.task_count:
            return
        numbers = int64s(job.tasks + 24 * task)
        feature = numbers[0]
        base = feature * job.batch_size
        first, stop = base + numbers[1], base + numbers[2]
        shard = shard_at(job.shards, int64s(job.shard_of_feature)[feature])
        if not is_valid(job, first, stop, shard.rows):
            job.failed = 1
            continue
        out = job.vectors
        if job.pooled:
            out += 4 * (int64s(job.columns)[feature] - base * job.stride)
        else:
            first, stop = int64s(job.offsets)[first], int64s(job.offsets)[stop]
        column = _fill(zeros(64), 64, job, shard, out, np.int64(0), first, stop)
        column = _fill(zeros(32), 32, job, shard, out, column, first, stop)
        column = _fill(zeros(16), 16, job, shard, out, column, first, stop)
        column = _fill(zeros(4), 4, job, shard, out, column, first, stop)
        _fill(zeros(1), 1, job, shard, out, column, first, stop)
