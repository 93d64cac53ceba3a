"""The items that were live at a moment, as the events before it show.

Time is cut into periods. An item is live from its first event in a period to the end of the next
period that has any events. So where no events arrive, the live items stay live.
"""

import numpy as np

from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.id_index import IdIndex
from recsys.data.engine import stable_hash

_RETURNS_COVERED = 0.99


def live_period(events: np.ndarray) -> int:
    """The pause within which nearly all of an item's `EVENT`s follow the one before.

    It is 0 where most events are at their item's first moment, so that few would be live.
    """
    by_item = Timeline.of(events["item"], events)
    times = by_item.events["time"]
    firsts = times[by_item.offsets[:-1]].repeat(np.diff(by_item.offsets))
    if 2 * np.count_nonzero(times > firsts) <= len(times):
        return 0
    pauses = np.delete(np.diff(times), by_item.offsets[1:-1] - 1)
    return int(np.quantile(pauses[pauses > 0], _RETURNS_COVERED, method="higher"))


def sightings(events: np.ndarray, period: int) -> np.ndarray:
    """Each item's first `EVENT` in each period, oldest first. They alone decide what is live."""
    events = events.take(np.argsort(events["time"], kind="stable"))
    periods = np.unique(events["time"] // period, return_inverse=True)[1]
    return events.take(np.sort(np.unique(periods << 32 | events["item"], return_index=True)[1]))


class LiveItems:
    """Counts, lists and recognises the live items at any times, by position in the catalog."""

    def __init__(self, events: np.ndarray, period: int, ids: IdIndex) -> None:
        events = sightings(events, period)
        # Ties go by the id, since a position in the catalog depends on later events.
        items, places = np.unique(events["item"], return_inverse=True)
        events = events.take(np.lexsort((stable_hash(ids.take(items))[places], events["time"])))
        self._times, self._items = events["time"].copy(), events["item"].astype(np.int64)
        periods = np.unique(self._times // period, return_inverse=True)[1]
        self._periods = np.append(0, periods + 1)
        """For each number of sightings, the period of the last, counted from 1."""
        self._starts = np.searchsorted(periods, np.arange(-2, self._periods[-1] + 1))
        keys = periods + 1 << 32 | self._items
        self._order = np.append(np.argsort(keys), len(keys))
        self._keys = np.append(keys, 2**62)[self._order]
        self._fresh = np.flatnonzero(self._sighting(periods, self._items) == len(keys))
        """The sightings of items that the period before didn't have."""

    def counts(self, times: np.ndarray) -> np.ndarray:
        """How many items were live just before each time."""
        (start, stop), (first, last) = self._spans(times)
        return stop - start + last - first

    def at(self, times: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """The item so far, in [0, 1), along each time's live ones. -1 where there is none."""
        (start, stop), (first, last) = self._spans(times)
        places = start + (fractions * (stop - start + last - first)).astype(np.int64)
        if not len(self._items):
            return places * 0 - 1
        fresh = self._fresh.take(places - stop + first, mode="clip")
        found = self._items[np.where(places < stop, places, fresh)]
        return np.where(stop - start + last - first > 0, found, -1)

    def holds(self, times: np.ndarray, items: np.ndarray) -> np.ndarray:
        known = np.searchsorted(self._times, times)
        period = self._periods[known]
        return np.minimum(*(self._sighting(period - it, items) for it in (0, 1))) < known

    def _spans(self, times: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        """The sightings of the period before, and the `_fresh` ones of this period so far."""
        known = np.searchsorted(self._times, times)
        start, stop = (self._starts[self._periods[known] + it] for it in (0, 1))
        return (start, stop), (self._fresh.searchsorted(stop), self._fresh.searchsorted(known))

    def _sighting(self, periods: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Each item's in a period, or one past the last."""
        places = self._keys.searchsorted(keys := periods << 32 | items)
        return self._order[np.where(self._keys[places] == keys, places, -1)]
