"""Which mixes of candidates are worth placing on ranks.

As in TorchRec's greedy proposer, every table starts with its cheapest candidate, and the table
with the largest shard then moves on to its next one, again and again. Last come the mixes in which
all tables have one type. Placing every mix would take time quadratic in the number of tables, so
each gets a lower bound on its busiest rank's work, and most are ruled out by that alone.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from torchrec.distributed.planner.types import Storage

from recsys.sharding.planner.candidates import TIERS, Candidate

_ROUNDING = 1 - 1e-9
"""Keeps a bound that is summed in another order below what it bounds."""


class Proposals:
    """Numbered from 0. Each holds one candidate for each table."""

    def __init__(self, tables: Sequence[Sequence[Candidate]], room: Storage, ranks: int) -> None:
        self._taken = [sorted(candidates, key=lambda c: c.work) for candidates in tables]
        self._starts = [[0] for _ in tables]
        """A table has its candidate `_taken[i]` from proposal `_starts[i]` on."""
        greedy = self._walk()
        by_type = [{c.sharding: c for c in candidates} for candidates in tables]
        shared = [kind for kind in by_type[0] if all(kind in its for its in by_type)]
        for taken, starts, its in zip(self._taken, self._starts, by_type, strict=True):
            taken[len(starts) :] = [its[kind] for kind in shared]
            starts += range(greedy, greedy + len(shared))
        self.bounds = self._bounds(greedy + len(shared), room, ranks)
        """No rank layout of a proposal has less work on its busiest rank; inf if none can fit."""
        possible = np.argsort(self.bounds, kind="stable")[: np.isfinite(self.bounds).sum()].tolist()
        self.greedy: list[int] = [number for number in possible if number < greedy]
        """Those that may fit, the most promising first."""
        self.uniform: list[int] = [number for number in possible if number >= greedy]

    def __getitem__(self, number: int) -> list[Candidate]:
        return [
            taken[bisect_right(starts, number) - 1]
            for taken, starts in zip(self._taken, self._starts, strict=True)
        ]

    def _walk(self) -> int:
        """Fill in `_starts`, and return the number of greedy proposals."""
        waiting: list[tuple[tuple[int, ...], int]] = []

        def enqueue(table: int) -> None:
            rest = self._taken[table][len(self._starts[table]) - 1 :]
            sizes = [-of[t] for t in ("hbm", "ddr") for of in (rest[0].largest, rest[0].total)]
            if len(rest) > 1 and any(sizes):
                heapq.heappush(waiting, (tuple(sizes), table))

        for table in range(len(self._taken)):
            enqueue(table)
        count = 1
        while waiting:
            _, table = heapq.heappop(waiting)
            self._starts[table].append(count)
            enqueue(table)
            count += 1
        return count

    def _bounds(self, count: int, room: Storage, ranks: int) -> np.ndarray:
        """The mean work of a rank, or that of the busiest shard."""
        changes = np.zeros((count + 1, 1 + len(TIERS)))
        busiest = np.zeros(count)
        for taken, starts in zip(self._taken, self._starts, strict=True):
            for candidate, start, end in zip(taken, starts, [*starts[1:], count], strict=True):
                if any(size > getattr(room, tier) for tier, size in candidate.largest.items()):
                    busiest[start:end] = math.inf
                    continue
                amounts = np.array([candidate.work, *candidate.total.values()], float)
                changes[start] += amounts
                changes[end] -= amounts
                np.maximum(busiest[start:end], candidate.busiest, out=busiest[start:end])
        means = changes[:-1].cumsum(axis=0) * _ROUNDING / ranks
        fits = (means[:, 1:] <= [getattr(room, tier) for tier in TIERS]).all(axis=1)
        return np.where(fits, np.maximum(means[:, 0], busiest), math.inf)
