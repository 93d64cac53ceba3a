"""Bringing an ensemble's rows up to date with the events that they have missed."""

from typing import Any

from recsys.embedding.backends.cpu.job import shard_at
from recsys.kernels.memory import floats, int16s, int64s, load, prefetch, prefetch_row, store
from recsys.kernels.rules.for_numba import ROWS_AHEAD
from recsys.kernels.simd import LANES, inline, zeros


@inline
def matrix_for(shard: Any, stamp: int) -> Any:
    return floats(shard.matrices + 16 * min(stamp & 0x7FFF, shard.stamp))


def catch_up(address: int, runs: int, count: int, arrays: int, places: int) -> None:
    """The rows of `count` runs, which lie in float32 `arrays` at the rows listed in `places`."""
    shard, like = shard_at(address, 0), zeros(LANES)
    stamps, current, rows = int16s(shard.stamps), shard.stamp, int64s(runs)
    pitch = (shard.width + LANES - 1) // LANES * 4 * LANES
    weights, averages = int64s(arrays)[0], int64s(arrays)[shard.ema]
    for run in range(count):
        row, place = rows[run] >> 32, int64s(places)[run] >> 32
        prefetch(shard.stamps + 2 * (rows[run + 2 * ROWS_AHEAD] >> 32))
        if shard.direct and not shard.ema_is_zero:
            soon = rows[run + ROWS_AHEAD] >> 32
            prefetch_row(averages, pitch, soon * (stamps[soon] != current))
        if stamps[row] == current:
            continue
        matrix, w, ema = (
            matrix_for(shard, stamps[row]),
            weights + place * pitch,
            averages + place * pitch,
        )
        a, b, c, d = matrix[0], matrix[1], matrix[2], matrix[3]
        stamps[row] = current
        for at in range(0, pitch, 4 * LANES):
            fast = load(like, w + at)
            if shard.ema_is_zero:
                store(w + at, a * fast)
            else:
                slow = load(like, ema + at)
                store(w + at, a * fast + b * slow)
                store(ema + at, c * fast + d * slow)
