"""Fitting vocabularies and transforms to the training part."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.values import flags
from recsys.data.encode.fields import floats
from recsys.data.encode.id_index import IdIndex
from recsys.data.encode.scaling import NumberSummary
from recsys.data.encode.transforms import Transforms, raw_ids
from recsys.data.encode.vocabulary import (
    Carried,
    IdCounter,
    Vocabulary,
    carry_over,
    read_table,
    write_table,
)
from recsys.data.preparation.following import followed_roles
from recsys.data.preparation.latest import latest_values
from recsys.data.preparation.meetings import in_pieces, meetings_of, sort_events
from recsys.data.preparation.staging import Staged
from recsys.data.schema import fields_of, is_built
from recsys.data.settings import PARTS

_SAMPLE_ROWS = 200_000
_SAMPLE_VALUES = 10_000_000
# No table's name can hold an at sign.
_CATALOGS = {"@user": "user", "@item": "item"}


def fit(
    fitted: Transforms,
    staged: Staged,
    scratch: Path,
    earlier: Transforms | None,
    drop_after: int | None,
    pinned: Mapping[str, pa.Array],
) -> dict[str, Carried]:
    """Fill in `fitted`, keeping what an `earlier` run fitted, and say what became of its tables.

    A table keeps all its `pinned` ids, provided that the log shows one of them.
    """
    schema = fitted.schema
    min_counts = {name: t.min_count for name, t in schema.tables.items() if t.kind == "vocabulary"}
    old = {
        name: v
        for name, v in (earlier.vocabularies if earlier else {}).items()
        if name in min_counts
    }
    seen = {name: np.zeros(len(vocabulary), np.int64) for name, vocabulary in old.items()}
    catalogs = _CATALOGS if schema.has_catalogs else {}
    counter = IdCounter(scratch, min_counts | dict.fromkeys(catalogs, 0))
    numeric = [f for f in schema.fields(labels=False) if f.kind == "number"]
    sample = min(_SAMPLE_ROWS, _SAMPLE_VALUES // max(len(numeric), 1))
    summaries = {field: NumberSummary(-(-staged.rows["train"] // sample)) for field in numeric}
    unmet = {table: IdIndex(ids) for table, ids in pinned.items()}

    for parsed, parts in staged.chunks("counting ids"):
        training = parts == 0
        for field, summary in summaries.items():
            summary.add(floats(parsed[field])[training])
        for name, spec in schema.id_features.items():
            if (table := schema.table_of(name)) in min_counts and not is_built(spec):
                bags = raw_ids(spec, parsed)
                if table in unmet and (unmet[table].find(bags.ids.dictionary) >= 0).any():
                    counter.pin(table, unmet.pop(table).ids)
                counts = _counts(
                    bags.ids, training if bags.lengths is None else training.repeat(bags.lengths)
                )
                ids, counts = bags.ids.dictionary.filter(counts > 0), counts[counts > 0]
                counter.add(table, ids, counts)
                if table in old:
                    rows = old[table].index.find(ids)
                    np.add.at(seen[table], rows[rows >= 0], counts[rows >= 0])
        for table, role in catalogs.items():
            column = parsed[schema.role(role)]
            named = flags(pc.not_equal(column.dictionary, ""))
            counter.add(table, column.dictionary.filter(named), _counts(column, training)[named])
    for table, role in catalogs.items():
        for side in fitted.sides:
            if side.key == schema.roles[role]:
                counter.add(table, side.keys.ids, np.zeros(len(side.table), np.int64))

    carried, found = {}, {}
    for place, (table, vocabulary) in enumerate(counter.vocabularies()):
        most = schema.tables[table].max_ids if table in min_counts else None
        if table in old:
            vocabulary, carried[table] = carry_over(
                old[table], seen[table], vocabulary, drop_after, most
            )
        # On disk, so that the vocabularies needn't fit in memory together.
        write_table(vocabulary.table.slice(0, most), scratch / f"vocabulary-{place}.arrow")
        found[table] = Vocabulary(read_table(scratch / f"vocabulary-{place}.arrow"))
    fitted.vocabularies = {table: found[table] for table in min_counts}
    fitted.catalogs = {role: found[table] for table, role in catalogs.items()}
    if catalogs:
        _fit_catalogs(fitted, staged, scratch)

    for name, spec in schema.features.items():
        then = earlier.schema.features.get(name) if earlier else None
        same = then and (then.kind, then.transform, then.buckets) == (
            spec.kind,
            spec.transform,
            spec.buckets,
        )
        if spec.kind == "number":
            summary = summaries[fields_of(spec)[0]]
            fitted.scalers[name] = (
                earlier.scalers[name] if earlier and same else summary.scaler(spec.transform)
            )
        elif spec.kind == "buckets":
            summary = summaries[fields_of(spec)[0]]
            fitted.edges[name] = (
                earlier.edges[name] if earlier and same else summary.edges(spec.buckets)
            )
    return carried | (_unchanged(fitted, earlier) if earlier else {})


def _counts(ids: pa.DictionaryArray, counted: np.ndarray) -> np.ndarray:
    return np.bincount(ids.indices.to_numpy()[counted], minlength=len(ids.dictionary))


def _fit_catalogs(fitted: Transforms, staged: Staged, scratch: Path) -> None:
    meetings = meetings_of(fitted, staged.chunks("sorting interactions"), scratch)
    fitted.events = sort_events(in_pieces(meetings), len(fitted.catalogs["user"]), scratch)
    log = partial(staged.placed, "finding the latest values")
    last = max(place for place, part in enumerate(PARTS) if staged.rows[part])
    *earlier, fitted.latest = latest_values(fitted, log, meetings, {}, range(last + 1), scratch)
    fitted.latest_before = dict(zip(PARTS[1:], earlier, strict=False))
    fitted.follows = followed_roles(fitted.schema, log, meetings)


def _unchanged(fitted: Transforms, earlier: Transforms) -> dict[str, Carried]:
    """The tables with no vocabulary whose rows mean what they did."""
    carried = {}
    for name, table in fitted.schema.tables.items():
        then = earlier.schema.tables.get(name)
        alike = then is not None and (then.kind, then.hash_rows) == (table.kind, table.hash_rows)
        if (
            alike
            and table.kind != "vocabulary"
            and fitted.edges.get(name) == earlier.edges.get(name)
        ):
            rows = fitted.table_rows(name)
            carried[name] = Carried(rows, 0, 0, np.arange(rows))
    return carried
