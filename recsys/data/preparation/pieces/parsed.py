"""Parsed rows in the files of pieces, stored so that a pass reads only the fields that it needs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.encode.fields import Parsed
from recsys.data.encode.parsing import Side, join_sides
from recsys.data.preparation.pieces.files import PieceWriter, reading_piece
from recsys.data.schema import Field, Schema


class FieldLayout:
    def __init__(self, schema: Schema) -> None:
        given = map(schema.given_history, schema.built_histories)
        self.fields = list(dict.fromkeys([*schema.fields(labels=True), *given]))
        roles = {*map(schema.role, schema.roles), *(Field("id", k) for k in schema.joined.values())}
        self.sections = {it: "roles" if it in roles else it.kind for it in self.fields}

    def write(self, parsed: Parsed, chunk: int, writer: PieceWriter) -> None:
        sections: dict[str, dict[str, pa.Array]] = defaultdict(dict)
        for place, field in enumerate(self.fields):
            if field in parsed:
                sections[self.sections[field]][str(place)] = parsed[field]
        for name, columns in sections.items():
            writer.add(f"{chunk}/{name}", pa.record_batch(columns))


@dataclass(frozen=True)
class Span:
    """Consecutive chunks of one piece: the rows of one job in the stages after parsing."""

    file: Path
    chunks: dict[int, int]
    """The rows of each."""
    start: int
    """Its first row's position in the log."""
    backwards: bool = False
    """Whether each chunk's rows are taken from the last to the first."""

    @property
    def place(self) -> slice:
        return slice(self.start, self.start + sum(self.chunks.values()))


class ParsedRows:
    """Side tables are joined only here, so that a new one leaves the log's pieces valid."""

    def __init__(self, schema: Schema, sides: Sequence[Side]) -> None:
        self.layout, self._sides = FieldLayout(schema), sides
        self._keys = {
            field: Field("id", schema.joined[field.column])
            for field in schema.fields(labels=True)
            if field.column in schema.joined
        }

    def read(
        self, span: Span, fields: Collection[Field] | None = None
    ) -> Iterator[tuple[Parsed, slice]]:
        """Each chunk with its place in the log. It may have more than the `fields`."""
        layout, start = self.layout, span.start
        fields = layout.fields if fields is None else fields
        joined = [field for field in fields if field in self._keys]
        sections = {layout.sections[it] for it in (*fields, *map(self._keys.__getitem__, joined))}
        with reading_piece(span.file) as piece:
            for chunk, rows in span.chunks.items():
                parsed = {
                    layout.fields[int(name)]: column.chunk(0)
                    for section in sorted(sections)
                    for table in piece.tables(f"{chunk}/{section}")
                    for name, column in zip(table.column_names, table.columns, strict=True)
                }
                if span.backwards:
                    parsed = {field: values[::-1] for field, values in parsed.items()}
                join_sides(parsed, self._sides if joined else (), joined)
                yield parsed, slice(start, start := start + rows)


@dataclass(frozen=True)
class SpanRows:
    """What a job gets of the log."""

    rows: ParsedRows
    span: Span
    parts: np.ndarray

    def chunks(
        self, fields: Collection[Field] | None = None
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Parsed rows and their parts."""
        for parsed, at in self.rows.read(self.span, fields):
            yield parsed, self.parts[at.start - self.span.start : at.stop - self.span.start]
