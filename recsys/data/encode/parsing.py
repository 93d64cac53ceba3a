"""From raw chunks to typed fields, with side tables joined."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, Chunk, Malformed, refuse
from recsys.data.cells.values import flags, list_lengths
from recsys.data.encode.fields import Parsed, convert, floats
from recsys.data.encode.vocabulary import IdIndex
from recsys.data.read.source import Source
from recsys.data.schema import Field, Schema, fields_of
from recsys.errors import UserError


@dataclass(frozen=True)
class Side:
    """A side table, parsed and held in memory."""

    key: str
    """The log's column."""
    table: pa.Table
    """The keys, then one column for each of the fields that it supplies."""

    @cached_property
    def keys(self) -> IdIndex:
        return IdIndex(self.table["key"].combine_chunks())

    def look_up(self, keys: pa.DictionaryArray, fields: Sequence[Field]) -> Parsed:
        found = self.keys.find(keys)
        rows = pa.array(found, mask=found < 0)
        parsed = {}
        for field in fields:
            if (name := _stored_name(field)) in self.table.column_names:
                values = self.table[name].take(rows).combine_chunks()
                parsed[field] = (
                    values.fill_null("").dictionary_encode() if field.kind == "id" else values
                )
        return parsed


def _stored_name(field: Field) -> str:
    return f"{field.kind}:{field.separator}:{field.column}"


class Parser:
    def __init__(self, schema: Schema, fields: Sequence[Field], sides: Sequence[Side] = ()) -> None:
        """Fields of joined columns come from `sides`, where there are any."""
        self._sides = sides
        self._joined = [field for field in fields if sides and field.column in schema.joined]
        self._fields = [field for field in fields if field not in self._joined]
        self.columns = list(dict.fromkeys(field.column for field in self._fields))
        needed = ["time", "weight", *(() if schema.labels else ("user", "item"))]
        self._roles = {schema.role(role): role for role in needed if role in schema.roles}
        pairs = (fields_of(spec) for spec in schema.features.values() if spec.weights)
        self._weighted = {weights: listed for listed, weights in pairs}

    def parse(self, chunk: Chunk, malformed: Malformed) -> tuple[Parsed, Chunk]:
        """The chunk's fields, and the chunk without the rows that were skipped."""
        while True:
            try:
                parsed = self._convert(chunk)
                break
            except BadCells as error:
                if not error.skippable:
                    raise UserError(error.message(chunk)) from None
                malformed.report(partial(error.message, chunk), int(error.bad.sum()))
                chunk = chunk.without(error.bad)
        for side in self._sides:
            if (key := Field("id", side.key)) in parsed:
                parsed |= side.look_up(parsed[key], self._joined)
        return parsed, chunk

    def _convert(self, chunk: Chunk) -> Parsed:
        parsed: Parsed = {}
        for field in self._fields:
            try:
                values = parsed[field] = convert(field, chunk)
                if field in self._roles:
                    _check_role(self._roles[field], values)
                if field in self._weighted:
                    listed = self._weighted[field]
                    uneven = list_lengths(values) != list_lengths(parsed[listed])
                    refuse(uneven, f"doesn't hold one weight for each id of {listed.column!r}.")
            except BadCells as error:
                error.column = field.column
                raise
        return parsed


def _check_role(role: str, values: pa.Array) -> None:
    if role == "weight":
        refuse(~(floats(values) >= 0), "is not a sample weight, which must be 0 or more.")
    else:
        missing = values.is_null() if role == "time" else pc.equal(values.dictionary_decode(), "")
        refuse(flags(missing), f"leaves the row without its {role}.")


def read_side(
    source: Source,
    key: str,
    side_key: str,
    columns: Collection[str],
    schema: Schema,
    malformed: Malformed,
) -> Side:
    """Parse what the schema needs of `columns`. Rows may repeat, but a key has one meaning."""
    fields = [field for field in schema.fields(labels=False) if field.column in columns]
    parser = Parser(schema, [Field("id", side_key), *fields])
    names = ["key", *map(_stored_name, fields)]
    chunks, tables = [], []
    for chunk in source.chunks(parser.columns, malformed):
        parsed, chunk = parser.parse(chunk, malformed)
        arrays = [v.dictionary_decode() if f.kind == "id" else v for f, v in parsed.items()]
        chunks.append(chunk)
        tables.append(pa.table(arrays, names=names))
    if not sum(map(len, tables)):
        raise UserError(f"{source.path} holds no rows.")
    table = pa.concat_tables(tables).combine_chunks()
    first = pc.index_in(table["key"], table["key"]).to_numpy()
    keyed = pc.not_equal(table["key"], "").to_numpy()
    is_first = first == np.arange(len(table))
    for row in np.flatnonzero(keyed & ~is_first):
        if not table.slice(row, 1).equals(table.slice(first[row], 1)):
            raise UserError(
                f"{next(_locations(chunks, int(row)))}, column {side_key!r}: {table['key'][row]} "
                "appears again with other values. A side table needs one row for each key."
            )
    return Side(key, table.filter(keyed & is_first))


def _locations(chunks: list[Chunk], row: int) -> Iterator[str]:
    for chunk in chunks:
        if 0 <= row < len(chunk):
            yield chunk.locate(row)
        row -= len(chunk)
