"""Events and items that arrive after an export: checking them, and giving them to its state."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from recsys.data.cells.chunk import Malformed
from recsys.data.cells.times import DAY, SECOND
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import Values, is_missing, length_of, values_of
from recsys.data.encoder.parsing import parser_for
from recsys.data.encoder.request_fields import MISSING, RequestParser
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.data.field import Field
from recsys.data.readers.files import find_files
from recsys.errors import UserError, require
from recsys.serving.item_values import ItemValues
from recsys.serving.requests import chunks_of, request_of
from recsys.storage import Address, resolve_path

REQUEST_ID = "request_id"
"""An event may have this column, which names the answer that led to it."""
_MOST_DEVIATIONS = 10_000
"""A stream stops at a regression label that is further from the mean."""


class Checked(NamedTuple):
    """Events or items that can be taken. Each field has a value for every row."""

    values: Values
    size: int


def forked(encoder: Encoder) -> Encoder:
    """An equal encoder, whose events and items this one doesn't get."""
    fitted = encoder.transforms
    sides = [side.fork() for side in fitted.sides]
    return replace(encoder, transforms=replace(fitted, state=fitted.state.fork(), sides=sides))


class LiveState:
    """Changes an encoder's event state and side tables. Writers take turns, and readers don't."""

    def __init__(
        self, encoder: Encoder, rows: RequestEncoder, has_vectors: bool, unread: Collection[str]
    ) -> None:
        self._unread = unread
        self._encoder, self._rows, self._lock = encoder, rows, threading.Lock()
        self._state, self._schema = encoder.transforms.state, encoder.transforms.schema
        self.time = self._schema.role("time") if "time" in self._schema.roles else None
        self.keeps_events = bool(self._state.catalogs or self._state.counters)
        self._has_vectors, self._changed_items = has_vectors, set[int]()
        self._newest, self.items = 0, ItemValues(encoder)
        self.ignored: set[str] = set()
        """The names in rows so far that the log never had."""

    @property
    def parser(self) -> RequestParser:
        return self.items.parser

    @cached_property
    def log_columns(self) -> list[str]:
        """Those that training reads."""
        fields = self._schema.fields(labels=True)
        return [it.column for it in fields if it.column not in self._schema.joined]

    def check_events(self, rows: Any, context: Any = None) -> Checked:
        """Parse events, and refuse what training would refuse."""
        schema = self._schema
        values, count = checked = self._parse(rows, context)
        needed = [[self.time]] if self.time and not schema.reading.format else []
        if schema.labels:
            needed.append(schema.label_fields())
        else:
            has_guests = schema.allows_guests and not schema.reading.format
            needed += [[schema.role(it)] for it in ("item", "user")[: 2 - has_guests]]
        for fields in needed:
            _require_one(checked, fields, "event")
        if self.time and not schema.reading.format and count:
            # It would become the counters' present, and its values would stay the latest for ever.
            furthest = max(self.now(), time.time_ns() // 1000) + 366 * DAY
            problem = "is over a year after both today and the newest event"
            _refuse(np.array(values[self.time]) > furthest, self.time, problem)
        for field, task in zip(schema.label_fields(), self._encoder.features.tasks, strict=False):
            if task.kind == "regression":
                gaps = np.abs(np.array(values.get(field, [])) - task.label_mean)
                problem = f"is over {_MOST_DEVIATIONS:,} standard deviations from the mean label"
                _refuse(gaps > _MOST_DEVIATIONS * task.label_std, field, problem)
        if "weight" in schema.roles:
            weights = np.array(values.get(field := schema.role("weight"), [1] * count))
            _refuse(weights < 0, field, "is not a sample weight, which must be 0 or more")
            values[field] = np.nan_to_num(weights, nan=1).tolist()
        return checked

    def check_items(self, rows: Any) -> Checked:
        """Parse items, whose columns are the log's or those of the item's side tables."""
        schema = self._schema
        if "item" not in schema.roles:
            raise UserError("This model has no items to add to. Train it with data.item set.")
        checked, item = self._parse(rows, None), schema.role("item")
        _require_one(checked, [item], "item")
        for field, cells in checked.values.items():
            key = schema.joined.get(field.column, item.column)
            if key != item.column or field.column == schema.roles.get("user") or field.label:
                given = np.array([not is_missing(it) and it != [] for it in cells])
                _refuse(given, field, "doesn't describe an item. Leave the column out")
        return checked

    def place(self, events: Checked) -> None:
        """Put each event of a sequence that has no position after its user's last."""
        if not (self._schema.reading.format and self.time and events.size):
            return
        times = events.values.setdefault(self.time, [None] * events.size)
        users, last = events.values[self._schema.role("user")], dict[str, int]()
        for row, position in enumerate(self._rows.positions("user", events.values)):
            if (user := users[row]) not in last:
                known = self._rows.events_of(position)["time"]
                last[user] = int(known.max(initial=max(self._state.horizon, 0)))
            times[row] = last[user] + SECOND if times[row] is None else times[row]
            last[user] = max(last[user], times[row])

    def take(self, events: Checked) -> int:
        """Return how many of the events were new."""
        if not (self.keeps_events and events.size):
            return 0
        with self._lock:
            self.place(events)
            new = self._rows.take(*events)
            self._newest = max(self._newest, *events.values[self.time]) if self.time else 0
            if self._state.catalogs and (ids := events.values.get(self._schema.role("item"))):
                self.items.note(ids, events.values[self.time] if self.time else [0] * len(ids))
            if self._has_vectors:
                items = self._rows.positions("item", events.values)
                stored = len(self._state.catalogs["item"].index.ids)
                least = 0 if self._in_vectors & events.values.keys() else stored
                self._changed_items.update(it for it in items if it >= least)
        return new

    def now(self) -> int:
        """The moment just after the newest event."""
        return max(self._newest, self._state.stored_until) + 1 if self.time else 0

    def add_items(self, items: Checked, moments: list[int] | None = None) -> None:
        """Events before an item's moment, which is `now` by default, don't describe it again."""
        if not items.size:
            return
        schema, item = self._schema, self._schema.role("item")
        with self._lock:
            if self._state.catalogs:
                owners = self._state.add_ids({"item": items.values[item]})["item"]
                own = {it: items.values[it] for it in self._describing & items.values.keys()}
                times = np.array(moments or [self.now()] * items.size)
                is_given = [
                    any(not is_missing(it[n]) for it in own.values()) for n in range(items.size)
                ]
                self._state.describe(schema, "item", np.where(is_given, owners, -1), own, times)
                self._changed_items.update(owners.tolist())
            for side in self._encoder.transforms.sides:
                if side.key == item.column:
                    side.add(items.values[item], items.values)
            added = moments or [self.now()] * items.size
            given = (self.time and items.values.get(self.time)) or added
            pairs = zip(given, added, strict=True)
            self.items.note(items.values[item], [it if own is None else own for own, it in pairs])

    def refresh(self, update: Callable[[np.ndarray], None]) -> None:
        """Call `update` with the positions of the items that are new or may have new values."""
        if self._changed_items:
            with self._lock:
                if self._changed_items:
                    update(np.array(sorted(self._changed_items)))
                    self._changed_items.clear()

    @cached_property
    def _describing(self) -> set[Field]:
        """The log's fields that an item has latest values of."""
        schema = self._schema
        return {*schema.log_fields()} - {
            *map(schema.role, self._state.catalogs),
            *schema.optional_time(),
        }

    @cached_property
    def _in_vectors(self) -> set[Field]:
        """Those of them that an item's vector may depend on."""
        read = [it for name, it in self._schema.features.items() if name not in self._unread]
        keys = {Field("id", it) for it in self._schema.joined.values()}
        return self._describing & {*keys, *(field for it in read for field in it.how.fields)}

    def _parse(self, rows: Any, context: Any) -> Checked:
        if isinstance(rows, str | os.PathLike | Address):
            require(not context, "context", context, "goes with rows in memory, not with a file")
            return _joined(self._read(rows))
        request = request_of(rows, context, self.parser.reads)
        self.parser.require_context(request.context)
        self.ignored |= {name for name in request.rows if not self.parser.knows(name)}
        return _joined(Checked(self.parser.parse(it), it.count) for it in chunks_of(request))

    def _read(self, path: Any) -> Iterator[Checked]:
        encoder, schema = self._encoder, self._schema
        fields = schema.fields(labels=True)
        source = encoder.open(find_files(str(resolve_path(path)), "file"), self.log_columns)
        self.ignored |= {name for name in source.names if not self.parser.knows(name)}
        # What a side table holds already is not joined here, or it would pass for a given value.
        sides, own = encoder.transforms.sides, encoder.log_columns
        parser = parser_for(source, schema, sides, True, own, fields).without_sides()
        parser.optional = set(parser.columns)
        for parsed, _ in parser.read(source, Malformed()):
            if source.reading.format:  # Its positions count from the start of the file.
                del parsed[schema.role("time")]
            yield Checked(values_of(parsed), length_of(parsed))


def _joined(chunks: Iterable[Checked]) -> Checked:
    whole, size = Values(), 0
    for values, count in chunks:
        size += count
        for field, cells in values.items() if count else ():
            whole.setdefault(field, []).extend(cells * (count // len(cells)))
    return Checked(whole, size)


def _require_one(checked: Checked, fields: list[Field], what: str) -> None:
    columns = (checked.values.get(it) or [MISSING[it.kind]] * checked.size for it in fields)
    missing = np.all([[*map(is_missing, cells)] for cells in columns], axis=0)
    others = " or another label" * (len(fields) > 1)
    _refuse(missing, fields[0], f"is missing, and each {what} needs it{others}")


def _refuse(bad: np.ndarray, field: Field, problem: str) -> None:
    if bad.any():
        raise UserError(f"Row {bad.argmax()} (counting from 0): {field.column!r} {problem}.")
