"""The folder of `--events`: writing what is posted, and keeping each model up to date with it."""

import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from recsys.data.cells.chunk import find_column, shorten
from recsys.data.cells.times import SECOND
from recsys.data.encoder.fields import is_missing
from recsys.data.field import Field
from recsys.errors import UserError, suggest
from recsys.serving.live import REQUEST_ID, Checked
from recsys.serving.served import Served
from recsys.serving.server.journal import BATCH_END, Journal, Position, rows_of
from recsys.serving.server.metrics import ServerMetrics
from recsys.storage import checksum, write_whole, writing

POLL_SECONDS = 0.2
_EVENT_SECONDS, _ITEM_SECONDS = 2.0, 3600.0
_MOMENT = ".moment"
"""Beside an item's columns: `LiveState.now` when it was posted."""

Columns = dict[str, list[Any]]
log = logging.getLogger(__name__)


class _Follower:
    """A model, and how far it has read the journals."""

    def __init__(self, role: str, served: Served, metrics: ServerMetrics) -> None:
        self.served, self.live, self._role, self._metrics = served, served.live, role, metrics
        self.events_at = self.items_at = Position(1)
        self._has_skipped = False

    def read_items(self, journal: Journal, end: Position) -> None:
        def add(rows: list[dict[str, Any]]) -> None:
            self.live.add_items(self.live.check_items(rows), [row[_MOMENT] for row in rows])

        for number, content in journal.between(self.items_at, end):
            self._each(content, add)
            self.items_at = min(Position(number + 1), end)
        self.items_at = end

    def read_events(self, journal: Journal, end: Position) -> int:
        """Return the first file that is not older than all events that were new."""
        latest, earliest_new = dict[int, int](), list[int]()

        def take(rows: list[dict[str, Any]]) -> None:
            events = self.live.check_events(rows)
            new = self.live.take(events)
            times = events.values[self.live.time] if self.live.time else [0]
            latest[number] = max(latest.get(number, times[0]), *times)
            earliest_new.extend([min(times)] if new else [])

        for number, content in (
            journal.between(self.events_at, end) if self.live.keeps_events else ()
        ):
            self._each(content, take)
            self.events_at = min(Position(number + 1), end)
        self.events_at, earliest = end, min(earliest_new, default=float("inf"))
        return next((it for it in latest if latest[it] >= earliest), end.file)

    def _each(self, content: bytes, take: Callable[[list[dict[str, Any]]], None]) -> None:
        """A batch that another export accepted, and that this one can't read, spoils no other."""
        try:
            if content:
                take(rows_of(content))
        except (UserError, ValueError) as error:
            if len(batches := content.split(BATCH_END)[:-1]) < 2:
                return self.skip(content.count(b"\n"), error)
            for batch in batches:
                self._each(batch + BATCH_END, take)

    def skip(self, rows: int, error: Exception) -> None:
        if not self._has_skipped:
            log.warning("The %s skips posted rows that it can't take: %a", self._role, str(error))
        self._has_skipped = True
        self._metrics.skipped.labels(self._role).inc(rows)


