"""The partitions that one rank holds, of any number of tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recsys.growing import deciding
from recsys.growing.deciding import BLOCK, COUNTERS, JOB, PARTITION
from recsys.growing.growth import WAYS, Growth
from recsys.kernels.simd import compiled
from recsys.kernels.threads import ADDRESS_ONLY


class PartitionState(NamedTuple):
    """What is stored. After writing into it, call `Partitions.loaded`."""

    entries: np.ndarray
    """[rows, 2] int64: each row's key and use. Free rows come last, and have the key 0."""
    waiting: np.ndarray
    """[buckets, WAYS] int32."""
    counters: np.ndarray
    """[1, 8] int64: the `COUNTERS` now, and as they were last reported."""


class Partitions:
    def __init__(self, held: Sequence[tuple[Growth, int]]) -> None:
        """Each is given by its table's growth and its number in that table."""
        self.records = np.zeros(len(held), PARTITION)
        fields = self.records.view(np.int64).reshape(-1, PARTITION.itemsize // 8)
        counters = fields[:, : 2 * len(COUNTERS)]
        self.states: list[PartitionState] = []
        self._derived: list[np.ndarray] = []
        for place, (growth, number) in enumerate(held):
            rows = growth.rows_of(number)
            leaves = 1 << ((len(rows) - 1) // BLOCK).bit_length()
            stored: dict[str, np.ndarray] = {
                "entries": np.zeros((len(rows), 2), np.int64),
                "waiting": np.zeros((growth.buckets, WAYS), np.int32),
            }
            derived: dict[str, np.ndarray] = {
                "slots": np.zeros(3 * len(rows) // 2 + 2, np.int32),
                "tree": np.zeros(2 * leaves, np.int64),
                "held_back": np.zeros(leaves, np.int32),
            }
            values = {name: array.ctypes.data for name, array in (stored | derived).items()}
            values |= {"first_row": rows.start, "rows": len(rows), "leaves": leaves}
            values |= {"slot_count": len(derived["slots"]), "buckets": growth.buckets}
            values |= {"admit_after": growth.admit_after, "lfu": growth.evict == "lfu"}
            values |= {"count_bits": growth.admit_after.bit_length(), "first_held_back": -1}
            for name, value in values.items():
                self.records[name][place] = value
            self.states.append(PartitionState(**stored, counters=counters[place : place + 1]))
            self._derived += derived.values()

    @property
    def bytes(self) -> int:
        arrays = [*self._derived, *(array for state in self.states for array in state)]
        return sum(array.nbytes for array in arrays)

    def loaded(self) -> None:
        for array in self._derived:
            array.fill(0)
        self.records["first_held_back"] = -1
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
        missed = np.flatnonzero((rows == 0) & (keys != 0) & (places >= 0))
        missed = missed[np.argsort(keys[missed])]
        keys, places = keys[missed], places[missed]
        admitted = missed[self._run(deciding.admit, keys, places, step) > 0]
        rows[missed] = found = self.find(keys, places)
        self.records["on_row_0"] += np.bincount(places[found == 0], minlength=len(self.records))
        return rows, admitted

    def _run(
        self, kernel: Callable[[int], None], keys: np.ndarray, places: np.ndarray, step: int
    ) -> np.ndarray:
        keys, places = (np.ascontiguousarray(it, np.int64) for it in (keys, places))
        rows = keys.copy()
        arrays = (it.ctypes.data for it in (keys, places, rows))
        job = np.array([(self.records.ctypes.data, len(keys), *arrays, step)], JOB)
        compiled(kernel, ADDRESS_ONLY).ctypes(job.ctypes.data)
        return rows
