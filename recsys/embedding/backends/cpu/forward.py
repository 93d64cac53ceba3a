"""The lookup kernel. A bag is summed in registers, a block of columns at a time."""

import functools
from types import FunctionType
from typing import Any, Literal

from recsys.embedding.backends.cpu.catching_up import catch_up_shared, matrix_for
from recsys.embedding.backends.cpu.job import array_at, job_at, shard_at
from recsys.kernels.memory import (
    call,
    floats,
    int16s,
    int64s,
    load,
    load_bf16,
    of_int64s,
    prefetch,
    prefetch_vector,
    stack_bytes,
    store,
    stream,
    take_ticket,
)
from recsys.kernels.rules.for_numba import GROUP, block_reader
from recsys.kernels.rules.program import Program
from recsys.kernels.simd import compiled, inline, masked, zeros

_BAGS_AHEAD = 8
Events = Literal["none", "in registers", "in place"]
"""Where rows are caught up. In place, the slow weights leave memory once a step and not twice.
That needs float32 rows of whole vectors, and training: evaluation must leave rows as they are.
"""
prepare: Any = None
read: Any = None
"""Each lookup of a lazy rule is compiled with its `BlockReader`'s functions in their place."""


@inline
def load_values(like: Any, address: int, size: int) -> Any:
    """Load a vector of fp32 or bf16 values, by their `size` in bytes."""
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


@functools.cache
def filler(
    lanes: int,
    only_width: int,
    size: int,
    events: Events,
    ema_size: int,
    weighted: bool,
    reader: tuple[Program, tuple[int, ...]] | None = None,
) -> int:
    """The address of a function that fills the output of a range of bags, or of unpooled ids.

    The sizes are the bytes in a value, and `ema_size` is 0 if it need not be read. `only_width` is
    0 for a function that takes any. `reader` holds the arguments of `block_reader`.
    """
    in_registers, in_place = events == "in registers", events == "in place"
    # Ids by which a row is prefetched early. Rows that are in the cache pass in a few cycles.
    ahead, span = (128 if lanes <= 16 else 64) // (2 if ema_size else 1), max(1, lanes * size // 4)
    reading = reader and block_reader(*reader)
    room_size = reading.room if reading else 0

    def fill(address: int, index: int, out: int, first: int, stop: int) -> None:
        job = job_at(address, 0)
        shard, zero = shard_at(job.shards, index), zeros(lanes)
        table, ema = array_at(shard.arrays, 0).address, array_at(shard.arrays, shard.ema).address
        ids, offsets, weights = int64s(job.ids), int64s(job.offsets), floats(job.weights)
        width, step, pooled, streams = (
            only_width or shard.width,
            4 * job.stride,
            job.pooled,
            job.streams,
        )
        stamps, current = shard.stamps, shard.stamp
        arrays, constants = shard.addresses, shard.reading
        room, group = stack_bytes(room_size), -GROUP
        last = (offsets[stop] if pooled else stop) - 1
        for bag in range(first, stop):
            low, high = (offsets[bag], offsets[bag + 1]) if pooled else (bag, bag + 1)
            column = 0
            while column < width:
                column = min(column, width - lanes)
                total = zero
                for i in range(low, high):
                    at, soon = ids[i] * width + column, ids[min(i + ahead, last)]
                    coming = soon * width + column
                    prefetch_vector(zeros(span), table + coming * size)
                    if in_registers or in_place:
                        prefetch(stamps + 2 * ids[min(i + 2 * ahead, last)])
                    if ema_size:
                        is_late = int16s(stamps)[soon] != current
                        prefetch_vector(zero, ema + coming * ema_size * is_late)
                    if in_place:
                        catch_up_shared(shard, ids[i], table, ema, 4 * width)
                    if room_size:
                        if not 0 <= i - group < GROUP:
                            group = i
                            prepare(room, arrays, constants, ids, group, last)
                        row = read(zero, room, i - group, arrays, constants, at, coming)
                    else:
                        row = load_values(zero, table + at * size, size)
                    if in_registers:
                        stamp = int16s(stamps)[ids[i]]
                        matrix, late = matrix_for(shard, stamp), stamp != current
                        row *= matrix[0]
                        if ema_size:
                            # A row that is up to date reads row 0, from the cache, and drops it.
                            slow = load_values(zero, ema + at * ema_size * late, ema_size)
                            row += matrix[1] * masked(slow, 0 - late)
                    total += row * weights[i] if weighted else row
                target = out + bag * step + 4 * column
                if lanes >= 16 and streams:
                    stream(target, total)
                else:
                    prefetch_vector(zero, target + _BAGS_AHEAD * step)
                    store(target, total)
                column += lanes

    if reading:
        # Numba's cache can't know a function that is closed over, but can a global by this name.
        names = fill.__globals__ | {"prepare": reading.prepare, "read": reading.read}
        fill = FunctionType(fill.__code__, names, closure=fill.__closure__)
        fill.__qualname__ += f"_{reading.read.__name__}"
    return compiled(fill, of_int64s(5)).address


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
        index = int64s(job.shard_of_feature)[feature]
        shard = shard_at(job.shards, index)
        if not is_valid(job, first, stop, shard.rows):
            job.failed = 1
            continue
        out = job.vectors
        if job.pooled:
            out += 4 * (int64s(job.columns)[feature] - base * job.stride)
        else:
            first, stop = int64s(job.offsets)[first], int64s(job.offsets)[stop]
        call(shard.fill, (address, index, out, first, stop))
