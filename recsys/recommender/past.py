"""An event state's interactions by time and by item, as retrievers read them."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from recsys.data.arrays import ranges
from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.events.timeline import FOR_EVER, Timeline, soon

_PLACE = 2**32 - 1
_SUMS_EVERY = 4096
"""Events between the moments for which all items' decayed counts are worked out."""


class _Index:
    """One timeline's events in order of time. An event's place is its position in that order."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.order = timeline, np.argsort(timeline.events["time"], kind="stable")
        self.times, self.users = timeline.events["time"][self.order], timeline.owners()[self.order]
        self.items = timeline.events["item"][self.order]
        self.keys = np.sort(self.items.astype(np.int64) << 32 | np.arange(len(timeline)))
        """Each event's item and place."""
        # With no reference to itself, it is freed as soon as live events replace it.
        self.sums = lru_cache(maxsize=4)(partial(_decayed, self.items, self.times))

    def bounds(self, items: np.ndarray, times: Sequence[int]) -> np.ndarray:
        """[1 + times, items]: in `keys`, where an item starts, and ends before each time."""
        places = np.append(0, self.times.searchsorted(times))
        return self.keys.searchsorted(items[:, None] << 32 | places).T


def _decayed(items: np.ndarray, times: np.ndarray, stop: int, half_life: float) -> np.ndarray:
    """Each item's count among the first events, at the time of the last."""
    return np.bincount(items[:stop], np.exp2((times[:stop] - times[stop - 1]) / half_life))


class Past:
    """What a state holds at one moment. Its methods count the events strictly before a `cutoff`.

    Items are positions in the catalog. With labels, only positive events count.
    """

    positive: list[_Index]
    shown: list[_Index]

    def __init__(self, state: EventState, labelled: bool, earlier: "Past | None" = None) -> None:
        """It takes over the indexes of the timelines that it shares with an `earlier` one."""
        known = {
            id(it.timeline): it for it in (earlier.positive + earlier.shown if earlier else ())
        }

        def indexes(timelines: Sequence[Timeline]) -> list[_Index]:
            return [known.get(id(it)) or _Index(it) for it in timelines if len(it)]

        timelines, self.items = state.timelines, len(state.catalogs["item"])
        self.positive = indexes([it.positives for it in timelines] if labelled else timelines)
        self.shown = indexes(timelines) if labelled else []

    def present(self) -> int:
        """The cutoff of a request that gives no time.

        An event that is dated far ahead would make all others look old, so it waits for its time.
        A log that lies mostly ahead has a clock of its own.
        """
        limit = soon()
        earlier = sum(int(it.times.searchsorted(limit)) for it in self.positive)
        return limit if 2 * earlier > sum(len(it.times) for it in self.positive) else FOR_EVER

    def newest(self, cutoff: int) -> int:
        """The time of the last event. Ages go by it, so they stand still if no events arrive."""
        ends = ((it.times, it.times.searchsorted(cutoff)) for it in self.positive)
        return max((int(times[end - 1]) for times, end in ends if end), default=0)

    def decayed(self, cutoff: int, half_life: float) -> np.ndarray:
        """All items' counts, each event halved every `half_life` microseconds."""
        found, now = np.zeros(self.items), self.newest(cutoff)
        for index in self.positive:
            stop = int(index.times.searchsorted(cutoff))
            if start := stop - stop % _SUMS_EVERY:
                sums = index.sums(start, half_life)
                found[: len(sums)] += sums * np.exp2((index.times[start - 1] - now) / half_life)
            weights = np.exp2((index.times[start:stop] - now) / half_life)
            np.add.at(found, index.items[start:stop], weights)
        return found

    def counts(self, items: np.ndarray, times: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """[times, items] counts before each time, and [2, items] first and last times.

        Those are of the events before the first of `times`, and NaN where there is none.
        """
        counts, ends = np.zeros((len(times), len(items))), np.full((2, len(items)), np.nan)
        for index in self.positive:
            bounds = index.bounds(items, times)
            counts += bounds[1:] - bounds[0]
            keys = index.keys.take([bounds[0], bounds[1] - 1], mode="clip")
            its = np.where(bounds[1] > bounds[0], index.times[keys & _PLACE], np.nan)
            ends = np.array([np.fmin(ends[0], its[0]), np.fmax(ends[1], its[1])])
        return counts, ends

    def impressions(self, items: np.ndarray, cutoff: int) -> np.ndarray:
        """In a labelled log, each item's events with any label."""
        bounds = sum((it.bounds(items, [cutoff]) for it in self.shown), np.zeros((2, len(items))))
        return bounds[1] - bounds[0]

    def neighbours(
        self, items: np.ndarray, most: np.ndarray, cutoff: int, window: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The events of the same user within `window` of each item's `most` latest events.

        Returns their sources, as positions in `items`; how many events after those they came;
        and their items.
        """
        found, pairs = [np.zeros((4, 0), np.int64)], [np.zeros((3, 0), np.int64)]
        for number, index in reversed(list(enumerate(self.positive))):
            first, stop = index.bounds(items, [cutoff])
            taken = np.minimum(stop - first, most)
            places, most = index.keys[ranges(stop - taken, taken)] & _PLACE, most - taken
            own = np.arange(len(items)).repeat(taken), index.users[places], index.order[places]
            found.append(np.array([*own, np.full(len(places), number)]))
        sources, users, positions, numbers = np.concatenate(found, axis=1)
        if len(users):
            # A user's events run on from one timeline to the next.
            starts, stops = np.swapaxes([it.timeline.spans(users) for it in self.positive], 0, 1)
            shifts = stops - (stops - starts).cumsum(axis=0)
            centres = positions - shifts[numbers, np.arange(len(users))] + shifts
            firsts = np.maximum(centres - window, starts)
            lengths = np.maximum(np.minimum(centres + window + 1, stops) - firsts, 0)
            for index, centre, first, length in zip(
                self.positive, centres, firsts, lengths, strict=True
            ):
                events = index.timeline.events.take(near := ranges(first, length))
                steps = near - centre.repeat(length)
                its = np.array([sources.repeat(length), steps, events["item"]])
                pairs.append(its.compress((events["time"] < cutoff) & (steps != 0), axis=1))
        sources, steps, others = np.concatenate(pairs, axis=1)
        return sources, steps, others
