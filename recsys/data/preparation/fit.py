"""Fitting vocabularies and transforms to the training split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from recsys.data.declarations import MAX_TABLE_ROWS
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.row_sample import RowSample
from recsys.data.encoder.trained_on import TrainedOn
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Carried
from recsys.data.field import Field
from recsys.data.kinds.base import BinnedKind, DenseKind, Scaler
from recsys.data.preparation.catalogs.building import describe_catalogs
from recsys.data.preparation.catalogs.remembering import Remembered, same_catalogs
from recsys.data.preparation.counters import fit_counters
from recsys.data.preparation.counting import (
    UNWANTED,
    carried_from,
    choose_rows,
    counted,
    vocabulary_on_disk,
)
from recsys.data.preparation.parsed_log import ParsedLog
from recsys.data.preparation.repeats import TrainingRows
from recsys.data.preparation.scratch import table_on_disk
from recsys.data.preparation.sides import without_idle_rows
from recsys.data.preparation.statistics import CATALOG_TABLES, LogStatistics

_FITTED_BY = ("kind", "transform", "buckets", "width")


@dataclass
class Fit:
    """What fitting found beside the transforms."""

    rows: TrainingRows
    carried: dict[str, Carried] = field(default_factory=dict)
    """What became of the earlier run's tables."""
    rare: dict[str, pa.Table] = field(default_factory=dict)
    """See `TrainedOn`."""
    remembered: Remembered | None = None

    def trained_on(self, sample: RowSample, drop_after: int | None, kept: np.ndarray) -> TrainedOn:
        return TrainedOn(sample, self.rows.counted(drop_after), self.rows.fields, self.rare, kept)


def fit(
    fitted: Transforms,
    log: ParsedLog,
    previous: Encoder | None,
    drop_after: int | None,
    pinned: Mapping[str, pa.Array],
) -> Fit:
    """Fill in `fitted`, keeping what a `previous` run fitted and knew.

    A table keeps all its `pinned` ids, provided that the log shows one of them.
    """
    schema, earlier = fitted.schema, previous.transforms if previous else None
    scratch = log.resources.scratch
    sides = zip(fitted.sides, log.met, strict=True)
    fitted.sides = [without_idle_rows(side, met, drop_after) for side, met in sides]
    found = Fit(TrainingRows(schema, log, previous.trained_on if previous else None, scratch))
    tally = LogStatistics(fitted, log, previous, found.rows, pinned)
    for table, wanted, others in counted(tally.tables, tally.files, drop_after, log.resources):
        if table in CATALOG_TABLES:
            fitted.state.catalogs[CATALOG_TABLES[table]] = vocabulary_on_disk(wanted, scratch)
            continue
        rows = choose_rows(wanted, schema.tables[table].max_ids)
        chosen, left = wanted.take(rows), np.delete(np.arange(len(wanted)), rows)
        fitted.vocabularies[table] = vocabulary_on_disk(chosen, scratch)
        rare = chain([wanted.select(UNWANTED.names).take(left)], others)
        found.rare[table] = table_on_disk(rare, UNWANTED, scratch)
        if earlier and table in earlier.vocabularies:
            found.carried[table] = carried_from(earlier.vocabularies[table], chosen)
    if schema.has_catalogs:
        same = earlier if earlier and same_catalogs(schema, earlier.schema) else None
        found.remembered = describe_catalogs(fitted, log, same, scratch)
    counters = fit_counters(fitted, log, earlier, found.remembered) if schema.counters else {}
    _fit_numbers(fitted, tally.numbers | tally.vectors, earlier, counters)
    fitted.capacities = _default_capacities(
        fitted, tally.distinct.counts(), log.rows["train"], previous
    )
    found.carried |= _unchanged(fitted, earlier) if earlier else {}
    return found


def _fit_numbers(
    fitted: Transforms,
    summaries: Mapping[Field, object],
    earlier: Transforms | None,
    counters: Mapping[str, Scaler],
) -> None:
    for name, spec in fitted.schema.features.items():
        then, how = earlier.schema.features.get(name) if earlier else None, spec.how
        same = then and all(getattr(then, key) == getattr(spec, key) for key in _FITTED_BY)
        if name in counters:
            fitted.scalers[name] = counters[name]
        elif isinstance(how, DenseKind):
            fitted.scalers[name] = (
                earlier.scalers[name] if earlier and same else how.fit(summaries[how.fields[0]])
            )
        elif isinstance(how, BinnedKind):
            edges = (
                earlier.edges.get(name)
                if earlier and same
                else how.fit(summaries.get(how.fields[0]))
            )
            fitted.edges |= {} if edges is None else {name: edges}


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
        distinct = distinct | {
            table: max(distinct.get(table, 0), len(fitted.state.catalogs["item"]))
        }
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
