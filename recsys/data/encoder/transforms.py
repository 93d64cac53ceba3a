"""Everything fitted to a data set, and the one path by which parsed fields become rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import flags, floats, offsets_of, ranges
from recsys.data.declarations import Feature
from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.fields import Parsed, length_of
from recsys.data.encoder.item_rows import ItemRows
from recsys.data.encoder.key_index import KeyIndex, keys_of
from recsys.data.encoder.parsing import Side
from recsys.data.encoder.rows import RowFormat, Rows
from recsys.data.encoder.vocabulary import Vocabulary, spelled
from recsys.data.engine import stable_hash, stable_hash_of
from recsys.data.field import Field
from recsys.data.kinds.base import BagKind, BinnedKind, DenseKind, IdKind, Scaler
from recsys.data.kinds.counter import CounterScaler
from recsys.data.schema import CATALOGS, Schema

COMPARED = Field("number", "")
"""Among drawn negatives: 0 for a row whose item wasn't live, which then has no weight."""


class _Found(NamedTuple):
    """`RawIds`, with table rows for ids."""

    rows: np.ndarray
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None


def _either(chosen: np.ndarray, first: _Found, second: _Found) -> _Found:
    """The bags of `first` in the `chosen` rows, and those of `second` in the others."""
    assert first.lengths is not None and second.lengths is not None
    starts = offsets_of(np.append(first.lengths, second.lengths))[:-1].reshape(2, -1)
    lengths = np.where(chosen, first.lengths, second.lengths)
    return _Found(
        np.append(first.rows, second.rows)[ranges(np.where(chosen, *starts), lengths)], lengths
    )


