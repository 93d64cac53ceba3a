"""Float32 copies of rows that a rule can't update in place: bf16, or not whole vectors wide."""

from recsys.embedding.backends.cpu.forward import load_values
from recsys.embedding.backends.cpu.job import array_at, shard_at
from recsys.kernels.memory import int16s, int32s, int64s, prefetch_row, store
from recsys.kernels.random import random_bits
from recsys.kernels.rules.for_numba import ROWS_AHEAD
from recsys.kernels.simd import LANES, zeros


def stage(address: int, runs: int, count: int, copies: int) -> None:
    """Copy the rows of `count` runs to the arrays listed at `copies`, padded with zeros."""
    shard, rows = shard_at(address, 0), int64s(runs)
    for k in range(shard.array_count):
        array, copy = array_at(shard.arrays, k), int64s(copies)[k]
        size, values, pitch = array.size, array.values, array.copy_pitch
        whole = values // LANES * LANES
        for run in range(count):
            prefetch_row(array.address, values * size, rows[run + ROWS_AHEAD] >> 32)
            source = array.address + (rows[run] >> 32) * values * size
            if pitch > 4 * values:
                store(copy + 4 * whole, zeros(LANES))
            for j in range(0, whole, LANES):
                store(copy + 4 * j, load_values(zeros(LANES), source + size * j, size))
            for j in range(whole, values):
                store(copy + 4 * j, load_values(zeros(1), source + size * j, size))
            copy += pitch


def unstage(address: int, runs: int, count: int, copies: int) -> None:
    """Copy them back. bf16 is rounded exactly as by `round_to_bf16`."""
    shard = shard_at(address, 0)
    for k in range(shard.array_count):
        array = array_at(shard.arrays, k)
        size, values, key = array.size, array.values, array.key
        for run in range(count * array.changes):
            row, bits = int64s(runs)[run] >> 32, int32s(int64s(copies)[k] + run * array.copy_pitch)
            target = array.address + row * values * size
            if size == 4:
                for j in range(values):
                    int32s(target)[j] = bits[j]
                continue
            first = array.first_position + row * array.row_positions
            for j in range(values):
                finite = bits[j] & 0x7FFFFFFF < 0x7F800000
                noise = random_bits(key, first + j) & 0xFFFF if finite else 0
                int16s(target)[j] = (bits[j] + noise) >> 16
