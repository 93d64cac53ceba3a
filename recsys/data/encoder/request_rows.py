"""From a request's values to rows: what `Transforms.encode` gives, at a few rows' cost.

Nothing here reads more of a vocabulary, a side table or the events than the request names.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import whole
from recsys.data.cells.times import SECOND
from recsys.data.declarations import Feature
from recsys.data.encoder.encoder import Encoded, Encoder
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.fields import Values, is_missing
from recsys.data.encoder.id_index import IdIndex
from recsys.data.encoder.request_fields import MISSING, beside
from recsys.data.encoder.request_memo import Memo
from recsys.data.encoder.rows import PastEvents, Rows
from recsys.data.encoder.stored_values import stored_name
from recsys.data.field import Field
from recsys.data.kinds.base import BagKind, BinnedKind, DenseKind, IdKind
from recsys.data.kinds.id import Id
from recsys.data.kinds.number import NumberScaler
from recsys.data.schema import CATALOGS


class _Bag(NamedTuple):
    rows: list[int]
    weights: list[float] | None = None
    unknown: int = 0
    ids: Sequence[str] = ()
    times: np.ndarray | None = None


class RequestEncoder:
    """Encodes a request's parsed fields as a model's inputs."""

    def __init__(
        self, encoder: Encoder, unread: Collection[str] = (), placed: bool = False
    ) -> None:
        """The ids of `unread` features are never unknown, but for a user who has no events.

        If `placed`, rows get their users' and items' catalog positions and their times.
        """
        self._placed = placed
        fitted, schema = encoder.transforms, encoder.transforms.schema
        self._fitted, self._schema, self._files = fitted, schema, encoder.files
        self._memo = Memo()
        self._dtype = fitted.row_format.dtype
        self._fields = {name: spec.how.fields for name, spec in schema.features.items()}
        self._tables = {name: schema.table_of(name) for name in schema.id_features}
        kinds = {name: spec.how for name, spec in schema.features.items()}
        self._bag_kinds = {name: it for name, it in kinds.items() if isinstance(it, BagKind)}
        self._dense_kinds = {name: it for name, it in kinds.items() if isinstance(it, DenseKind)}
        self._counters, self._has_taken = set(schema.counters), False
        user = schema.feature_of("user")
        self._by_catalog = user if user in unread and "user" in fitted.state.catalogs else None
        self.counted = [
            name
            for name, table in self._tables.items()
            if fitted.may_lack_ids(table) and (name not in unread or name == self._by_catalog)
        ]
        """The features whose ids can be unknown."""
        joined = [field for field in schema.fields(labels=False) if field.column in schema.joined]
        self._joins = [
            (side, [(f, side.table[stored_name(f)]) for f in joined if stored_name(f) in names])
            for side in fitted.sides
            for names in [side.table.column_names]
        ]

    def positions(self, role: str, values: Values) -> list[int]:
        """In the catalog; -1 for a stranger."""
        index = self._fitted.state.catalogs[role].index
        return self._memo.get(index, values.get(self._schema.role(role), [""]), index.positions)

    def _look_up(self, table: str, ids: Iterable[str]) -> list[int]:
        return self._memo.get(table, list(ids), partial(self._fitted.rows_of_few, table))

    def unknown_in(self, encoded: Encoded) -> dict[str, int]:
        """For rows that were read as a file's are."""
        unknown = {name: n for name, n in encoded.unseen.items() if name in self.counted}
        if self._by_catalog in unknown:
            unknown[self._by_catalog] = int((encoded.rows.records["user_item"][:, 0] < 0).sum())
        return unknown

    def add_latest(self, values: Values, role: str, fields: Iterable[Field]) -> None:
        """Fill in what is absent or missing with what was last known of each row's user or item."""
        if (latest := self._fitted.state.latest.get(role)) is not None:
            positions, names = self.positions(role, values), set(latest.column_names)
            index = self._fitted.state.catalogs[role].index
            for field in fields:
                if (name := stored_name(field)) in names:
                    newer = self._fitted.state.newer[role].get(field)
                    self._fill(values, field, index, latest[name], positions, newer)

    def encode(
        self, values: Values, count: int, timed_by: Values | None = None
    ) -> tuple[Rows, dict[str, int]]:
        """The rows, and their unknown ids by feature. A feature that lacks a field is left empty.

        Built histories end at the time in `timed_by`, by default in `values`, if there is one.
        """
        rows, unknown, sequences = self._encode(values, count, timed_by)
        if (name := self._schema.sequence) is None:
            return rows, unknown
        places = {"": 0}
        events = [places.setdefault(id_, len(places)) for bag in sequences for id_ in bag.ids]
        times = [np.full(len(it.ids), np.nan) if it.times is None else it.times for it in sequences]
        described = {self._schema.role("item"): list(places)}
        user = self._schema.role("user")
        self.add_latest(described, "item", (it for it in self._schema.log_fields() if it != user))
        items = self._encode(described, len(places), {})[0]
        first = rows.bag(name)[0][0]
        now = np.array(self._times(values if timed_by is None else timed_by), float) / SECOND
        now = np.broadcast_to(now, len(sequences)).repeat([len(it) for it in times])
        past = PastEvents(name, first, items, np.array(events, int), np.concatenate(times), now)
        return replace(rows, past=past), unknown

    def _encode(
        self, values: Values, count: int, timed_by: Values | None
    ) -> tuple[Rows, dict[str, int], list[_Bag]]:
        """With the bags of the schema's `sequence`."""
        timed_by = values if timed_by is None else timed_by
        values = self._joined(values)
        records = np.zeros(count, self._dtype)
        records["weight"], records["user_item"] = 1, -1
        if self._placed:
            for place, role in enumerate(CATALOGS):
                records["user_item"][:, place] = self.positions(role, values)
        if self._placed and self._schema.replays:
            records["time"][:, 0] = [FOR_EVER if it is None else it for it in self._times(timed_by)]
        self._add_numbers(values, records["numbers"])
        if counters := self._fitted.state.counters:
            when = [FOR_EVER if it is None else it for it in self._times(timed_by)]
            if count == 1:
                inputs = counters.describe_row(counters.keys.of_row(values), when[0])
            elif len(when) == 1:
                inputs = counters.describe_at(counters.keys.of_values(values, count), when[0])
            else:
                inputs = counters.describe(counters.keys.of_values(values, count), np.array(when))
            records["numbers"][:, self._fitted.counter_columns] = inputs
        singles = iter(records["ids"].T)
        places = zip(records["starts"].T, records["lengths"].T, strict=True)
        ids: list[int] = []
        weights: list[float] = []
        unknown, absent, sequences = {}, [], []
        for place, name in enumerate(self._tables):
            spec, fields = self._schema.features[name], self._fields[name]
            target: Any = next(places) if name in self._bag_kinds else next(singles)
            if not all(map(values.__contains__, fields)):
                absent.append(place)
                continue
            if name in self._bag_kinds:
                bags = self._bags(name, spec, values, timed_by)
                sequences += bags if name == self._schema.sequence else []
                lengths = [len(bag.rows) for bag in bags]
                target[0][:], target[1][:] = [*accumulate(lengths[:-1], initial=len(ids))], lengths
                ids += chain.from_iterable(bag.rows for bag in bags)
                for bag in bags if self._fitted.row_format.weighted else ():
                    weights += bag.weights or [1.0] * len(bag.rows)
                strangers = sum(bag.unknown for bag in bags) * (count // len(bags))
            else:
                found = self._singles(name, spec, [values[f] for f in fields])
                target[:] = found[0] if len(found) == 1 else np.fromiter(found, np.int64, count)
                if name == self._by_catalog:
                    found = [position + 1 for position in self.positions("user", values)]
                strangers = found.count(0) * (count // len(found))
            if strangers and name in self.counted:
                unknown[name] = strangers
        arrays = np.array(ids, np.int32), np.array(weights, np.float32)
        return Rows(self._fitted.row_format, records, *arrays, tuple(absent)), unknown, sequences

    def _joined(self, given: Values) -> Values:
        values = dict(given)
        for side, columns in self._joins:
            if (keys := values.get(Field("id", side.key))) is None:
                continue
            positions = self._memo.get(side.keys, keys, side.keys.positions)
            for field, column in columns:
                self._fill(values, field, side.keys, column, positions, side.newer.get(field))
        return values

    def _add_numbers(self, values: Values, numbers: np.ndarray) -> None:
        place = 0
        for name, scaler in self._fitted.scalers.items():
            field, stop = self._fields[name][0], place + scaler.width + scaler.flags_missing
            if (cells := values.get(field)) is not None and name not in self._counters:
                if len(cells) == 1 and isinstance(scaler, NumberScaler) and not scaler.drifts:
                    numbers[:, place:stop] = scaler.apply_to_one(cells[0])
                else:
                    columns = scaler.apply(self._dense_kinds[name].few_values(cells))
                    numbers[:, place:stop] = np.transpose(columns)
            place = stop

    def _singles(self, name: str, spec: Feature, inputs: list[list[Any]]) -> list[int]:
        if isinstance(how := spec.how, BinnedKind):
            return how.few_rows(inputs[0], self._fitted.edges_of(name))
        assert isinstance(how, IdKind)
        ids = inputs[0] if type(how) is Id else how.few_ids(beside(*inputs))
        return self._look_up(self._tables[name], ids)

    def _bags(self, name: str, spec: Feature, values: Values, timed_by: Values) -> list[_Bag]:
        if not spec.how.is_built:
            cells = beside(*(values[field] for field in self._fields[name]))
            return [self._listed(name, *cell) for cell in cells]
        given, dates = values.get(self._schema.given_history(name), [None]), [None]
        if name == self._schema.sequence:
            dates = next((values[it] for it in self._schema.given_times() if it in values), [None])
        elif len(given) == 1 and given[0] is not None:
            return [self._listed(name, given[0])]
        stored: dict[tuple[int, int | None], _Bag] = {}
        bags = []
        users = self.positions("user", values) if None in given else [-1]
        for ids, its, user, time in beside(given, dates, users, self._times(timed_by)):
            if ids is None and (user, time) not in stored:
                stored[user, time] = self._history(name, spec, user, time)
            bags.append(stored[user, time] if ids is None else self._listed(name, ids))
            if ids and its:
                moments = np.array(its, float)[self._bag_kinds[name].kept(ids)]
                bags[-1] = bags[-1]._replace(times=moments / SECOND)
        return bags

    def _listed(self, name: str, ids: list[str] | None, weights: list[float] | None = None) -> _Bag:
        ids = ids or []
        kept = self._bag_kinds[name].kept(ids)
        ids = [ids[place] for place in kept]
        rows = self._look_up(self._tables[name], ids)
        return _Bag(rows, weights and [weights[place] for place in kept], rows.count(0), ids)

    def _history(self, name: str, spec: Feature, user: int, time: int | None) -> _Bag:
        events = self.events_of(user, time)
        assert spec.max_length is not None
        events = (events[events["positive"]] if spec.positives_only else events)[-spec.max_length :]
        index, items = self._fitted.state.catalogs["item"].index, events["item"].tolist()
        rows_of = partial(self._fitted.rows_of_few, self._tables[name])
        if name == self._schema.sequence:
            ids = index.ids_at(items)
            return _Bag(rows_of(ids), ids=ids, times=events["time"] / SECOND)
        return _Bag(self._memo.get((index, name), items, lambda it: rows_of(index.ids_at(it))))

    def _times(self, values: Values) -> list[int | None]:
        return values.get(self._schema.role("time"), [None])

    def events_of(self, user: int, time: int | None = None) -> np.ndarray:
        """The `EVENT`s of the user at this position that were known at a time, or all."""
        log = self._fitted.state.events
        assert log is not None
        is_stored = 0 <= user < len(log.offsets) - 1
        start, stop = self._files.view(log.offsets)[user : user + 2] if is_stored else (0, 0)
        events = self._fitted.state.with_recent(user, self._files.view(log.events)[start:stop])
        if time is None:
            return events
        return events[: bisect_left(events["time"], time - self._schema.label_delay)]

    def items_to_come(self, values: Values) -> np.ndarray:
        """The positions of the items that became known only after one request's time."""
        if not self._schema.replays or (time := self._times(values)[0]) is None:
            return np.zeros(0, np.int64)
        late, arrivals = self._fitted.late_items
        return late[arrivals >= time - self._schema.label_delay]

    def take(self, values: Values, count: int) -> int:
        """Give these events to the event state, and return how many were new to it."""
        state = self._fitted.state
        if state.events is not None and not self._has_taken:
            self._files.verify_arrays(state.events.offsets, state.events.events)
        if state.counters and any(
            it.column in self._schema.joined for it in state.counters.keys.fields
        ):
            values = self._joined(values)
        self._has_taken, new = True, state.take(self._schema, values, count)
        state.trim(self._schema)
        return new

    def _fill(
        self,
        values: Values,
        field: Field,
        index: IdIndex,
        column: pa.ChunkedArray,
        positions: list[int],
        newer: dict[int, Any] | None,
    ) -> None:
        """What a row gives beats what is stored, row by row."""
        if len(values.get(field, ())) == 1 and not is_missing(values[field][0]):
            return
        take = partial(self._taken, column, MISSING[field.kind])
        is_small = field.kind in ("id", "number")
        stored = self._memo.get((index, field), positions, take) if is_small else take(positions)
        if newer:
            stored = list(map(newer.get, positions, stored))
        if field in values:
            stored = [it if is_missing(own) else own for own, it in beside(values[field], stored)]
        values[field] = stored

    def _taken(self, column: pa.ChunkedArray, missing: Any, positions: list[int]) -> list[Any]:
        """Stored values, with `missing` for nulls and for positions outside the column."""
        cells, rows = whole(column), len(column)
        known = [position for position in positions if 0 <= position < rows]
        for position in () if self._files.is_verified else known:
            self._files.verify_cells(cells, position, position + 1)
        if len(known) < 2:
            values = [cells[position].as_py() for position in known]
        else:
            # `pa.array` would import pandas, where that is installed.
            buffers = [None, pa.py_buffer(np.array(known, np.int64))]
            values = cells.take(pa.Array.from_buffers(pa.int64(), len(known), buffers)).to_pylist()
        found = iter(values)
        return [
            it if 0 <= at < rows and (it := next(found)) is not None else missing
            for at in positions
        ]
