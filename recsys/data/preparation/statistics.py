"""The pass over the training rows that counts their ids and sums up their numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, floats
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import Parsed, dense
from recsys.data.encoder.id_index import IdIndex
from recsys.data.encoder.transforms import Transforms
from recsys.data.field import Field
from recsys.data.kinds.number import NumberSummary
from recsys.data.kinds.vector import VectorSummary
from recsys.data.preparation.catalogs.remembering import same_catalogs
from recsys.data.preparation.counting import CountedTable, IdCounts
from recsys.data.preparation.distinct import DistinctIds
from recsys.data.preparation.parsed_log import ParsedLog, ShardRows
from recsys.data.preparation.repeats import TrainingRows
from recsys.data.preparation.sides import idle_of
from recsys.data.schema import CATALOGS, Schema

_SAMPLE_ROWS = 200_000
_SAMPLE_VALUES = 10_000_000
# No table's name can hold an at sign.
CATALOG_TABLES = {f"@{role}": role for role in CATALOGS}


class LogStatistics:
    """Of the log's ids and numbers, with the ids that an earlier run counted."""

    def __init__(
        self,
        fitted: Transforms,
        log: ParsedLog,
        previous: Encoder | None,
        rows: TrainingRows,
        pinned: Mapping[str, pa.Array],
    ) -> None:
        schema = fitted.schema
        earlier = _Earlier(schema, previous)
        self.tables = _tables(schema, log, earlier)
        self.numbers, self.vectors = _summaries(schema)
        self.distinct = DistinctIds(schema)
        self.files: list[Path] = []
        """Of `IdCounts`."""
        folder = log.resources.cache.folder
        indexes = {table: IdIndex(ids) for table, ids in pinned.items()}
        counter = _ShardCounter(schema, self.tables, earlier.counted, indexes, folder)
        met, before = set(), []
        for found in log.each("counting ids", counter.count, _repeated(log, rows)):
            self.files += found.files
            met.update(found.met)
            before.append([summary.count for summary in self.numbers.values()])
            for field, summary in (self.numbers | self.vectors).items():
                summary.merge(found.summaries[field])  # type: ignore[arg-type]
            for table, smallest in found.distinct.smallest.items():
                self.distinct.extend(table, smallest)
        self._sample(log, before)

        others = IdCounts(self.tables, folder, "added", "idle", "old_row")
        for table, counts, has_rows in earlier.counts:
            others.remember(table, counts, has_rows)
        for table, role in _catalogs(schema).items():
            for side in (it for it in fitted.sides if it.key == schema.roles[role]):
                others.add(table, side.keys.ids, idle=idle_of(side))
        for table in sorted(met):
            others.pin(table, pinned[table])
        self.files += others.files()

    def _sample(self, log: ParsedLog, before: list[list[int]]) -> None:
        """Every so many values, counted through the log. So it takes a pass of its own."""
        if not self.numbers:
            return
        stride = -(-log.rows["train"] // min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(self.numbers)))
        work = partial(_sample, list(self.numbers), stride)
        for found in log.each("sampling numbers", work, before):
            for summary, values in zip(self.numbers.values(), found, strict=True):
                summary.sample += values


class _Earlier:
    def __init__(self, schema: Schema, previous: Encoder | None) -> None:
        self.counts: list[tuple[str, pa.Table, bool]] = []
        """Each with its table, and whether its ids have rows there."""
        self.counted: set[tuple[str, str]] = set()
        """The pairs of a table and a feature or role that the earlier run counted."""
        if previous is None:
            return
        earlier = previous.transforms
        rare = previous.trained_on.rare if previous.trained_on else {}
        for table in filter(earlier.vocabularies.__contains__, _min_counts(schema)):
            self.counts.append((table, earlier.vocabularies[table].table, True))
            if table in rare:
                self.counts.append((table, rare[table], False))
            features = earlier.schema.id_features
            self.counted |= {(table, f) for f in features if earlier.schema.table_of(f) == table}
        if same_catalogs(schema, earlier.schema):
            for table, role in _catalogs(schema).items():
                self.counts.append((table, earlier.state.catalogs[role].table, False))
                self.counted.add((table, role))


def _catalogs(schema: Schema) -> dict[str, str]:
    return CATALOG_TABLES if schema.has_catalogs else {}


def _min_counts(schema: Schema) -> dict[str, int]:
    tables = {name: it.min_count for name, it in schema.tables.items() if it.kind == "vocabulary"}
    return tables | dict.fromkeys(_catalogs(schema), 0)


def _tables(schema: Schema, log: ParsedLog, earlier: _Earlier) -> dict[str, CountedTable]:
    ids = dict.fromkeys(_min_counts(schema), 0)
    for name, how in schema.looked_up.items():
        if (table := schema.table_of(name)) in ids:
            ids[table] += len(log) if how.spec.columns else log.most_ids[how.fields[0]]
    for table, role in _catalogs(schema).items():
        ids[table] += log.most_ids[schema.role(role)]
    for table, counts, _ in earlier.counts:
        ids[table] += len(counts)
    return {
        name: CountedTable.of(fewest, ids[name]) for name, fewest in _min_counts(schema).items()
    }


def _summaries(schema: Schema) -> tuple[dict[Field, NumberSummary], dict[Field, VectorSummary]]:
    fields = schema.fields(labels=False)
    return (
        {field: NumberSummary() for field in fields if field.kind == "number"},
        {field: VectorSummary(field.width) for field in fields if field.kind == "vector"},
    )


def _repeated(log: ParsedLog, rows: TrainingRows) -> Iterator[np.ndarray | None]:
    """For each job: which of its training rows were counted before, if that can be told."""
    start = 0
    for place in (shard.place for shard in log.shards):
        stop = start + int(np.count_nonzero(log.parts[place] == 0))
        yield np.array(rows.counted_before[start:stop]) if rows.is_comparable else None
        start = stop


class _Counted(NamedTuple):
    files: list[Path]
    met: set[str]
    """The tables that one of their pinned ids was seen for."""
    summaries: dict[Field, NumberSummary | VectorSummary]
    distinct: DistinctIds


@dataclass(frozen=True)
class _ShardCounter:
    _schema: Schema
    _tables: dict[str, CountedTable]
    _counted: set[tuple[str, str]]
    _pinned: dict[str, IdIndex]
    _folder: Path

    def count(self, rows: ShardRows, repeated: np.ndarray | None) -> _Counted:
        numbers, vectors = _summaries(self._schema)
        summaries: dict[Field, NumberSummary | VectorSummary] = {**numbers, **vectors}
        found = IdCounts(self._tables, self._folder, "own", *["added"] * bool(self._counted))
        distinct = DistinctIds(self._schema)
        met: set[str] = set()
        start = 0
        for parsed, parts in rows.chunks():
            training = parts == 0
            # Rows that can't be compared add nothing, so an id has the larger of its two counts.
            new = np.zeros(len(parts), bool)
            if repeated is not None:
                new[training] = ~repeated[start : (start := start + int(training.sum()))]
            distinct.add(parsed)
            for table, name, ids, lengths in self._ids(parsed):
                if (
                    table in self._pinned.keys() - met
                    and (self._pinned[table].find(ids) >= 0).any()
                ):
                    met.add(table)
                counts = {"own": _counts(ids, training, lengths)}
                if (table, name) in self._counted:
                    counts["added"] = _counts(ids, new, lengths)
                elif self._counted:
                    counts["added"] = counts["own"]
                is_catalog = table in CATALOG_TABLES
                shown = flags(pc.not_equal(ids.dictionary, "")) if is_catalog else counts["own"] > 0
                counts = {key: values.compress(shown) for key, values in counts.items()}
                found.add(table, ids.dictionary.filter(shown), **counts)
            trained = np.flatnonzero(training)
            for field, summary in summaries.items():
                summary.add(dense(field, parsed[field]).take(trained, axis=0))
        return _Counted(found.files(), met, summaries, distinct)

    def _ids(
        self, parsed: Parsed
    ) -> Iterator[tuple[str, str, pa.DictionaryArray, np.ndarray | None]]:
        """For each feature or role that is counted: its table, name, ids and bags' lengths."""
        schema = self._schema
        for name, how in schema.looked_up.items():
            if (table := schema.table_of(name)) in self._tables:
                bags = how.ids([parsed[it] for it in how.fields])
                yield table, name, bags.ids, bags.lengths
        for table, role in _catalogs(schema).items():
            yield table, role, parsed[schema.role(role)], None


def _counts(ids: pa.DictionaryArray, rows: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    counted = rows if lengths is None else rows.repeat(lengths)
    return np.bincount(ids.indices.to_numpy(), counted, len(ids.dictionary)).astype(np.int32)


def _sample(
    fields: list[Field], stride: int, rows: ShardRows, before: list[int]
) -> list[list[np.ndarray]]:
    found: list[list[np.ndarray]] = [[] for _ in fields]
    before = list(before)
    for parsed, parts in rows.chunks(fields):
        for place, field in enumerate(fields):
            values = floats(parsed[field])
            known = np.flatnonzero((parts == 0) & ~np.isnan(values))
            found[place].append(values[known[-before[place] % stride :: stride]])
            before[place] += len(known)
    return found
