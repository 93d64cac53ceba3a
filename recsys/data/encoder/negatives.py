"""`data.negatives`: each positive row again, with other items and the label 0.

The columns that go with the item come from a real row of that item near that time, so that
neither their values nor their gaps give a drawn row away.

The draws follow from the row's user, item and time, so a file that is evaluated later gets the
negatives that it would have had as the test split, if the event state holds the same events.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from recsys.data.arrays import floats, ranges
from recsys.data.cells.chunk import CHUNK_ROWS
from recsys.data.encoder.events.live import LiveItems, sightings
from recsys.data.encoder.events.timeline import EVENT, FOR_EVER, Timeline, joined, order_of
from recsys.data.encoder.fields import Parsed, length_of, plain, take_from_both
from recsys.data.encoder.parsing import join_sides
from recsys.data.encoder.stored_values import stored_values
from recsys.data.encoder.transforms import COMPARED, Transforms
from recsys.data.engine import stable_hash
from recsys.data.settings import SPLITS
from recsys.data.shuffle import random_bits

_ATTEMPTS = 16
"""To draw a live item that is new to the user."""


class DrawnNegatives:
    """For the rows of one split. Those of the training split know of no held-out event.

    With a `live_period`, it follows an event state that goes on taking events.
    """

    def __init__(self, fitted: Transforms, part: str) -> None:
        self._fitted, self._schema = fitted, fitted.schema
        self._parts = ["train"] if part == "train" else SPLITS
        self._unknown = ["test"] if part == "test" else ["valid", "test"]
        rows = fitted.item_rows
        self._rows = rows.of_training() if rows and part == "train" else rows
        self._known: dict[int, tuple[Timeline, Timeline, np.ndarray]] = {}
        """By identity: each of the state's timelines, this split's view of it, its sightings."""
        self._live: tuple[int, LiveItems] | None = None
        """From a time on."""
        self.unmatched = 0
        """The rows so far whose items weren't live."""

    @cached_property
    def _events(self) -> Timeline:
        assert self._fitted.state.events is not None
        return self._fitted.state.events.of_splits(self._parts)

    @cached_property
    def _pool(self) -> np.ndarray:
        """The catalog's positions of the items that have an interaction."""
        return np.flatnonzero(np.bincount(self._events.events["item"]))

    def added_to(self, parsed: Parsed) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Pieces in which a row's negatives follow it, and the row of `parsed` behind each row."""
        rows, size = length_of(parsed), max(1, CHUNK_ROWS // (1 + self._schema.negatives))
        for start in range(0, rows, size):
            piece = {field: values[start : start + size] for field, values in parsed.items()}
            both, sources = self._with_negatives(piece)
            yield both, start + sources

    def _with_negatives(self, parsed: Parsed) -> tuple[Parsed, np.ndarray]:
        (label,), rows = self._schema.task_fields(), length_of(parsed)
        parsed = {label: pa.array(np.ones(rows))} | parsed
        users, items = (
            self._fitted.state.catalogs[role].index.find(parsed[self._schema.role(role)])
            for role in ("user", "item")
        )
        if self._fitted.live_period:
            drawn, is_live = self._draw_live(parsed, users, items)
            # No negative is ever new or long idle, so a row that is would be given away by that.
            parsed[COMPARED] = pa.array(is_live.astype(np.float32))
            self.unmatched += int(np.count_nonzero(~is_live))
        else:
            drawn = self._draw(parsed, users, items)
        drawn[~(floats(parsed[label]) > 0)] = -1
        kept = np.column_stack([np.ones(rows, bool), drawn >= 0])
        sources, places = np.nonzero(kept)
        others = self._described(drawn[drawn >= 0], parsed, sources[places > 0])
        others[label] = pa.array(np.zeros(len(sources) - rows))
        either = np.where(places == 0, sources, rows + np.cumsum(places > 0) - 1)
        both = {}
        for field, values in parsed.items():
            if field in others:
                both[field] = take_from_both(field, values, others[field], either)
            else:
                both[field] = take_from_both(field, values, values[:0], sources)
        return both, sources

    def _described(self, items: np.ndarray, parsed: Parsed, sources: np.ndarray) -> Parsed:
        """The columns that change with the item, for these items in these rows of `parsed`."""
        fitted, schema = self._fitted, self._schema
        fields = [field for field in schema.log_fields() if field.column in fitted.item_columns]
        state = fitted.state
        ids = state.catalogs["item"].index.take(items).cast(pa.string())
        known = (state.latest_before[it] for it in self._unknown if it in state.latest_before)
        latest = next(known, state.latest)
        found = stored_values(latest["item"], items, fields, state.newer["item"]) if fields else {}
        if self._rows is not None:
            bits = random_bits(1, self._hashes(parsed)[sources] + stable_hash(ids))
            rows = self._rows.nearest(ids, self._times(parsed)[sources], (bits >> 11) / 2**53)
            for field, real in stored_values(self._rows.values, rows, fields).items():
                places = np.arange(len(rows)) + (rows < 0) * len(rows)
                found[field] = take_from_both(field, real, found[field], places)
        found[schema.role("item")] = ids.dictionary_encode()
        join_sides(found, fitted.sides, schema.fields(labels=False))
        return found

    def _draw_live(
        self, parsed: Parsed, users: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`_draw` among the items that were live at each row's time, and whether its own was."""
        count, times, hashes = self._schema.negatives, self._times(parsed), self._hashes(parsed)
        cutoffs = times - self._schema.label_delay
        live = self._live_since(int(cutoffs.min()))
        pairs, met_at = self._first_interactions(
            users[:0] if self._fitted.draws_met_items else users
        )
        drawn, is_live = np.full((len(users), count), -1), live.holds(cutoffs, items)
        for attempt in range(_ATTEMPTS):
            rows, places = np.nonzero((drawn < 0) & is_live[:, None])
            shares = (random_bits(attempt, hashes[rows] + places.astype(np.uint64)) >> 32) / 2**32
            found = live.at(cutoffs[rows], shares if attempt else (places + shares) / count)
            at = pairs.searchsorted(asked := users[rows].astype(np.int64) << 32 | found)
            is_met = (pairs[at] == asked) & (met_at[at] < times[rows])
            drawn[rows, places] = np.where(is_met | (found == items[rows]), -1, found)
        return drawn, is_live

    def _live_since(self, earliest: int) -> LiveItems:
        """Each timeline is read once, so the work follows the new events and the live items."""
        state, period, known = self._fitted.state, self._fitted.live_period, self._known
        timelines = {id(it): it for it in state.timelines}
        if self._live and self._live[0] <= earliest and known.keys() == timelines.keys():
            return self._live[1]
        for key in timelines.keys() - known.keys():
            own = timelines[key].of_splits(self._parts)
            known[key] = timelines[key], own, sightings(own.events, period)
        self._known, needed = {key: known[key] for key in timelines}, [np.zeros(0, EVENT)]
        for _, _, seen in self._known.values():
            times, start = seen["time"], bisect_left(seen["time"], earliest)
            for _ in range(2):  # Back to the start of the last two periods that have events.
                start = start and bisect_left(times, times[start - 1] // period * period)
            needed.append(seen[start:])
        self._live = earliest, LiveItems(joined(needed), period, state.catalogs["item"].index)
        return self._live[1]

    def _first_interactions(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each `user << 32 | item` of these users, ascending, and its first time. One more ends."""
        users = np.unique(users).astype(np.int64)
        pairs, times = [np.array([FOR_EVER])], [np.array([FOR_EVER])]
        for _, timeline, _ in self._known.values():
            starts, stops = timeline.spans(users)
            events = timeline.events.take(ranges(starts, stops - starts))
            pairs.append(users.repeat(stops - starts) << 32 | events["item"])
            times.append(events["time"])
        order = order_of(keys := np.concatenate(pairs), moments := np.concatenate(times))
        return keys[order], moments[order]

    def _draw(self, parsed: Parsed, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """[rows, negatives] positions in the catalog, or -1 where no item is new to the user.

        A row's draws are spread evenly over its choices, so they seldom repeat.
        """
        count, pool = self._schema.negatives, self._pool
        distinct, owners = np.unique(users, return_inverse=True)
        known = distinct[(distinct >= 0) & (not self._fitted.draws_met_items)]
        offsets, met = self._events.items_of_users(known)
        offsets = np.append(np.zeros(len(distinct) - len(known), np.int64), offsets)
        lengths, met = np.diff(offsets), np.searchsorted(pool, met)
        choices = (len(pool) - lengths)[owners, None]
        # Before a user's j-th met item lie this many new ones.
        of_user = np.repeat(np.arange(len(distinct)), lengths)
        gaps = of_user << 32 | met - (np.arange(len(met)) - offsets[of_user])

        def new_item(place: np.ndarray) -> np.ndarray:
            before = np.searchsorted(gaps, owners[:, None] << 32 | place, "right")
            found = place + before - offsets[owners, None]
            return np.append(pool, -1)[np.where(choices > 0, found, -1)]

        bits = random_bits(0, self._hashes(parsed)[:, None] + np.arange(count, dtype=np.uint64))
        places = (np.arange(count) + (bits >> 32) / 2**32) / count * choices
        places = places.astype(np.int64)
        drawn = new_item(places)
        # A row's own item may be among its choices, as that of a later file is.
        if (own := drawn == items[:, None]).any():
            drawn = np.where(own, new_item((places + 1) % np.maximum(choices, 1)), drawn)
        return np.where(drawn == items[:, None], -1, drawn)

    def _times(self, parsed: Parsed) -> np.ndarray:
        if "time" not in self._schema.roles:
            return np.zeros(length_of(parsed), np.int64)
        return parsed[self._schema.role("time")].fill_null(0).to_numpy()

    def _hashes(self, parsed: Parsed) -> np.ndarray:
        schema, total = self._schema, self._times(parsed).view(np.uint64)
        for role in ("user", "item"):
            ids = plain(parsed[schema.role(role)]).dictionary_encode()
            total = random_bits(0, total) + stable_hash(ids.dictionary)[ids.indices.to_numpy()]
        return random_bits(0, total)
