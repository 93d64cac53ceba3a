"""The partitions that one rank holds, of any number of tables."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from recsys.embedding.allocation import huge_memory
from recsys.growing import deciding
from recsys.growing.deciding import BLOCK, COUNTERS, JOB, PARTITION
from recsys.growing.growth import WAYS, Growth
from recsys.kernels.simd import compiled
from recsys.kernels.threads import ADDRESS_ONLY, run_on_threads

_KEYS_FOR_A_THREAD = 256


class PartitionState(NamedTuple):
    """What is stored. After writing into it, call `Partitions.loaded`."""

    entries: np.ndarray
    """[rows, 2] int64: each row's key and use. Free rows come last, and have the key 0."""
    waiting: np.ndarray
    """[buckets, WAYS] int32."""
    counters: np.ndarray
    """[1, 8] int64: the `COUNTERS` now, and as they were last reported."""


class Partitions:
    """One rank's parts of the growing tables' maps, laid out for the kernels."""

    def __init__(self, held: Sequence[tuple[Growth, int]]) -> None:
        """Each is given by its table's growth and its number in that table."""
        self.records = np.frombuffer(
            huge_memory(PARTITION.itemsize * len(held) + 1), PARTITION, len(held)
        )
        fields = self.records.view(np.int64).reshape(-1, PARTITION.itemsize // 8)
        counters = fields[:, : 2 * len(COUNTERS)]
        self.states: list[PartitionState] = []
        self._derived: list[np.ndarray] = []
        everything = _in_one_buffer([_layout(growth, number) for growth, number in held])
        for place, ((growth, number), arrays) in enumerate(zip(held, everything, strict=True)):
            rows, leaves = growth.rows_of(number), len(arrays["held_back"])
            stored = {name: arrays.pop(name) for name in ("entries", "waiting")}
            values = {name: array.ctypes.data for name, array in (stored | arrays).items()}
            values |= {"first_row": rows.start, "rows": len(rows), "leaves": leaves}
            values |= {"slot_count": len(arrays["slots"]), "buckets": growth.buckets}
            values |= {"admit_after": growth.admit_after, "lfu": growth.evict == "lfu"}
            values |= {"count_bits": growth.admit_after.bit_length(), "first_held_back": -1}
            for name, value in values.items():
                self.records[name][place] = value
            self.states.append(PartitionState(**stored, counters=counters[place : place + 1]))
            self._derived += arrays.values()

    @property
    def bytes(self) -> int:
        arrays = [*self._derived, *(array for state in self.states for array in state)]
        return sum(array.nbytes for array in arrays)

    def loaded(self) -> None:
        for array in self._derived:
            array.fill(0)
        self.records["first_held_back"], self.records["held_at"] = -1, 0
        for place, state in enumerate(self.states):
            self.records["filled"][place] = np.count_nonzero(state.entries[:, 0])
            compiled(deciding.index, ADDRESS_ONLY).ctypes(self.records[place:].ctypes.data)

    def find(self, keys: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Each key's row, or 0. A value whose place is below 0 is a row already."""
        return self._run(deciding.find, keys, places, 0)

    def admit(
        self, keys: np.ndarray, places: np.ndarray, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """`find` for all of a training step's keys, and the position of each that got a new row.

        The outcome doesn't depend on the keys' order.
        """
        rows = self._run(deciding.find, keys, places, step)
        missed = np.flatnonzero(rows == 0)
        missed = missed[np.argsort(keys[missed])]
        found = self._run(deciding.admit, keys[missed], places[missed], step)
        rows[missed] = np.abs(found)
        return rows, missed[found < 0]

    def _run(
        self, kernel: Callable[[int], None], keys: np.ndarray, places: np.ndarray, step: int
    ) -> np.ndarray:
        keys, places = (np.ascontiguousarray(it, np.int64) for it in (keys, places))
        threads = min(torch.get_num_threads(), len(self.records), len(keys) // _KEYS_FOR_A_THREAD)
        tasks = 1 << max(threads - 1, 0).bit_length()
        rows, lists = keys.copy(), np.empty((tasks, len(keys)), np.int32)
        first, *arrays, last = (it.ctypes.data for it in (self.records, keys, places, rows, lists))
        job = np.array([(0, tasks, first, len(keys), *arrays, step, last)], JOB)
        run_on_threads(compiled(kernel, ADDRESS_ONLY), job.ctypes.data, threads)
        return rows


def _layout(growth: Growth, number: int) -> dict[str, np.dtype]:
    rows = len(growth.rows_of(number))
    leaves = 1 << ((rows - 1) // BLOCK).bit_length()
    return {
        "entries": np.dtype((np.int64, (rows, 2))),
        "waiting": np.dtype((np.int32, (growth.buckets, WAYS))),
        "slots": np.dtype((np.int32, (3 * rows // 2 + 2,))),
        "tree": np.dtype((np.int64, (2 * leaves,))),
        "held_back": np.dtype((np.int32, (leaves,))),
    }


def _in_one_buffer(layouts: Sequence[dict[str, np.dtype]]) -> Iterator[dict[str, np.ndarray]]:
    """Zeros, each starting on a cache line, that together fill huge pages."""
    sizes = [-(-it.itemsize // 64) * 64 for layout in layouts for it in layout.values()]
    memory, starts = huge_memory(64 + sum(sizes)), accumulate(sizes, initial=0)
    for layout in layouts:
        yield {name: np.frombuffer(memory, it, 1, next(starts))[0] for name, it in layout.items()}
