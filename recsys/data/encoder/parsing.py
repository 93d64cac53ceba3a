"""From raw chunks to typed fields, with side tables joined."""

import copy
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, floats, list_lengths, whole
from recsys.data.cells.chunk import BadCells, Chunk, Malformed, find_column, refuse
from recsys.data.cells.values import is_list
from recsys.data.encoder.fields import (
    Parsed,
    Values,
    check_times,
    convert,
    has_value,
    is_given,
    is_missing,
    take_from_both,
)
from recsys.data.encoder.id_index import IdIndex, StoredIndex
from recsys.data.encoder.stored_values import Newer, stored_name, stored_values
from recsys.data.field import Field
from recsys.data.readers.source import Source
from recsys.data.schema import Schema
from recsys.errors import UserError


class Side:
    """A side table, parsed."""

    def __init__(self, key: str, table: pa.Table, index: StoredIndex | None = None) -> None:
        self.key = key
        """The log's column."""
        self.table = table
        """`key`, a column for each field that it supplies, and after a warm start `idle`."""
        self.keys = IdIndex(whole(table["key"]), index)
        self.newer: Newer = {}
        """The rows that were added or changed since."""

    def fork(self) -> "Side":
        """An equal one, whose newer rows this one doesn't get."""
        other = copy.copy(self)
        other.keys, other.newer = self.keys.fork(), copy.deepcopy(self.newer)
        return other

    def add(self, keys: Sequence[str], values: Values) -> None:
        """Add or change rows. A missing value changes nothing."""
        rows, names = self.keys.add(keys), self.table.column_names
        for field in (it for it in values if stored_name(it) in names):
            given = zip(rows, values[field], strict=True)
            self.newer.setdefault(field, {}).update(it for it in given if not is_missing(it[1]))


def join_sides(parsed: Parsed, sides: Sequence[Side], fields: Sequence[Field]) -> None:
    """Fill in `fields` from each side table whose key is in `parsed`."""
    for side in sides:
        if (keys := parsed.get(Field("id", side.key))) is not None:
            rows = side.keys.find(keys)
            for field, stored in stored_values(side.table, rows, fields, side.newer).items():
                parsed[field] = _filled(field, parsed.get(field), stored)


