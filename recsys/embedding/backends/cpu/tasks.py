"""Splitting a call into tasks. With one id a bag, every step has the same answer."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_GATHER_ABOVE = 3
"""Uses of each bag's gradient, from which on a copy in one block pays."""


@lru_cache(16)
def lookup_tasks(starts: tuple[int, ...], size: int, threads: int) -> np.ndarray:
    """Rows of (feature, first bag, stop). `starts` are those of `Bags`."""
    share, tasks = (starts[-1] + size * len(starts) + 1) / (4 * threads), []
    for feature, (start, stop) in enumerate(pairwise(starts)):
        parts = 1 + int((stop - start + size) / share)
        tasks += [(feature, size * p // parts, size * (p + 1) // parts) for p in range(parts)]
    return np.array(tasks, np.int64)


class UpdateTasks(NamedTuple):
    """How one update is split among the threads."""

    listed: np.ndarray
    """Rows of (shard, part, parts), the largest first."""
    gathering: list[int]
    """The shards that copy their gradient into one block."""
    gathered_size: int
    most_ids: int


@lru_cache(16)
def update_tasks(loads: tuple[tuple[int, int, int, int], ...], threads: int) -> UpdateTasks:
    """`loads` has (shard, ids, bags, width), with 0 bags where the ids are not pooled."""
    share = sum(ids for _, ids, _, _ in loads) / threads
    tasks, gathering, gathered = [], [], 0
    # Among equals, the last to be looked up go first, while their rows are still in the cache.
    for index, ids, bags, width in sorted(loads, key=lambda it: (-it[1] * it[3], -it[0])):
        # Each part reads all of the shard's ids, so only a large shard is split.
        parts = 1
        while ids > 0.55 * share * parts and parts < threads:
            parts *= 2
        tasks += [(index, part, parts) for part in range(parts) if ids]
        if bags and ids > _GATHER_ABOVE * parts * bags:
            gathering.append(index)
            gathered = max(gathered, -(-bags * width // 16) * 64)
    most = max((ids for _, ids, _, _ in loads), default=0)
    return UpdateTasks(np.array(tasks, np.int64), gathering, gathered, most)
