"""The event state, which takes events and says what was known at a row's time."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.arrays import offsets_of, ranges
from recsys.data.encoder.events.counters import Counters
from recsys.data.encoder.events.timeline import EVENT, NEVER, Timeline, appended, horizon_of, joined
from recsys.data.encoder.fields import Values
from recsys.data.encoder.stored_values import Newer, with_newer
from recsys.data.encoder.vocabulary import Vocabulary
from recsys.data.schema import CATALOGS, Schema
from recsys.data.settings import SPLITS
from recsys.errors import UserError

MOST_EVENTS, MOST_OLDER, MOST_USERS = 2**23, 1000, 2**25
"""A bounded state keeps its newest events, some older ones of each user, and so many users."""
MOST_NEW_IDS = 2**23
"""The users, and the items, that a state can take in beside those that it was stored with."""


@dataclass
class EventState:
    """Histories, seen items, latest values and counters.

    What was stored is mapped and never changes. Events that are taken later lie beside it, in
    memory. One thread at a time may take events, while any number read.
    """

    catalogs: dict[str, Vocabulary] = dataclasses.field(default_factory=dict)
    """Every `user` and `item`. A new one is added at the end."""
    events: Timeline | None = None
    """The stored interactions, by the user's position."""
    latest: dict[str, pa.Table] = dataclasses.field(default_factory=dict)
    """By role and catalog position, the stored latest values of the schema's `log_fields`."""
    latest_before: dict[str, dict[str, pa.Table]] = dataclasses.field(default_factory=dict)
    """By held-out split: `latest` without its rows and later splits', where there are any."""
    counters: Counters | None = None
    horizon: int = NEVER
    """Before it, `events` has lost some."""
    recent: tuple[Timeline, ...] = ()
    """The interactions that were taken since."""
    newer: dict[str, Newer] = dataclasses.field(
        default_factory=lambda: {role: {} for role in CATALOGS}
    )
    """By role, the latest values that were taken since."""
    _described_at: dict[str, dict[int, int]] = dataclasses.field(
        default_factory=lambda: {role: {} for role in CATALOGS}
    )
    _met_again: Counter[Any] = dataclasses.field(default_factory=Counter)
    later: tuple[Timeline, ...] = ()
    """The interactions that an export's deltas have added. They count as stored."""

    def fork(self) -> "EventState":
        """An equal state, whose events this one doesn't get."""
        newer = {role: {f: dict(it) for f, it in its.items()} for role, its in self.newer.items()}
        catalogs = {role: catalog.fork() for role, catalog in self.catalogs.items()}
        forked = replace(self, catalogs=catalogs, newer=newer, _met_again=self._met_again.copy())
        forked._described_at = {role: dict(its) for role, its in self._described_at.items()}
        return forked

    def as_stored(self) -> "EventState":
        """An equal state, for which the events that this one has taken count as stored."""
        later = self.later
        for timeline in self.recent:
            later = appended(later, timeline, len, Timeline.merged)
        counters = self.counters and self.counters.as_stored()
        return replace(self, later=later, recent=(), counters=counters)

    def before(self, split: str) -> "EventState":
        """As it stood before the rows of a held-out split."""
        place, counters = SPLITS.index(split), self.counters
        known = (self.latest_before[it] for it in SPLITS[place:] if it in self.latest_before)
        return EventState(
            self.catalogs,
            None if self.events is None else self.events.of_splits(SPLITS[:place]),
            next(known, self.latest),
            counters=counters
            and counters.with_runs(it for it in counters.runs if it.split < place),
        )

    def until(self, time: int) -> "EventState":
        """With only the stored events and counts from before a time."""
        log, runs = self.events, []
        for run in self.counters.runs if self.counters else ():
            if len(kept := run.timeline.where(run.timeline.events["time"] < time)):
                runs.append(run._replace(timeline=kept, latest=int(kept.events["time"].max())))
        log = None if log is None else log.where(log.events["time"] < time)
        counters = self.counters and self.counters.with_runs(runs)
        return EventState(self.catalogs, log, self.latest, self.latest_before, counters)

    @property
    def timelines(self) -> tuple[Timeline, ...]:
        return self.recent if self.events is None else (self.events, *self.later, *self.recent)

    def histories(
        self,
        users: np.ndarray,
        cutoffs: np.ndarray,
        most: int,
        positives_only: bool = False,
        training: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many, and which, are each user's last `EVENT`s strictly before a cutoff."""
        timelines = (it.positives if positives_only else it for it in self.timelines)
        found = [
            (it.training if training else it).last_before(users, cutoffs, most) for it in timelines
        ]
        if len(found) == 1:
            return found[0]
        owners = np.concatenate([np.arange(len(users)).repeat(lengths) for lengths, _ in found])
        events = Timeline.of(owners, joined([its for _, its in found])).events
        counts = np.sum([lengths for lengths, _ in found], axis=0)
        lengths = np.minimum(counts, most)
        return lengths, events.take(ranges(offsets_of(counts)[1:] - lengths, lengths))

    def with_recent(self, user: int, stored: np.ndarray) -> np.ndarray:
        """One user's `stored` events and those that were taken since, oldest first."""
        spans = ((it, *it.span(user)) for it in self.later + self.recent)
        if not (more := [it.events[start:stop] for it, start, stop in spans if stop > start]):
            return stored
        events = joined([stored, *more])
        return events.take(np.argsort(events["time"], kind="stable"))

    def take(
        self,
        schema: Schema,
        values: Values,
        count: int,
        *,
        unless_stored: bool = True,
        split: int = 0,
    ) -> int:
        """Take events, and return how many were new. An error leaves the state as it was.

        `values` has the schema's fields, with side tables joined. With `unless_stored`, an event
        that the stored state holds, or that is older than its horizon, isn't taken again. Equal
        events are true repeats beyond the number that it holds.
        """

        def column(field: Any, missing: Any) -> list[Any]:
            cells = values.get(field) or [missing]
            return cells * (count // len(cells))

        timed = "time" in schema.roles
        times = np.array(column(schema.role("time"), 0) if timed else [0] * count, np.int64)
        labels = np.array([column(it, np.nan) for it in schema.label_fields()], np.float32)
        labels = labels.reshape(-1, count).T
        owners = self.add_ids({it: column(schema.role(it), "") for it in self.catalogs})
        keys = self.counters.keys.of_values(values, count) if self.counters else None
        is_new = (
            ~self._holds(owners, keys, times) if unless_stored and timed else np.ones(count, bool)
        )
        if self.counters and keys is not None:
            self.counters = self.counters.taking(keys[is_new], times[is_new], labels[is_new])
        if self.catalogs:
            events = np.zeros(count, EVENT)
            events["time"], events["item"], events["part"] = times, owners["item"], split
            events["positive"] = labels[:, 0] > 0 if labels.size else True
            if (named := is_new & (owners["user"] >= 0) & (owners["item"] >= 0)).any():
                new = Timeline.of(owners["user"][named], events[named])
                self.recent = appended(self.recent, new, len, Timeline.merged)
        for role in self.latest:
            self.describe(schema, role, np.where(is_new, owners[role], -1), values, times)
        return int(is_new.sum())

    def describe(
        self, schema: Schema, role: str, owners: np.ndarray, values: Values, times: np.ndarray
    ) -> None:
        """Note these rows' values as their users' or items' latest, unless those are newer."""
        described_at, rows = self._described_at[role], []
        positions, moments = owners.tolist(), times.tolist()
        for row in np.argsort(times, kind="stable").tolist():
            if positions[row] >= 0 and moments[row] >= described_at.get(positions[row], NEVER):
                described_at[positions[row]] = moments[row]
                rows.append(row)
        for field in schema.log_fields() if rows else ():
            if cells := values.get(field):
                cells = cells * (len(owners) // len(cells))
                # `is_missing`, with no call for each cell.
                given = {
                    positions[n]: it for n in rows if (it := cells[n]) == it and (it or it == 0)
                }
                self.newer[role].setdefault(field, {}).update(given)

    def forget_times_of_values(self) -> None:
        """From now on any row's values replace the latest, as they do in a state that is loaded."""
        self._described_at = {role: {} for role in CATALOGS}

    def holds(self, schema: Schema, values: Values, count: int) -> np.ndarray:
        """Which of these events are stored. It changes nothing, and ignores earlier calls."""
        ids = {role: values[schema.role(role)] for role in self.catalogs}
        owners = {it: np.array(self.catalogs[it].index.positions(ids[it])) for it in ids}
        keys = self.counters.keys.of_values(values, count) if self.counters else None
        (other := copy.copy(self))._met_again = Counter()
        return other._holds(owners, keys, np.array(values[schema.role("time")], np.int64))

    def add_ids(self, ids: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
        """By role, the catalog positions of these ids, which are added where they are new."""
        for role, its in ids.items():
            if self.catalogs[role].index.added + len(its) > MOST_NEW_IDS:
                raise UserError(
                    f"The model can take in {MOST_NEW_IDS:,} new {role}s, and has reached that "
                    "limit. Load a newer export."
                )
        return {it: np.array(self.catalogs[it].index.add(ids[it]), np.int64) for it in ids}

    def _holds(
        self, owners: Mapping[str, np.ndarray], keys: np.ndarray | None, times: np.ndarray
    ) -> np.ndarray:
        """By user, item and time; or where a row lacks one of those, by its counters' keys."""
        counts = np.zeros(len(times), np.int64)
        if not (times <= self.stored_until).any():
            return counts > 0
        names, held = [times], times < self.horizon
        if self.counters and keys is not None:
            counts, held = self.counters.held(keys, times), held | (times < self.counters.horizon)
            names += list(keys.T)
        if self.events is not None:
            users, items = owners["user"], owners["item"]
            counts[named := (users >= 0) & (items >= 0)] = 0
            for log in (self.events, *self.later):
                starts, stops = (log.end_before(users, it) for it in (times, times + 1))
                rows = np.arange(len(times)).repeat(stops - starts)
                same = log.events["item"][ranges(starts, stops - starts)] == items[rows]
                counts += np.bincount(rows[same], minlength=len(times))
            names, held = [*names, users, items], np.where(named, times < self.horizon, held)
        for row in counts.nonzero()[0].tolist():
            self._met_again[name := hash(tuple(int(it[row]) for it in names))] += 1
            held[row] |= self._met_again[name] <= counts[row]
        return held

    @cached_property
    def stored_until(self) -> int:
        """The time of the newest stored event."""
        runs = self.counters.stored if self.counters else ()
        logs = () if self.events is None else (self.events, *self.later)
        times = (int(it.events["time"].max(initial=NEVER)) for it in logs)
        return max([NEVER, *times, *(it.latest for it in runs)])

    def trim(self, schema: Schema) -> None:
        """Keep the events that were taken within twice the limits. That is seldom any work."""
        self.counters = self.counters and self.counters.trimmed()
        oldest, *others = self.recent or [None]
        if oldest is not None and len(oldest) > 2 * max(MOST_EVENTS, self._trimmed_to):
            oldest = _trimmed(oldest, schema)[0]
            self.recent, self._trimmed_to = (oldest, *others), len(oldest)

    _trimmed_to = 0

    def compacted(self, schema: Schema, bounded: bool = True) -> "EventState":
        """An equal state that holds all as stored, and so can be saved. It may be `bounded`."""
        catalogs = {role: catalog.compacted() for role, catalog in self.catalogs.items()}
        state = EventState(catalogs, self.events, self.latest, self.latest_before, self.counters)
        state.horizon = self.horizon
        if self.counters:
            runs = self.counters.runs
            state.counters = self.counters.compacted() if bounded else self.counters.with_runs(runs)
        if any(it.index.added for it in self.catalogs.values()) or any(self.newer.values()):
            state.latest, state.latest_before = {}, {}
            for role, table in self.latest.items():
                state.latest[role] = with_newer(table, self.newer[role], len(catalogs[role]))
        if self.catalogs and (self.later or self.recent or self.catalogs["user"].index.added):
            state.events = Timeline.merged(self.timelines).numbered(len(catalogs["user"]))
        if bounded and state.events is not None and len(state.events) > MOST_EVENTS:
            state.events, horizon = _trimmed(state.events, schema)
            state.horizon = max(state.horizon, horizon)
        return state


def _trimmed(events: Timeline, schema: Schema) -> tuple[Timeline, int]:
    horizon = horizon_of(events.events["time"], MOST_EVENTS)
    longest = max((it.max_length or 0 for it in schema.built_histories.values()), default=0)
    return events.trimmed(horizon, max(longest, MOST_OLDER), MOST_USERS), horizon
