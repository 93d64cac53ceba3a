"""What an export knows of each item now, and which items have changed since it was opened."""

import itertools
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import plain
from recsys.data.encoder.parsing import join_sides
from recsys.data.encoder.request_fields import RequestParser
from recsys.data.encoder.stored_values import stored_values
from recsys.data.field import Field

STAMPS = itertools.count(1)
"""One clock for the changes of all models, since a rule may depend on two."""
_KINDS = ("id", "list", "text", "number", "time")


class ItemValues:
    """The items' columns, from side tables and latest values. Any thread may call."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.stamp = encoder, next(STAMPS)
        self._changes: dict[str, tuple[int, int]] = {}
        """By id, in the order of their last changes: that one's stamp, and the earliest time."""
        self.change_count, self._lock = 0, threading.Lock()

    @cached_property
    def parser(self) -> RequestParser:
        return RequestParser(self.encoder, labels=True)

    @cached_property
    def fields(self) -> dict[str, list[Field]]:
        """By column. A log's column counts unless it is known to belong to the user or request."""
        fitted, schema = self.encoder.transforms, self.encoder.transforms.schema
        keys = {it.column for it in schema.log_fields() if fitted.state.latest}
        keys -= {column for column, role in fitted.follows.items() if role == "user"}
        keys -= {*schema.roles.values(), *(schema.context or ())}
        keys.add(schema.roles["item"])
        found: dict[str, list[Field]] = {}
        for kind, field in itertools.product(_KINDS, schema.fields(labels=False)):
            if field.kind == kind and schema.joined.get(field.column, field.column) in keys:
                found.setdefault(field.column, []).append(field)
        return found

    def of(self, field: Field, ids: pa.Array) -> pa.Array:
        """The values of these items, missing for one that the model doesn't know."""
        self.encoder.files.verify_all()
        fitted, item = self.encoder.transforms, self.encoder.transforms.schema.role("item")
        key, state = fitted.schema.joined.get(field.column), fitted.state
        parsed = {item: ids}
        if (logged := Field("id", key) if key else field) != item:
            positions = state.catalogs["item"].index.find(ids)
            parsed = stored_values(state.latest["item"], positions, [logged], state.newer["item"])
        if key:
            join_sides(parsed, fitted.sides, [field])
        return plain(parsed[field])

    def note(self, ids: Sequence[str], times: Sequence[Any]) -> None:
        """Call it once these items have been met or described, at these times."""
        with self._lock:
            stamp, changes = next(STAMPS), self._changes
            for id_, time in zip(ids, times, strict=True):
                changes[id_] = stamp, min(time, changes.pop(id_, (0, time))[1])
            self.change_count += len(ids)

    def changed_since(self, stamp: int) -> dict[str, int]:
        """Those items' ids, each with the earliest time that was noted for it."""
        with self._lock:
            newer = itertools.takewhile(
                lambda it: it[1][0] > stamp, reversed(self._changes.items())
            )
            return {id_: first for id_, (_, first) in newer}