class Parser:
    """Parses chunks into fields, skips or refuses malformed rows, and joins side tables."""

    def __init__(
        self,
        schema: Schema,
        fields: Sequence[Field],
        sides: Sequence[Side] = (),
        offered: Sequence[str] = (),
        may_be_empty: Collection[Field] = (),
    ) -> None:
        """Fields of joined columns come from `sides`, where there are any.

        Where the rows' own columns, `offered`, hold a value for one, that takes its place, and
        so for a built history. A row needs one of its labels, and its time and weight, except
        for the fields that `may_be_empty`.
        """
        self._sides, self._schema, self._may_be_empty = sides, schema, may_be_empty
        pairs = (spec.how.fields for spec in schema.features.values() if spec.weights)
        self._weighted = {weights: listed for listed, weights in pairs}
        self._joined = [field for field in fields if sides and field.column in schema.joined]
        given = {field for field in self._joined if find_column(field.column, offered)}
        given |= {it for pair in self._weighted.items() if given & set(pair) for it in pair}
        self._fields = [field for field in fields if field not in self._joined or field in given]
        histories = [it for it in schema.given_fields() if find_column(it.column, offered)]
        self._fields += histories
        self._given = given.union(histories)
        self.optional = {field.column for field in (*self._given, *may_be_empty)}
        """Those of `columns` that a file may lack."""
        self.counts_once = "weight" in schema.roles and schema.role("weight") not in fields
        """Whether the rows go without the weights that the schema has."""
        self.columns = list(dict.fromkeys(field.column for field in self._fields))
        needed = ["time", "weight", *(() if schema.labels else ("item",))]
        has_guests = schema.allows_guests and not schema.reading.format
        needed += [] if schema.labels or has_guests else ["user"]
        self._roles = {schema.role(role): role for role in needed if role in schema.roles}

    def without_sides(self) -> "Parser":
        """Its rows are as these once `join_sides` has filled them in."""
        alone = copy.copy(self)
        alone._sides = ()
        return alone

    def interpretation(self) -> str:
        """All that the rows' own fields depend on beside the chunk."""
        marks = [(it in self._given, it in self._may_be_empty) for it in self._fields]
        formats = [self._schema.formats.get(it.spelled_as or it.column) for it in self._fields]
        return repr([self._fields, marks, self._roles, self._weighted, formats])

    def read(
        self, source: Source, malformed: Malformed, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Parsed, Chunk]]:
        """Parse all rows of a source. Its chunks also have the raw columns to `keep`."""
        columns, sparse = list(dict.fromkeys([*self.columns, *keep])), self._schema.sparse_columns
        for chunk in source.chunks(
            columns, malformed, optional=self.optional - {*keep}, sparse=sparse
        ):
            yield from self.parse(chunk, malformed)

    def parse(self, chunk: Chunk, malformed: Malformed) -> Iterator[tuple[Parsed, Chunk]]:
        """A chunk's fields, each time with its rows that were not skipped.

        Small files that share a chunk are taken apart if that fails: each may have its own format.
        """
        while True:
            try:
                parsed = self._convert(chunk)
                break
            except BadCells as error:
                if len(chunk.files) > 1:
                    middle = chunk.files[len(chunk.files) // 2]
                    for half in (chunk.slice(0, middle), chunk.slice(middle, len(chunk))):
                        yield from self.parse(half, malformed)
                    return
                if error.bad.sum() > error.most_skipped:
                    raise UserError(error.message(chunk)) from None
                malformed.report(partial(error.message, chunk), int(error.bad.sum()))
                chunk = chunk.without(error.bad)
        join_sides(parsed, self._sides, self._joined)
        yield parsed, chunk

    def _convert(self, chunk: Chunk) -> Parsed:
        parsed: Parsed = {}
        for field in self._fields:
            try:
                values = parsed[field] = convert(field, chunk, self._schema.formats)
                if field in self._roles and field not in self._may_be_empty:
                    _check_role(self._roles[field], values)
                if field in self._weighted:
                    listed = self._weighted[field]
                    uneven = list_lengths(values) != list_lengths(parsed[listed])
                    refuse(uneven, f"doesn't hold one weight for each id of {listed.column!r}.")
                if field.kind == "times":
                    ids = parsed.get(self._schema.given_history(field.weighs))
                    lengths = np.zeros(len(values), int) if ids is None else list_lengths(ids)
                    check_times(field, values, lengths)
                elif field in self._given and is_list(values.type):
                    missing = ~is_given(chunk, field.weighs or field.column)
                    parsed[field] = values.take(pa.array(np.arange(len(values)), mask=missing))
            except BadCells as error:
                error.column = field.column
                raise
        self._check_labels(parsed)
        return parsed

    def _check_labels(self, parsed: Parsed) -> None:
        labels = (field for field in parsed if field.label and field not in self._may_be_empty)
        missing = {field: np.isnan(floats(parsed[field])) for field in labels}
        if missing and (bad := np.logical_and.reduce(list(missing.values()))).any():
            others = ", and the row has none for another task" * (len(missing) > 1)
            error = BadCells(bad, f"is a missing label{others}.")
            error.column = next(iter(missing)).column
            raise error


def parser_for(
    source: Source,
    schema: Schema,
    sides: Sequence[Side],
    labels: bool,
    log_columns: Collection[str],
    may_be_empty: Collection[Field] = (),
) -> Parser:
    """The parser for any rows of a data set.

    None of the training log's own columns stands for a side table's, however alike their names.
    """
    fields = schema.fields(labels)
    weight = schema.roles.get("weight") if labels else None
    lacking = weight is not None and not find_column(weight, list(source.all_names()))
    if lacking and schema.role("weight") not in schema.fields(labels=False):
        fields.remove(schema.role("weight"))
    offered = [name for name in source.all_names() if name not in log_columns]
    return Parser(schema, fields, sides, offered, may_be_empty=may_be_empty)


def _filled(field: Field, given: pa.Array | None, stored: pa.Array) -> pa.Array:
    """`given`, with `stored` in the rows where it is missing. An empty list is a value."""
    if given is None:
        return stored
    missing = flags(given.is_null()) if is_list(given.type) else ~has_value(field, given)
    return take_from_both(field, given, stored, np.arange(len(given)) + missing * len(given))


def _check_role(role: str, values: pa.Array) -> None:
    if role == "weight":
        refuse(~(floats(values) >= 0), "is not a sample weight, which must be 0 or more.")
    else:
        missing = values.is_null() if role == "time" else pc.equal(values.dictionary_decode(), "")
        refuse(flags(missing), f"leaves the row without its {role}.")
