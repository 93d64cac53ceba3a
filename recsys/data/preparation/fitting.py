"""Fitting vocabularies and transforms to the training part."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.values import flags
from recsys.data.encode.encoder import Encoder
from recsys.data.encode.fields import Parsed, dense
from recsys.data.encode.id_index import IdIndex
from recsys.data.encode.scaling import NumberSummary, VectorSummary
from recsys.data.encode.transforms import Transforms, raw_ids
from recsys.data.encode.vocabulary import Carried
from recsys.data.preparation.catalogs.building import describe_catalogs
from recsys.data.preparation.catalogs.remembering import Remembered, same_catalogs
from recsys.data.preparation.counting import (
    IdCounter,
    carried_from,
    choose_rows,
    vocabulary_on_disk,
)
from recsys.data.preparation.distinct import DistinctIds
from recsys.data.preparation.repeats import TrainingRows
from recsys.data.preparation.sides import idle_of, without_idle_rows
from recsys.data.preparation.staging import Staged
from recsys.data.schema import CATALOGS, DENSE_KINDS, Field, fields_of, is_built
from recsys.data.settings import MAX_TABLE_ROWS

_SAMPLE_ROWS = 200_000
_SAMPLE_VALUES = 10_000_000
_FITTED_BY = ("kind", "transform", "buckets", "width")
# No table's name can hold an at sign.
_CATALOGS = {f"@{role}": role for role in CATALOGS}


@dataclass
class Fit:
    """What fitting found beside the transforms."""

    rows: TrainingRows
    carried: dict[str, Carried] = field(default_factory=dict)
    """What became of the earlier run's tables."""
    rare: dict[str, pa.Table] = field(default_factory=dict)
    """See `TrainedOn`."""
    remembered: Remembered | None = None


