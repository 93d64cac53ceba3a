"""Interactions of users with items: the source of catalogs, seen items and built histories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recsys.data.arrays import offsets_of, ranges
from recsys.data.settings import PARTS
from recsys.errors import require_one_of

EVENT = np.dtype([("time", "<i8"), ("item", "<i4"), ("part", "i1"), ("positive", "?")])


@dataclass(frozen=True)
class Events:
    """All users' interactions, grouped by user."""

    offsets: np.ndarray
    """User `u` has `events[offsets[u] : offsets[u + 1]]`, oldest first."""
    events: np.ndarray

    @cached_property
    def positives(self) -> "Events":
        return self.where(self.events["positive"])

    @cached_property
    def training(self) -> "Events":
        """What a training row's history may hold."""
        held_out = self.events["part"] > 0
        returns = np.flatnonzero(held_out[:-1] & ~held_out[1:]) + 1
        # Where each user's held-out events come last, none is before a training row anyway.
        return self if np.isin(returns, self.offsets).all() else self.where(~held_out)

    def of_parts(self, parts: Sequence[str]) -> "Events":
        for part in parts:
            require_one_of("parts", part, PARTS)
        if set(parts) == set(PARTS):
            return self
        return self.where(np.isin(self.events["part"], [PARTS.index(part) for part in parts]))

    def where(self, keep: np.ndarray) -> "Events":
        kept = np.flatnonzero(keep)
        return Events(np.searchsorted(kept, self.offsets), self.events[kept])

    def distinct_items(self) -> tuple[np.ndarray, np.ndarray]:
        """Offsets by user, and each user's items once each, ascending."""
        users = len(self.offsets) - 1
        owners = np.repeat(np.arange(users), np.diff(self.offsets))
        pairs = np.unique(owners << 32 | self.events["item"])
        return offsets_of(np.bincount(pairs >> 32, minlength=users)), pairs.astype(np.int32)

    def items_of_users(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`distinct_items`, of these users alone."""
        starts = self.offsets[users]
        lengths = self.offsets[users + 1] - starts
        return Events(offsets_of(lengths), self.events[ranges(starts, lengths)]).distinct_items()

    def end_before(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Where each user's events that are strictly before a time end."""
        low, high = self.offsets[np.maximum(users, 0)], self.offsets[users + 1]
        while len(searching := np.flatnonzero(low < high)):
            middle = (low[searching] + high[searching]) // 2
            earlier = self.events["time"][middle] < times[searching]
            low[searching[earlier]] = middle[earlier] + 1
            high[searching[~earlier]] = middle[~earlier]
        return low

    def before(
        self, users: np.ndarray, times: np.ndarray, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many, and which, are each user's last events strictly before a time; -1 has none."""
        ends = self.end_before(users, times)
        lengths = np.minimum(ends - self.offsets[np.maximum(users, 0)], most)
        return lengths, ranges(ends - lengths, lengths)
