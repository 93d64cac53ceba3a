"""A stream's event state, which holds the rows that have been trained on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events import journal
from recsys.data.encoder.events.counters import Counters
from recsys.data.encoder.events.state import MOST_USERS, EventState
from recsys.data.encoder.events.timeline import EVENT, NEVER, Timeline
from recsys.data.encoder.fields import Parsed, values_of
from recsys.data.encoder.negatives import DrawnNegatives
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.stored_values import column_for, stored_name
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Vocabulary
from recsys.data.preparation.catalogs.remembering import same_catalogs
from recsys.data.preparation.counters import same_counters

CELLS_BETWEEN_COMPACTIONS = 2**22
MOST_IDS = {"user": MOST_USERS, "item": 2**23}
"""Of a catalog. Beyond that, those that have been idle for the longest leave it."""
MOST_IN_DELTAS = 2**20
"""Events, which opening the export takes one table at a time."""
_COST_OF_A_TABLE = 256
"""In events."""


class Described(NamedTuple):
    """A global batch of a stream."""

    rows: Rows
    times: np.ndarray = np.zeros(0, np.int64)
    """Of the log's rows among them, where the stream keeps events."""
    known_items: int = 0
    """The size of the catalog before these rows."""


class StreamEvents:
    """Every rank holds the same. Its sums depend only on the batches, and so continue exactly."""

    def __init__(self, encoder: Encoder) -> None:
        """The state of `encoder` is empty, or a warm start's."""
        self._start = encoder.transforms.state
        self._schema = encoder.transforms.schema
        self._fields = journal.event_fields(self._schema)
        self._unpublished: list[list[pa.Table]] = []
        self._in_deltas, self._latest = MOST_IN_DELTAS, NEVER
        self.restore(encoder.with_state(self._start.fork()), 0)

    @property
    def state(self) -> EventState:
        return self.encoder.transforms.state

    def restore(self, encoder: Encoder, cells: int) -> None:
        """Go on from a state that has taken so many `cells` since it was last bounded."""
        self.encoder, self.cells, state = encoder, cells, encoder.transforms.state
        state.counters = state.counters and state.counters.with_runs((), state.counters.runs)
        self._drawn = DrawnNegatives(self.encoder.transforms, "test")

    def describe(self, parsed: Parsed) -> Described:
        """Take a batch's rows, and encode each as of its time, with any drawn negatives."""
        if self.cells >= CELLS_BETWEEN_COMPACTIONS:
            state = _with_bounded_catalogs(self.state.compacted(self._schema))
            self.restore(self.encoder.with_state(state), 0)
        known = len(self.state.catalogs.get("item", ()))
        self._take(parsed)
        pieces = (
            (it for it, _ in self._drawn.added_to(parsed)) if self._schema.negatives else [parsed]
        )
        rows = Rows.joined([self.encoder.transforms.encode(it)[0] for it in pieces])
        return Described(rows, parsed[self._schema.role("time")].to_numpy(), known)

    def _take(self, parsed: Parsed) -> None:
        """But for the rows that a warm start has brought already."""
        table, times = journal.table_of(self._fields, parsed), parsed[self._schema.role("time")]
        first, last = times.to_numpy().min(), times.to_numpy().max()
        if first <= self._start.stored_until:
            table = table.filter(~self._start.holds(self._schema, values_of(parsed), len(table)))
        if not len(table):
            return
        journal.take_table(self.state, self._schema, self._fields, table)
        self.cells += len(table) * len(self._fields)
        if self._in_deltas < MOST_IN_DELTAS:
            # What an event adds to a counter depends on those before it that were known by then.
            if not self._unpublished or first < self._latest:
                self._unpublished.append([])
                self._in_deltas += _COST_OF_A_TABLE
            self._unpublished[-1].append(table)
            self._in_deltas, self._latest = self._in_deltas + len(table), last

    def stored(self) -> Encoder:
        """With all events as stored ones."""
        return self.encoder.with_state(self.state.compacted(self._schema, bounded=False))

    def exported(self) -> Encoder:
        """For a full export, which the following deltas add to."""
        self._unpublished, self._in_deltas = [], 0
        return self.encoder

    @property
    def fit_in_a_delta(self) -> bool:
        return self._in_deltas < MOST_IN_DELTAS

    def for_a_delta(self) -> list[bytes]:
        """The events since the last publication."""
        groups, self._unpublished = self._unpublished, []
        tables = (pa.concat_tables(it, promote_options="permissive") for it in groups)
        return list(map(journal.to_bytes, tables))


def without_events(state: EventState) -> EventState:
    """An empty state with the catalogs and the columns of this one, and with no counters."""
    catalogs = {r: Vocabulary(it.table[:0], it.reading) for r, it in state.catalogs.items()}
    events = Timeline(np.zeros(1, np.int64), np.zeros(0, EVENT)) if catalogs else None
    return EventState(catalogs, events, {role: it[:0] for role, it in state.latest.items()})


def first_state(fitted: Transforms, earlier: Transforms | None) -> EventState:
    """What a stream starts with: an `earlier` run's events, and the items of its side tables.

    The rows that `fitted` was fitted to are left out, since they are yet to be trained on.
    """
    schema, state = fitted.schema, without_events(fitted.state)
    if earlier and same_catalogs(schema, earlier.schema):
        then = earlier.state
        assert then.events is not None
        state.catalogs = {role: it.fork() for role, it in then.catalogs.items()}
        state.events = Timeline(then.events.offsets, then.events.events.copy())
        state.events.events["part"], state.horizon = 0, then.horizon
        for role, table in then.latest.items():
            old = {stored_name(it): column_for(it, table) for it in schema.log_fields()}
            kinds = state.latest[role].schema
            columns = [old[it.name] or pa.nulls(len(table), it.type) for it in kinds]
            state.latest[role] = pa.table(columns, kinds.names)
    if schema.counters:
        state.counters = Counters(schema, fitted.counter_scalers)
        if earlier and earlier.state.counters and same_counters(schema, earlier.schema):
            runs, horizon = earlier.state.counters.runs, earlier.state.counters.horizon
            state.counters = Counters(schema, fitted.counter_scalers, runs, horizon)
    for side in fitted.sides if state.catalogs else ():
        if side.key == schema.roles["item"]:
            state.catalogs["item"].index.add(side.keys.ids.to_pylist())
    return state.compacted(schema)


def _with_bounded_catalogs(state: EventState) -> EventState:
    """Of a compacted state."""
    if state.events is None or all(len(state.catalogs[it]) <= n for it, n in MOST_IDS.items()):
        return state
    events = state.events.events.copy()
    owners, catalogs, latest = {"user": state.events.owners(), "item": events["item"]}, {}, {}
    for role, catalog in state.catalogs.items():
        np.maximum.at(times := np.full(len(catalog), NEVER), owners[role], events["time"])
        kept = np.sort(np.argsort(times, kind="stable")[-MOST_IDS[role] :])
        places = np.full(len(catalog), -1)
        places[kept] = np.arange(len(kept))
        owners[role], latest[role] = places[owners[role]], state.latest[role].take(kept)
        catalogs[role] = Vocabulary(catalog.table.take(kept), catalog.reading)
    events["item"], named = owners["item"], (owners["user"] >= 0) & (owners["item"] >= 0)
    timeline = Timeline.of_sorted(owners["user"][named], events[named])
    return replace(
        state, catalogs=catalogs, latest=latest, events=timeline.numbered(len(catalogs["user"]))
    )