def fit(
    fitted: Transforms,
    staged: Staged,
    scratch: Path,
    previous: Encoder | None,
    drop_after: int | None,
    pinned: Mapping[str, pa.Array],
) -> Fit:
    """Fill in `fitted`, keeping what a `previous` run fitted and knew.

    A table keeps all its `pinned` ids, provided that the log shows one of them.
    """
    schema, earlier = fitted.schema, previous.transforms if previous else None
    sides = zip(fitted.sides, staged.met, strict=True)
    fitted.sides = [without_idle_rows(side, met, drop_after) for side, met in sides]
    found = Fit(TrainingRows(schema, staged, previous.trained_on if previous else None, scratch))
    counts = _Counts(fitted, previous, found.rows, pinned, scratch)
    numeric = [f for f in schema.fields(labels=False) if f.kind == "number"]
    sample = min(_SAMPLE_ROWS, _SAMPLE_VALUES // max(len(numeric), 1))
    summaries = {field: NumberSummary(-(-staged.rows["train"] // sample)) for field in numeric}
    vectors = {f: VectorSummary(f.width) for f in schema.fields(labels=False) if f.kind == "vector"}
    distinct = DistinctIds(schema)
    for parsed, parts in staged.chunks("counting ids"):
        training = parts == 0
        distinct.add(parsed)
        counts.add(parsed, training)
        for number, summary in (summaries | vectors).items():
            summary.add(dense(number, parsed[number])[training])

    for table, (wanted, others) in counts.counter.counted(drop_after).items():
        if table in _CATALOGS:
            fitted.catalogs[_CATALOGS[table]] = vocabulary_on_disk(wanted, scratch)
            continue
        rows = choose_rows(wanted, schema.tables[table].max_ids)
        chosen, left = wanted.take(rows), np.delete(np.arange(len(wanted)), rows)
        fitted.vocabularies[table] = vocabulary_on_disk(chosen, scratch)
        rare = pa.concat_tables([wanted.take(left), others])
        found.rare[table] = rare.select(["id", "count", "idle"])
        if earlier and table in earlier.vocabularies:
            found.carried[table] = carried_from(earlier.vocabularies[table], chosen)
    if schema.has_catalogs:
        same = earlier if earlier and same_catalogs(schema, earlier.schema) else None
        found.remembered = describe_catalogs(fitted, staged, same, scratch)
    _fit_numbers(fitted, summaries, vectors, earlier)
    fitted.capacities = _default_capacities(
        fitted, distinct.counts(), staged.rows["train"], previous
    )
    found.carried |= _unchanged(fitted, earlier) if earlier else {}
    return found


class _Counts:
    """Feeds a counter the ids of the tables and catalogs: the earlier run's, then the log's."""

    def __init__(
        self,
        fitted: Transforms,
        previous: Encoder | None,
        rows: TrainingRows,
        pinned: Mapping[str, pa.Array],
        scratch: Path,
    ) -> None:
        self._schema = schema = fitted.schema
        self._rows, self._trained = rows, 0
        self._unmet = {table: IdIndex(ids) for table, ids in pinned.items()}
        self._catalogs = _CATALOGS if schema.has_catalogs else {}
        self._tables = {n: t.min_count for n, t in schema.tables.items() if t.kind == "vocabulary"}
        self.counter = IdCounter(scratch, self._tables | dict.fromkeys(self._catalogs, 0))
        self._counted: set[tuple[str, str]] = set()
        """The pairs of a table and a feature or role that the earlier run counted."""
        if previous is not None:
            self._remember(previous)
        for table, role in self._catalogs.items():
            for side in fitted.sides:
                if side.key == schema.roles[role]:
                    self.counter.add(table, side.keys.ids, idle=idle_of(side))

    def _remember(self, previous: Encoder) -> None:
        earlier = previous.transforms
        rare = previous.trained_on.rare if previous.trained_on else {}
        for table in self._tables.keys() & earlier.vocabularies.keys():
            self.counter.remember(table, earlier.vocabularies[table].table, has_rows=True)
            if table in rare:
                self.counter.remember(table, rare[table])
            features = earlier.schema.id_features
            self._counted |= {(table, f) for f in features if earlier.schema.table_of(f) == table}
        if same_catalogs(self._schema, earlier.schema):
            for table, role in self._catalogs.items():
                self.counter.remember(table, earlier.catalogs[role].table)
                self._counted.add((table, role))

    def add(self, parsed: Parsed, training: np.ndarray) -> None:
        schema, start = self._schema, self._trained
        self._trained += int(training.sum())
        # Rows that can't be compared add nothing, so an id has the larger of its two counts.
        new = np.zeros(len(training), bool)
        if self._rows.is_comparable:
            new[training] = ~self._rows.counted_before[start : self._trained]

        def count(table: str, name: str, ids: pa.Array, lengths: np.ndarray | None) -> None:
            own = added = _counts(ids, training, lengths)
            if (table, name) in self._counted:
                added = _counts(ids, new, lengths)
            shown = flags(pc.not_equal(ids.dictionary, "")) if table in _CATALOGS else own > 0
            self.counter.add(table, ids.dictionary.filter(shown), own[shown], added[shown])

        for name, spec in schema.id_features.items():
            if (table := schema.table_of(name)) in self._tables and not is_built(spec):
                bags = raw_ids(spec, parsed)
                if table in self._unmet and (self._unmet[table].find(bags.ids) >= 0).any():
                    self.counter.pin(table, self._unmet.pop(table).ids)
                count(table, name, bags.ids, bags.lengths)
        for table, role in self._catalogs.items():
            count(table, role, parsed[schema.role(role)], None)


def _counts(ids: pa.DictionaryArray, rows: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    counted = rows if lengths is None else rows.repeat(lengths)
    return np.bincount(ids.indices.to_numpy()[counted], minlength=len(ids.dictionary))


def _fit_numbers(
    fitted: Transforms,
    summaries: Mapping[Field, NumberSummary],
    vectors: Mapping[Field, VectorSummary],
    earlier: Transforms | None,
) -> None:
    for name, spec in fitted.schema.features.items():
        then = earlier.schema.features.get(name) if earlier else None
        same = then and all(getattr(then, key) == getattr(spec, key) for key in _FITTED_BY)
        if spec.kind in DENSE_KINDS:
            (read,) = fields_of(spec)
            seen = vectors[read] if spec.kind == "vector" else summaries[read]
            fitted.scalers[name] = (
                earlier.scalers[name] if earlier and same else seen.scaler(spec.transform)
            )
        elif spec.kind == "buckets":
            summary = summaries[fields_of(spec)[0]]
            fitted.edges[name] = (
                earlier.edges[name] if earlier and same else summary.edges(spec.buckets)
            )


def _default_capacities(
    fitted: Transforms, distinct: dict[str, int], rows: int, previous: Encoder | None
) -> dict[str, int]:
    """Room for twice the log's ids, and for no fewer than the earlier run had rows.

    A stream has shown only its first rows, so it gets far more, unless ids repeat a hundredfold.
    """
    schema, capacities = fitted.schema, {}
    before = {table.name: table.rows for table in previous.features.tables} if previous else {}
    if schema.has_catalogs and (item := schema.feature_of("item")):
        # Negatives are drawn from all items, also those that only a side table has.
        table = schema.table_of(item)
        distinct = distinct | {table: max(distinct.get(table, 0), len(fitted.catalogs["item"]))}
    for table in schema.growing:
        wanted, most = 2 + 2 * distinct[table], schema.tables[table].max_ids
        if schema.streamed:
            wanted = max(8 * wanted, 2**10 if 100 * distinct[table] < rows else 2**17)
        capacities[table] = (
            most + 1 if most else min(max(wanted, before.get(table, 0)), MAX_TABLE_ROWS)
        )
    return capacities


def _unchanged(fitted: Transforms, earlier: Transforms) -> dict[str, Carried]:
    """The tables with no vocabulary whose rows mean what they did."""
    carried = {}
    for name, table in fitted.schema.tables.items():
        then = earlier.schema.tables.get(name)
        alike = then is not None and (then.kind, then.hash_rows) == (table.kind, table.hash_rows)
        if (
            alike
            and table.kind not in ("vocabulary", "growing")
            and fitted.edges.get(name) == earlier.edges.get(name)
        ):
            rows = fitted.table_rows(name)
            carried[name] = Carried(rows, 0, 0, np.arange(rows))
    return carried