@dataclass
class Transforms:
    """The vocabularies, scalers and catalogs that turn parsed fields into encoded rows."""

    schema: Schema
    sides: list[Side]
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    scalers: dict[str, Scaler] = field(default_factory=dict)
    edges: dict[str, list[float]] = field(default_factory=dict)
    state: EventState = field(default_factory=EventState)
    follows: dict[str, str] = field(default_factory=dict)
    """For each column of the log that is a property of the `user` or of the `item`, that role."""
    item_columns: list[str] = field(default_factory=list)
    """The log's columns that a drawn negative takes from its own item."""
    item_rows: ItemRows | None = None
    """Where it takes them from. An item with no row there has its latest values."""
    draws_met_items: bool = False
    """Whether a drawn negative may be an item that its user has in another row."""
    live_period: int = 0
    """That of the live items, from which negatives are drawn. With 0, they are from all items."""
    newest_first: bool = False
    """Whether the training log was read from its last row to its first."""
    capacities: dict[str, int] = field(default_factory=dict)
    """Of the growing tables."""
    grown: dict[str, KeyIndex] = field(default_factory=dict)
    """The rows that training has given to their ids. Without these, an id is encoded as its key."""
    popularity_window: int | None = None
    """The seconds over which a replay's baseline counts, as a run chose them on validation."""

    def untrained_items(self) -> np.ndarray:
        """The catalog positions of those that are in no training row and no side table."""
        items = self.state.catalogs["item"]
        found = np.flatnonzero(items.counts == 0)
        for side in (it for it in self.sides if it.key == self.schema.roles["item"]):
            found = found[side.keys.find(items.index.take(found)) < 0]
        return found

    @cached_property
    def late_items(self) -> tuple[np.ndarray, np.ndarray]:
        """The items that only held-out events make known, and the time of each one's first."""
        late, log = self.untrained_items(), self.state.events
        firsts = np.full(len(self.state.catalogs["item"]), FOR_EVER)
        if log is not None and len(late) and self.schema.replays:
            np.minimum.at(firsts, log.events["item"], log.events["time"])
        late = late[firsts[late] < FOR_EVER]
        return late, firsts[late]

    def may_lack_ids(self, table: str) -> bool:
        """Whether an id that is encoded as 0 is one that the table doesn't know."""
        return table in self.vocabularies or table in self.grown

    def keys_of_raw(self, raw: pa.Array) -> np.ndarray:
        return keys_of(spelled(raw, self.schema.reading))

    def rows_of_keys(
        self, keys: np.ndarray, tables: Sequence[str], lengths: Sequence[int]
    ) -> np.ndarray:
        """For runs of ids that were encoded without `grown`, each of one table."""
        runs = zip(tables, np.split(keys, np.cumsum(lengths)[:-1]), strict=True)
        found = [self.grown[name].rows_of(its) if name in self.grown else its for name, its in runs]
        return np.concatenate(found, dtype=np.int64)

    def table_rows(self, table: str) -> int:
        spec = self.schema.tables[table]
        if spec.kind == "growing":
            return self.capacities[table]
        if table in self.schema.features and isinstance(
            how := self.schema.features[table].how, BinnedKind
        ):
            return 1 + len(how.bin_names(self.edges.get(table, [])))
        return spec.hash_rows or len(self.vocabularies[table]) + 1

    @cached_property
    def number_columns(self) -> list[tuple[str, Feature]]:
        """All of a vector's columns have its name."""
        columns = []
        for name, scaler in self.scalers.items():
            names = [name] * scaler.width + [f"{name}:missing"] * scaler.flags_missing
            columns += [(column, self.schema.features[name]) for column in names]
        return columns

    @property
    def counter_scalers(self) -> dict[str, CounterScaler]:
        return {name: it for name, it in self.scalers.items() if isinstance(it, CounterScaler)}

    @cached_property
    def counter_columns(self) -> np.ndarray:
        """The positions of the counters' inputs among a row's numbers."""
        return np.flatnonzero([name in self.schema.counters for name, _ in self.number_columns])

    @cached_property
    def row_format(self) -> RowFormat:
        specs = self.schema.id_features
        return RowFormat(
            keys=list(specs),
            is_bag=[isinstance(spec.how, BagKind) for spec in specs.values()],
            numbers=len(self.number_columns),
            tasks=len(self.schema.tasks),
            weighted=any(spec.weights for spec in specs.values()),
            sample_weighted="weight" in self.schema.roles
            or self.schema.negatives_kept < 1
            or self.live_period > 0,
            grouped="group" in self.schema.roles,
            cataloged=self.schema.has_catalogs,
            keyed=bool(self.schema.growing) and not self.grown,
            timed=self.schema.replays,
        )

    def build_lookups(self) -> None:
        """Now, so that the processes that get a pickle of this needn't each build them."""
        for spec in self.schema.built_histories.values():
            nobody = np.zeros(0, np.int64)
            self.state.histories(nobody, nobody, 1, spec.positives_only, training=True)
            _ = self._item_rows

    def encode(
        self, parsed: Parsed, only: str | None = None, training: np.ndarray | None = None
    ) -> tuple[Rows, dict[str, int]]:
        """The rows, and each feature's count of ids outside its vocabulary.

        With `only`, the rows stand for users or for items, as they are after all events. The
        histories and counters of the rows that are marked as `training` hold no held-out event.
        """
        records = np.zeros(length_of(parsed), self.row_format.dtype)
        self._encode_roles(parsed, records, only)
        if self.schema.replays:
            records["time"][:, 0] = self._times(parsed, len(records))
        self._encode_numbers(parsed, records, only)
        if (counters := self.state.counters) and only is None:
            keys, times = counters.keys.of_parsed(parsed), self._times(parsed, len(records))
            records["numbers"][:, self.counter_columns] = counters.describe(keys, times, training)
        unseen: dict[str, int] = {}
        specs = self.schema.id_features
        absent = [name for name in specs if self._is_left_out(specs[name], only)]
        singles, bags = [], []
        for name, spec in specs.items():
            brought = None  # Stored histories hold no id that the rows brought.
            if name in absent:
                found = brought = _Found(np.zeros(0, np.int32), np.zeros(len(records), np.int64))
            elif not spec.how.is_built:
                found = brought = self._find(name, [parsed[it] for it in spec.how.fields])
            else:
                found = self._history(spec, {} if only else parsed, records, training)
                if (given := parsed.get(self.schema.given_history(name))) is not None:
                    brought = self._find(name, [given])
                    found = _either(flags(given.is_valid()), brought, found)
            if brought is not None and self.may_lack_ids(self.schema.table_of(name)):
                unseen[name] = int(np.count_nonzero(brought.rows == 0))
            if isinstance(spec.how, BagKind):
                bags.append(found)
            else:
                singles.append(np.zeros(len(records), np.int32) if name in absent else found.rows)
        if singles:
            records["ids"] = np.array(singles, self.row_format.id_type).T
        places = tuple(place for place, name in enumerate(specs) if name in absent)
        return Rows(self.row_format, records, *self._pack(bags, records), places), unseen

    def _is_left_out(self, spec: Feature, only: str | None) -> bool:
        """The other role's features are, and the log's columns where no values of them are kept."""
        described = self.schema.describes(spec)
        return (
            only is not None
            and described != only
            and (described is not None or not self.state.latest)
        )

    def _find(self, name: str, inputs: list[pa.Array]) -> _Found:
        if isinstance(how := self.schema.features[name].how, BinnedKind):
            return _Found(how.rows(inputs[0], self.edges_of(name)))
        assert isinstance(how, IdKind)
        bags = how.ids(inputs)
        rows = self._look_up(self.schema.table_of(name), bags.ids.dictionary)
        return _Found(rows.take(bags.ids.indices.to_numpy()), bags.lengths, bags.weights)

    def _pack(self, bags: list[_Found], records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All bags' ids and weights, one feature after another, noting where in `records`."""
        starts = offsets_of(np.array([len(bag.rows) for bag in bags], np.int64))
        values = np.empty(starts[-1], self.row_format.id_type)
        weights = np.ones(starts[-1] if self.row_format.weighted else 0, np.float32)
        for i, bag in enumerate(bags):
            assert bag.lengths is not None
            records["starts"][:, i] = starts[i] + offsets_of(bag.lengths)[:-1]
            records["lengths"][:, i] = bag.lengths
            values[starts[i] : starts[i + 1]] = bag.rows
            if bag.weights is not None:
                weights[starts[i] : starts[i + 1]] = bag.weights
        return values, weights

    def _encode_roles(self, parsed: Parsed, records: np.ndarray, only: str | None) -> None:
        schema = self.schema
        fields = {role: schema.role(role) for role in ([only] if only else schema.roles)}
        given = {role: parsed[field] for role, field in fields.items() if field in parsed}
        records["weight"] = floats(given["weight"]) if "weight" in given else 1
        if COMPARED in parsed:
            records["weight"] *= floats(parsed[COMPARED])
        for task, label in enumerate(schema.task_fields()):
            if label in parsed:
                records["labels"][:, task] = floats(parsed[label])
        if "group" in given:
            hashes = stable_hash(given["group"].dictionary).view(np.int64)
            records["group"][:, 0] = hashes[given["group"].indices.to_numpy()]
        for place, role in enumerate(CATALOGS if self.state.catalogs else ()):
            known = self.state.catalogs[role].index.find(given[role]) if role in given else -1
            records["user_item"][:, place] = known
        if self.state.catalogs and "item" in given:
            # Recall counts a user's distinct items, so strangers must be told apart.
            strangers = np.flatnonzero(records["user_item"][:, 1] < 0)
            if len(strangers):
                hashes = stable_hash(given["item"].take(strangers).dictionary_decode())
                records["user_item"][strangers, 1] = -2 - (hashes >> np.uint64(34)).astype(np.int32)

    def _encode_numbers(self, parsed: Parsed, records: np.ndarray, only: str | None) -> None:
        blocks: list[Any] = []
        for name, scaler in self.scalers.items():
            spec = self.schema.features[name]
            assert isinstance(spec.how, DenseKind)
            if self._is_left_out(spec, only) or isinstance(scaler, CounterScaler):
                blocks.append(np.zeros((scaler.width + scaler.flags_missing, len(records))))
            else:
                blocks.append(scaler.apply(spec.how.values(parsed[spec.how.fields[0]])))
        if blocks:
            records["numbers"] = np.concatenate(blocks, dtype=np.float32).T

    def _look_up(self, table: str, ids: pa.Array) -> np.ndarray:
        if rows := self.schema.tables[table].hash_rows:
            return (stable_hash(ids) % np.uint64(rows)).astype(np.int32)
        if table not in self.vocabularies:
            return self.grown[table].rows_of(keys_of(ids)) if self.grown else keys_of(ids)
        return (self.vocabularies[table].index.find(ids) + 1).astype(np.int32)

    def rows_of_few(self, table: str, ids: Iterable[str]) -> list[int]:
        """`_look_up` at a request's cost."""
        if rows := self.schema.tables[table].hash_rows:
            return [stable_hash_of(id_) % rows for id_ in ids]
        if grown := self.grown.get(table):
            return grown.rows_of_few(ids)
        return [found + 1 for found in self.vocabularies[table].index.positions(ids)]

    def edges_of(self, feature: str) -> np.ndarray:
        """In the precision of its values: a number that arrives as float32 must keep its bin."""
        precision = np.float32 if self.schema.reading.by_value else np.float64
        return np.array(self.edges.get(feature, ()), precision)

    def _history(
        self, spec: Feature, parsed: Parsed, records: np.ndarray, training: np.ndarray | None
    ) -> _Found:
        def among(is_training: bool) -> _Found:
            lengths, events = self.stored_history(spec, parsed, records, is_training)
            return _Found(self._rows_of_items(events["item"]), lengths)

        if training is None or not training.any():
            return among(False)
        return among(True) if training.all() else _either(training, among(True), among(False))

    def with_histories(self, rows: Rows, timed: Parsed) -> Rows:
        """A copy of `rows`, whose built histories are this state's at the times in `timed`."""
        rows = Rows.joined([rows])
        for name, spec in self.schema.built_histories.items():
            found, (starts, lengths) = (
                self._history(spec, timed, rows.records, None),
                rows.bag(name),
            )
            assert found.lengths is not None
            starts[:], lengths[:] = len(rows.values) + offsets_of(found.lengths)[:-1], found.lengths
            weights = np.append(rows.weights, np.ones(len(found.rows), np.float32))
            rows = replace(rows, values=np.append(rows.values, found.rows), weights=weights)
        return rows

    def stored_history(
        self, spec: Feature, parsed: Parsed, records: np.ndarray, training: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number of events, and those `EVENT`s."""
        assert spec.max_length is not None
        users = records["user_item"][:, 0].astype(np.int64)
        cutoffs = self._times(parsed, len(records)) - self.schema.label_delay
        return self.state.histories(users, cutoffs, spec.max_length, spec.positives_only, training)

    def _times(self, parsed: Parsed, rows: int) -> np.ndarray:
        """A row with no time comes after all events."""
        when = parsed.get(self.schema.role("time"))
        return np.full(rows, FOR_EVER) if when is None else when.fill_null(FOR_EVER).to_numpy()

    def _rows_of_items(self, positions: np.ndarray) -> np.ndarray:
        """In the item's table."""
        index = self.state.catalogs["item"].index
        if not index.added and len(index) == len(self._item_rows):
            return self._item_rows[positions]
        distinct, places = np.unique(positions, return_inverse=True)
        return self._look_up(self._item_table, index.take(distinct))[places]

    @property
    def _item_table(self) -> str:
        return self.schema.table_of(str(self.schema.feature_of("item")))

    @cached_property
    def _item_rows(self) -> np.ndarray:
        return self._look_up(self._item_table, self.state.catalogs["item"].index.ids)
