"""Bringing an ensemble's rows up to date with the events that they have missed."""

from typing import Any

from recsys.embedding.backends.cpu.job import shard_at
from recsys.kernels.memory import (
    exchange_int16,
    floats,
    int16s,
    int64s,
    load,
    prefetch,
    publish_int16,
    read_int16,
    store,
)
from recsys.kernels.rules.for_numba import ROWS_AHEAD
from recsys.kernels.simd import LANES, inline, zeros

_BUSY = -1
"""The stamp of a row that another thread is catching up."""


@inline
def matrix_for(shard: Any, stamp: int) -> Any:
    """The matrix that catches up a row with this stamp."""
    return floats(shard.matrices + 16 * min(stamp & 0x7FFF, shard.stamp))


@inline
def _catch_up_row(shard: Any, stamp: int, w: int, ema: int, pitch: int) -> None:
    matrix, like = matrix_for(shard, stamp), zeros(LANES)
    a, b, c, d = matrix[0], matrix[1], matrix[2], matrix[3]
    if shard.ema_is_zero:
        for at in range(0, pitch, 4 * LANES):
            store(w + at, a * load(like, w + at))
        return
    for at in range(0, pitch, 4 * LANES):
        fast, slow = load(like, w + at), load(like, ema + at)
        store(w + at, a * fast + b * slow)
        store(ema + at, c * fast + d * slow)


@inline
def catch_up_shared(shard: Any, row: int, w: int, ema: int, pitch: int) -> None:
    """A row of float32 arrays, in place, which other threads may want too."""
    place = shard.stamps + 2 * row
    stamp = read_int16(place)
    while stamp != shard.stamp:
        if stamp != _BUSY and exchange_int16(place, stamp, _BUSY):
            _catch_up_row(shard, stamp, w + row * pitch, ema + row * pitch, pitch)
            publish_int16(place, shard.stamp)
        stamp = read_int16(place)


def catch_up(address: int, runs: int, count: int, arrays: int, places: int) -> None:
    """The rows of `count` runs, which lie in float32 `arrays` at the rows listed in `places`."""
    shard = shard_at(address, 0)
    stamps, rows = int16s(shard.stamps), int64s(runs)
    pitch = (shard.width + LANES - 1) // LANES * 4 * LANES
    w, ema = int64s(arrays)[0], int64s(arrays)[shard.ema]
    for run in range(count):
        row, at = rows[run] >> 32, (int64s(places)[run] >> 32) * pitch
        prefetch(shard.stamps + 2 * (rows[run + ROWS_AHEAD] >> 32))
        if stamps[row] != shard.stamp:
            _catch_up_row(shard, stamps[row], w + at, ema + at, pitch)
            stamps[row] = shard.stamp
