"""Events in order of their owner and their time, and finding those before a moment."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from recsys.data.arrays import offsets_of, ranges
from recsys.data.cells.times import DAY
from recsys.data.settings import SPLITS
from recsys.errors import require_one_of

EVENT = np.dtype([("time", "<i8"), ("item", "<i4"), ("part", "i1"), ("positive", "?")])
"""One of a user's interactions."""
NEVER, FOR_EVER = -(2**63), 2**63 - 1
_FEW_SEARCHES, _MANY = 32, 2**14
_MERGE_RATIO = 4

Run = TypeVar("Run")


def soon() -> int:
    """A month from now. An event that is dated later has a placeholder, or a clock of its own."""
    return time.time_ns() // 1000 + 30 * DAY


@dataclass(frozen=True)
class Timeline:
    """The events of many owners, such as users. It never changes, so it can lie in a file."""

    offsets: np.ndarray
    """The n-th owner has `events[offsets[n] : offsets[n + 1]]`, oldest first."""
    events: np.ndarray
    """Records with a `time`."""
    keys: np.ndarray | None = None
    """The owners, ascending. Without these, the n-th owner is n."""

    @cached_property
    def newest_so_far(self) -> int:
        """The time of the newest event before `soon`, or 0."""
        times = self.events["time"]
        return int(times.max(initial=0, where=times < soon()))

    @classmethod
    def of(cls, owners: np.ndarray, events: np.ndarray) -> "Timeline":
        """From events in any order. Those of one moment keep theirs."""
        order = order_of(owners, events["time"])
        return cls.of_sorted(owners.take(order), events.take(order))

    @classmethod
    def of_sorted(cls, owners: np.ndarray, events: np.ndarray) -> "Timeline":
        is_first = np.ones(len(owners) + 1, bool)
        is_first[1:-1] = owners[1:] != owners[:-1]
        offsets = np.flatnonzero(is_first)
        return cls(offsets, events, owners.take(offsets[:-1]))

    @classmethod
    def merged(cls, timelines: Sequence["Timeline"]) -> "Timeline":
        owners = np.concatenate([it.owners() for it in timelines])
        return cls.of(owners, joined([it.events for it in timelines]))

    def __len__(self) -> int:
        return len(self.events)

    def owners(self) -> np.ndarray:
        """Each event's."""
        keys = np.arange(len(self.offsets) - 1) if self.keys is None else self.keys
        return keys.repeat(np.diff(self.offsets))

    def numbered(self, owners: int) -> "Timeline":
        """With a place for each of so many owners, and so with no `keys`."""
        return Timeline(offsets_of(np.bincount(self.owners(), minlength=owners)), self.events)

    @cached_property
    def positives(self) -> "Timeline":
        return self.where(self.events["positive"])

    @cached_property
    def training(self) -> "Timeline":
        """What a training row's history may hold."""
        held_out = self.events["part"] > 0
        returns = np.flatnonzero(held_out[:-1] & ~held_out[1:]) + 1
        # Where each user's held-out events come last, none is before a training row anyway.
        return self if np.isin(returns, self.offsets).all() else self.where(~held_out)

    def of_splits(self, parts: Sequence[str]) -> "Timeline":
        for part in parts:
            require_one_of("parts", part, SPLITS)
        if set(parts) == set(SPLITS):
            return self
        return self.where(np.isin(self.events["part"], [SPLITS.index(part) for part in parts]))

    def where(self, keep: np.ndarray) -> "Timeline":
        kept = np.flatnonzero(keep)
        return Timeline(np.searchsorted(kept, self.offsets), self.events.take(kept), self.keys)

    def trimmed(self, horizon: int, most: int, most_owners: int) -> "Timeline":
        """All events from the `horizon` on. Of older ones, each owner's first and its last `most`.

        Beyond `most_owners`, those that have been idle for the longest lose all.
        """
        lengths, times = np.diff(self.offsets), self.events["time"]
        is_old = times < horizon
        places = ranges(np.zeros_like(lengths), lengths)
        old = np.diff(offsets_of(is_old)[self.offsets])
        keep = (places == 0) | (places >= (old - most).repeat(lengths))
        if np.count_nonzero(lengths) > most_owners:
            latest = np.where(lengths > 0, times[self.offsets[1:] - 1], NEVER)
            is_active = np.zeros(len(lengths), bool)
            is_active[np.argsort(latest, kind="stable")[-most_owners:]] = True
            keep &= is_active.repeat(lengths)
        kept = self.where(keep)
        return kept if self.keys is None else Timeline.of_sorted(kept.owners(), kept.events)

    def distinct_items(self) -> tuple[np.ndarray, np.ndarray]:
        """Offsets by user, and each user's items once each, ascending."""
        users = len(self.offsets) - 1
        owners = np.repeat(np.arange(users), np.diff(self.offsets))
        pairs = np.unique(owners << 32 | self.events["item"])
        return offsets_of(np.bincount(pairs >> 32, minlength=users)), pairs.astype(np.int32)

    def items_of_users(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`distinct_items`, of these users alone."""
        starts, stops = self.spans(users)
        events = self.events.take(ranges(starts, stops - starts))
        return Timeline(offsets_of(stops - starts), events).distinct_items()

    def span(self, owner: int) -> tuple[int, int]:
        """`spans` for one owner, at a request's cost."""
        offsets = self.offsets.data
        if self.keys is not None:
            place = bisect_left(keys := self.keys.data, owner)
            owner = place if place < len(keys) and keys[place] == owner else -1
        return (offsets[owner], offsets[owner + 1]) if 0 <= owner < len(offsets) - 1 else (0, 0)

    def spans(self, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each owner's events start and end. One that isn't here has none."""
        if self.keys is None or not len(self.keys):
            is_here = (owners >= 0) & (owners < len(self.offsets) - 1)
            places = np.where(is_here, owners, 0).astype(np.int64)
        else:
            places = _places(self.keys, owners)
            is_here = self.keys.take(places, mode="clip") == owners
        return self.offsets.take(places), self.offsets.take(places + is_here)

    def before(self, owners: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each owner's events that are strictly before a time start and end."""
        starts, ends = self.spans(owners)
        if not len(self):
            return starts, ends
        moments = self.events["time"]
        searching = ((starts < ends) & (moments[ends - 1] >= times)).nonzero()[0]
        if len(searching) <= _FEW_SEARCHES:
            for at in searching.tolist():
                ends[at] = bisect_left(moments, times[at], int(starts[at]), int(ends[at]) - 1)
            return starts, ends
        # Those with the most events come first, so that each round's searches are a slice.
        rounds = np.frexp(ends[searching] - 1 - starts[searching])[1].astype(np.int8)
        searching = searching.take(np.argsort(-rounds, kind="stable"))
        low, last, times = starts.take(searching), ends.take(searching) - 1, times.take(searching)
        for bit, count in reversed(list(enumerate(np.bincount(rounds)[:0:-1].cumsum()[::-1]))):
            probes = np.minimum(low[:count] + ((1 << bit) - 1), last[:count])
            low[:count] += (moments[probes] < times[:count]) * (1 << bit)
        ends[searching] = low
        return starts, ends

    def end_before(self, owners: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.before(owners, times)[1]

    def last_before(
        self, owners: np.ndarray, times: np.ndarray, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many, and which, are each owner's last events strictly before a time."""
        starts, ends = self.before(owners, times)
        lengths = np.minimum(ends - starts, most)
        return lengths, self.events.take(ranges(ends - lengths, lengths))


def _places(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`searchsorted`, which is several times as fast for distinct values in order."""
    if len(wanted) < _MANY:
        return keys.searchsorted(wanted)
    distinct, ranks = _ranked(wanted)
    return keys.searchsorted(distinct).take(ranks)


def _ranked(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, by a hash table."""
    coded = pa.array(values).dictionary_encode()
    distinct = coded.dictionary.to_numpy()
    order, ranks = np.argsort(distinct), np.empty(len(distinct), np.int64)
    ranks[order] = np.arange(len(order))
    return distinct.take(order), ranks.take(coded.indices.to_numpy())


def order_of(owners: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The stable order by owner and then by time. Most logs need no sorting by time."""
    if len(owners) >= _MANY and np.count_nonzero(owners[1:] < owners[:-1]) > _FEW_SEARCHES:
        order = np.sort(_ranked(owners)[1] << 32 | np.arange(len(owners))) & (2**32 - 1)
    else:  # It merges ascending runs in one pass.
        order = np.argsort(owners, kind="stable")
    ordered, moments = owners.take(order), times[order]
    if ((moments[1:] < moments[:-1]) & (ordered[1:] == ordered[:-1])).any():
        return np.lexsort((times, owners))
    return order


def joined(records: Sequence[np.ndarray]) -> np.ndarray:
    """End to end. NumPy copies records field by field, and plain bytes at once."""
    return np.concatenate([it.view(np.uint8) for it in records]).view(records[0].dtype)


def appended(
    runs: tuple[Run, ...], new: Run, size: Callable[[Run], int], merge: Callable[[list[Run]], Run]
) -> tuple[Run, ...]:
    """`runs` and then `new`, merged so that each is several times as large as the next.

    As in a log-structured merge tree, there are then few to read, and each event is moved seldom.
    """
    kept, total = len(runs), size(new)
    while kept and size(runs[kept - 1]) <= _MERGE_RATIO * total:
        kept -= 1
        total += size(runs[kept])
    return (*runs[:kept], merge([*runs[kept:], new]) if kept < len(runs) else new)


def horizon_of(times: np.ndarray, most: int) -> int:
    """The moment from which on there are about `most` of these times, or `NEVER` if all are."""
    return int(np.partition(times, -most)[-most]) if len(times) > most else NEVER