class EventFolder:
    """One worker's view of the folder. All workers take all rows, in the journals' order."""

    def __init__(self, folder: Path, metrics: ServerMetrics) -> None:
        with writing(folder):
            self._events = Journal(folder, "events", _EVENT_SECONDS)
            self._items = Journal(folder / "_items", "items", _ITEM_SECONDS)
        self._metrics, self._lock, self._problem = metrics, threading.Lock(), ""
        self._followers: dict[str, _Follower] = {}

    def follow(self, role: str, served: Served) -> None:
        """Replay the folder into a newly opened export, which then takes over its role.

        A note says which files the export held already. Later exports of its run skip those.
        """
        follower, first = _Follower(role, served, self._metrics), 0
        note = self._events.folder / f".held-{checksum(served.encoder.fingerprint.encode())}"
        step, end = served.export.manifest.get("step", 0), self._events.end()
        until = served.encoder.transforms.state.stored_until
        with suppress(FileNotFoundError, ValueError, KeyError):
            held = json.loads(note.read_text())
            if step >= held["step"] and until >= held["until"] and end.file >= held["first"]:
                first = held["first"]
        follower.events_at = Position(first or min(self._events.sealed(), default=1))
        follower.read_items(self._items, self._items.end())
        first = follower.read_events(self._events, end)
        with suppress(UserError):  # It only saves time, and a full disk must not stop a switch.
            write_whole(note, json.dumps({"step": step, "until": until, "first": first}))
        if served.retrieves:
            served.vectors.current()
        with self._lock:
            self._followers[role] = follower
            self._catch_up()

    def poll(self, last: bool = False) -> None:
        """Take what other workers wrote, and seal the files that are due."""
        try:
            with self._lock:
                self._catch_up()
            self._events.seal(now=last)
            self._items.seal(now=last)
            self._problem = ""
        except Exception as error:  # The next poll goes on from where this one got to.
            if self._problem != repr(error):
                log.error("Could not follow %s: %a", self._events.folder, repr(error))
            self._problem = repr(error)

    def post_events(self, rows: list[dict[str, Any]]) -> None:
        """Check events against every model, write them to the disk, and take them."""
        with self._lock:
            followers, columns = list(self._followers.values()), self._columns(rows)
            checked = [it.live.check_events(columns) for it in followers]
            self._catch_up()
            with self._events.locked() as end:
                for follower, events in zip(followers, checked, strict=True):
                    follower.read_events(self._events, end)
                    follower.live.place(events)
                    schema, time = follower.served.encoder.transforms.schema, follower.live.time
                    if time and schema.reading.format:
                        columns[time.column] = [it // SECOND for it in events.values[time]]
                # A stream fixes its features by its first file, so that must name them all.
                blank = (it.live.log_columns for it in followers)
                columns = {name: [None] * len(rows) for its in blank for name in its} | columns
                end = self._events.append(end, _as_rows(columns, checked))
            for follower, events in zip(followers, checked, strict=True):
                follower.events_at = end
                try:
                    follower.live.take(events)
                except UserError as error:
                    follower.skip(events.size, error)

    def post_items(self, rows: list[dict[str, Any]]) -> None:
        """As `post_events`."""
        with self._lock:
            lives, columns = [it.live for it in self._followers.values()], self._columns(rows)
            checked = [it.check_items(columns) for it in lives]
            self._catch_up()
            columns[_MOMENT] = [max(it.now() for it in lives)] * len(rows)
            with self._items.locked() as end:
                self._items.append(end, _as_rows(columns, checked))
            self._catch_up()

    def _catch_up(self) -> None:
        # In this order, an item that was posted before an event is known to it.
        events, items = self._events.end(), self._items.end()
        for follower in self._followers.values():
            follower.read_items(self._items, items)
            follower.read_events(self._events, events)

    def _columns(self, rows: list[dict[str, Any]]) -> Columns:
        """Under the log's names. Each must be known to some model."""
        models = [it.served for it in self._followers.values()]
        parsers = [it.live.parser for it in models]
        for place, row in enumerate(rows):
            if not {dict, list}.isdisjoint(map(type, row.values())):
                rows[place] = row = dict(_flattened(row))
                for parser in parsers:
                    parser.require_flat(row, f"rows[{place}]")
        names = dict.fromkeys(name for row in rows for name in row)
        for name in names:
            if name != REQUEST_ID and not any(it.knows(name) for it in parsers):
                hint = suggest(name[:100], [column for it in parsers for column in it.inputs])
                raise UserError(f"A row has {shorten(name)}, which is no column. {hint}")
        for parser in parsers:
            parser.require_known([dict.fromkeys(filter(parser.knows, names))], "A row")
        known = list(
            {it: 0 for model in models for it in (*model.encoder.log_columns, *model.inputs)}
        )
        columns = {find_column(it, known) or it: [row.get(it) for row in rows] for it in names}
        odd = set(map(type, columns.get(REQUEST_ID, ()))) - {str, type(None)}
        if odd and not any(it.knows(REQUEST_ID) for it in parsers):
            raise UserError(f"A row's {REQUEST_ID!r} is not a string, as an answer's is.")
        if not columns:
            raise UserError("The rows have no columns.")
        return columns


def _flattened(row: dict[str, Any], outer: str = "") -> Iterator[tuple[str, Any]]:
    for key, cell in row.items():
        yield from (
            _flattened(cell, f"{outer}{key}.") if type(cell) is dict else [(outer + key, cell)]
        )


def _as_rows(columns: Columns, checked: list[Checked]) -> Iterator[dict[str, Any]]:
    """Where parsing loses nothing, its result is written, so that batches spell cells alike."""
    readings: dict[str, list[list[Any] | None]] = defaultdict(list)
    for field, cells in (it for values, _ in checked for it in values.items()):
        readings[field.column].append(_spelled(field, cells))
    for name, (first, *others) in readings.items():
        if first is not None and all(it == first for it in others):
            columns[name] = first
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def _spelled(field: Field, cells: list[Any]) -> list[Any] | None:
    if label := field.label:
        is_plain = label.kind == "binary" and label.positive is None and label.at_least is None
        return [None if is_missing(it) else int(it) for it in cells] if is_plain else None
    return (
        None if field.kind in ("time", "text") else [None if is_missing(it) else it for it in cells]
    )
