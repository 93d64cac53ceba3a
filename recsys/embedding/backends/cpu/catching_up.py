"""Bringing an ensemble's rows up to date with the events that they have missed."""

from typing import Any

from recsys.embedding.backends.cpu.job import array_at
from recsys.kernels.memory import (
    exchange_int16,
    floats,
    int16s,
    load,
    prefetch,
    prefetch_row,
    publish_int16,
    read_int16,
    store,
)
from recsys.kernels.simd import LANES, inline, zeros

_AHEAD = 12
_BUSY = -1
"""The stamp of a row that another thread is catching up."""


@inline
def matrix_for(shard: Any, stamp: int) -> Any:
    return floats(shard.matrices + 16 * min(stamp & 0x7FFF, shard.stamp))


@inline
def catch_up(shard: Any, stamp: int, w: int, ema: int) -> None:
    """On float32 rows of whole vectors."""
    matrix, like = matrix_for(shard, stamp), zeros(LANES)
    a, b, c, d = matrix[0], matrix[1], matrix[2], matrix[3]
    if shard.ema_is_zero:
        for at in range(0, 4 * shard.width, 4 * LANES):
            store(w + at, a * load(like, w + at))
        return
    for at in range(0, 4 * shard.width, 4 * LANES):
        fast, slow = load(like, w + at), load(like, ema + at)
        store(w + at, a * fast + b * slow)
        store(ema + at, c * fast + d * slow)


@inline
def catch_up_in_place(shard: Any, ids: Any, low: int, high: int, last: int) -> None:
    """The rows of ids `low` to `high`, which other threads may want too. Valid ids end at `last`.

    Doing this on the way to the lookup means that `ema` leaves memory once a step, not twice.
    """
    w, ema = array_at(shard.arrays, 0).address, array_at(shard.arrays, shard.ema).address
    stamps, current, pitch = shard.stamps, shard.stamp, 4 * shard.width
    for i in range(low, high):
        prefetch(stamps + 2 * ids[min(i + 3 * _AHEAD, last)])
        soon = ids[min(i + _AHEAD, last)]
        prefetch_row(w, pitch, soon)
        if not shard.ema_is_zero:
            prefetch_row(ema if int16s(stamps)[soon] != current else w, pitch, soon)
        row = ids[i]
        while True:
            stamp = read_int16(stamps + 2 * row)
            if stamp == current:
                break
            if stamp != _BUSY and exchange_int16(stamps + 2 * row, stamp, _BUSY):
                catch_up(shard, stamp, w + row * pitch, ema + row * pitch)
                publish_int16(stamps + 2 * row, current)
                break
