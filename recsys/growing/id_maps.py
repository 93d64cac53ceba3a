"""The growing tables' maps from keys to rows, whose partitions are spread over the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recsys import distributed
from recsys.growing.deciding import COUNTERS
from recsys.growing.growth import PARTITION_SHIFT, Growth
from recsys.growing.partitions import Partitions, PartitionState


class Admitted(NamedTuple):
    """The ids that got a row in a step, table after table."""

    starts: np.ndarray
    keys: np.ndarray
    rows: np.ndarray

    def of(self, table: int) -> tuple[np.ndarray, np.ndarray]:
        its = slice(self.starts[table], self.starts[table + 1])
        return self.keys[its], self.rows[its]


class IdMaps:
    """All ranks must call every method but `held` and `loaded`.

    Keys come as runs, each of one table. A run of no growing table holds rows, which stay.
    """

    def __init__(self, growths: Mapping[str, Growth]) -> None:
        self.growths = dict(growths)
        everywhere = [(name, i) for name in growths for i in range(growths[name].partitions)]
        # Partition `p` of all tables' is on rank `p % world_size`, at the place `p // world_size`.
        self._held = everywhere[distributed.rank() :: distributed.world_size()]
        self._partitions = Partitions([(growths[name], i) for name, i in self._held])
        self._small = np.min_scalar_type(len(everywhere))  # NumPy sorts 16 bits by counting.
        self._firsts = {name: first for first, (name, i) in enumerate(everywhere) if i == 0}

    def held(self) -> Iterator[tuple[str, int, PartitionState]]:
        """This rank's partitions, each with its table and its number there."""
        return ((*it, state) for it, state in zip(self._held, self._partitions.states, strict=True))

    def loaded(self) -> None:
        """Call after writing into what is `held`."""
        self._partitions.loaded()

    @property
    def bytes(self) -> int:
        """On this rank."""
        return self._partitions.bytes

    def find(self, keys: np.ndarray, tables: Sequence[str], lengths: Sequence[int]) -> np.ndarray:
        """Each key's row, or 0. It changes nothing."""
        return self._ask(keys, self._partitions_of(keys, tables, lengths), 0)[0]

    def admit(
        self, keys: np.ndarray, tables: Sequence[str], lengths: Sequence[int], step: int
    ) -> tuple[np.ndarray, Admitted]:
        """`find` for a training step, counted from 1. All ranks hear of all who are admitted."""
        rows, new = self._ask(keys, self._partitions_of(keys, tables, lengths), step)
        partitions, new_keys, new_rows = new.take(
            np.argsort(new[0].astype(self._small), kind="stable"), axis=1
        )
        starts = np.append(np.searchsorted(partitions, [*self._firsts.values()]), len(partitions))
        return rows, Admitted(starts, new_keys, new_rows)

    def statistics(self, recent: bool = False) -> dict[str, dict[str, float]]:
        """Of the whole run's training, or of the steps since the last `recent` ones."""
        records = self._partitions.records
        counts = {name: records[name] - recent * records[f"reported_{name}"] for name in COUNTERS}
        for name in COUNTERS if recent else ():
            records[f"reported_{name}"] = records[name]
        mine = np.stack([records["filled"], *counts.values()], axis=1)
        totals = {name: np.zeros(mine.shape[1], np.int64) for name in self.growths}
        for held, its in distributed.gather_objects((self._held, mine)):
            for (name, _), row in zip(held, its, strict=True):
                totals[name] += row
        return {
            name: {
                "ids": ids,
                "occupancy": ids / (self.growths[name].capacity - 1),
                "admissions": admissions,
                "evictions": evictions,
                "row_0_share": on_row_0 / max(lookups, 1),
            }
            for name, total in totals.items()
            for ids, lookups, on_row_0, admissions, evictions in [total.tolist()]
        }

    def _partitions_of(
        self, keys: np.ndarray, tables: Sequence[str], lengths: Sequence[int]
    ) -> np.ndarray:
        partitions = np.repeat([self._firsts.get(name, -1) for name in tables], lengths)
        masks = [
            self.growths[name].partitions - 1 if name in self.growths else 0 for name in tables
        ]
        if any(masks):
            partitions += keys >> PARTITION_SHIFT & np.repeat(masks, lengths)
        return partitions

    def _ask(
        self, keys: np.ndarray, partitions: np.ndarray, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and [3, admitted]: the partitions, keys and rows of all ranks' newcomers."""
        ranks = distributed.world_size()
        if ranks == 1:
            return self._answer(keys, partitions, step)
        asked = np.flatnonzero(partitions >= 0)
        places, owners = np.divmod(partitions[asked], ranks)
        order = np.argsort(owners.astype(np.int16), kind="stable")
        asked, sizes = asked[order], np.bincount(owners, minlength=ranks)
        pairs = np.stack([keys[asked], places[order]], axis=1)
        heard = distributed.exchange(np.split(pairs, sizes.cumsum()[:-1]))
        theirs = np.concatenate(heard).reshape(-1, 2)
        found, new = self._answer(theirs[:, 0], theirs[:, 1], step)
        ends = np.cumsum([len(its) // 2 for its in heard])
        answers = distributed.exchange([np.append(its, new) for its in np.split(found, ends[:-1])])
        found_and_new = [np.split(its, [size]) for its, size in zip(answers, sizes, strict=True)]
        rows = keys.copy()
        rows[asked] = np.concatenate([found for found, _ in found_and_new])
        return rows, np.concatenate([new.reshape(3, -1) for _, new in found_and_new], axis=1)

    def _answer(
        self, keys: np.ndarray, places: np.ndarray, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if not step:
            return self._partitions.find(keys, places), np.zeros((3, 0), np.int64)
        rows, new = self._partitions.admit(keys, places, step)
        return rows, np.stack(
            [places[new] * distributed.world_size() + distributed.rank(), keys[new], rows[new]]
        )
