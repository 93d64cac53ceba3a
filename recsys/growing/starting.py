"""New ids' rows in all plain shards at once, as a call for each costs more than its work."""

from collections.abc import Sequence

import numba
import numpy as np
import torch

from recsys.embedding import Constant, Uniform
from recsys.embedding.init.policy import key_of
from recsys.embedding.shard import Shard
from recsys.growing.id_maps import Admitted
from recsys.kernels.memory import floats, int16s, int64s, prefetch, record_in
from recsys.kernels.random import uniform_at
from recsys.kernels.simd import compiled
from recsys.kernels.threads import ADDRESS_ONLY
from recsys.optim.backlog import STAMP
from recsys.optim.lazy import RATES, STEPS

_ARRAY = np.dtype(
    [
        *((name, np.int64) for name in ("table", "address", "first_row", "rows", "first_col")),
        *((name, np.int64) for name in ("cols", "key", "stamp")),
        *((name, np.float32) for name in ("scale", "shift")),
    ],
    align=True,
)
"""A row of it becomes `u * scale + shift`; or with a `stamp` of 0 or more, that int16."""
_array = record_in(numba.from_dtype(_ARRAY))


def _start_rows(address: int) -> None:
    job = int64s(address)
    starts, keys, rows = int64s(job[2]), int64s(job[3]), int64s(job[4])
    for number in range(job[1]):
        array = _array(job[0], number)
        cols, values, stop = array.cols, floats(array.address), starts[array.table + 1]
        for i in range(starts[array.table], stop):
            prefetch(array.address + 4 * cols * (rows[min(i + 8, stop - 1)] - array.first_row))
            row, first = rows[i] - array.first_row, keys[i] + array.first_col
            if row < 0 or row >= array.rows:
                continue
            if array.stamp >= 0:
                int16s(array.address)[row] = array.stamp
                continue
            key, scale, shift = array.key, array.scale, array.shift
            for col in range(cols):
                values[row * cols + col] = uniform_at(key, first + col) * scale + shift


class Starter:
    """Does as `Shard.restart`, to which it leaves GPUs, bf16 and other init policies."""

    def __init__(self, shards: Sequence[Sequence[Shard]]) -> None:
        """Of each table, in the order of `Admitted.starts`."""
        self._others: list[tuple[int, Shard]] = []
        self._stamped: dict[int, tuple[Shard, str]] = {}
        arrays: list[tuple[float, ...]] = []
        self._all = [(table, it) for table, its in enumerate(shards) for it in its]
        for table, shard in self._all:
            if (line := _line_of(shard)) is None:
                self._others.append((table, shard))
                continue
            for name, array in shard.arrays.items():
                if name in (STAMP, STEPS, RATES):
                    self._stamped[len(arrays)] = shard, name
                place = (table, array.data_ptr(), shard.row_start, shard.rows, shard.col_start)
                fill = line if name in shard.begin_as_weights else (0, 0)
                cols = shard.cols if array.dim() == 2 else 1
                arrays.append((*place, cols, key_of(shard.seed, shard.table), -1, *fill))
        self._arrays = np.array(arrays, _ARRAY)

    def start(self, new: Admitted) -> None:
        for place, (shard, name) in self._stamped.items():
            self._arrays["stamp" if name == STAMP else "shift"][place] = shard.fresh(name)
        addresses = (it.ctypes.data for it in new)
        job = np.array([self._arrays.ctypes.data, len(self._arrays), *addresses], np.int64)
        compiled(_start_rows, ADDRESS_ONLY).ctypes(job.ctypes.data)
        for table, shard in self._others:
            shard.restart(*new.of(table))
        for table, shard in self._all:
            if shard.written is not None:
                shard.note_restarted(new.of(table)[1])


def _line_of(shard: Shard) -> tuple[float, float] | None:
    """The scale and the shift of its initial weights, if the kernel can serve it."""
    values = (array for name, array in shard.arrays.items() if name != STAMP)
    if shard.device.type != "cpu" or not all(
        it.dtype == torch.float32 and it.is_contiguous() for it in values
    ):
        return None
    init = shard.spec.options.init
    if type(init) is Uniform:
        low, high = init.limits(shard.spec.region.table_shape[0])
        return high - low, low
    return (0, init.value) if type(init) is Constant else None
