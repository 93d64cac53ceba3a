"""A request's columns as Python values, field by field.

A list of one value stands for all rows, so what the rows share is worked on once.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import pyarrow as pa

from recsys.data.cells.chunk import BadCells, Chunk, Malformed, find_column, fold, shorten
from recsys.data.cells.plain import PlainCells
from recsys.data.column_format import ColumnFormat
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import TIMES_PROBLEM, Values, convert, is_given
from recsys.data.encoder.separators import require_separators
from recsys.data.field import LIST_FIELDS, Field, FieldKind
from recsys.data.readers.source import Source
from recsys.data.schema import CATALOGS
from recsys.errors import UserError, suggest

MISSING = {"id": "", "number": math.nan, "label": math.nan, **dict.fromkeys(("time", *LIST_FIELDS))}
CONTEXT = "The context"
_LONGEST_NAME = 1000
_NESTED = frozenset({list, dict})


@dataclass(frozen=True)
class Input:
    """A column that a request can give."""

    kind: FieldKind
    required: bool
    width: int = 0
    """Of a vector."""


@dataclass(frozen=True)
class Request:
    """Columns under the sender's names."""

    rows: Mapping[str, Any]
    count: int
    context: Mapping[str, Any]
    first_row: int = 0
    """Of a request that is worked on in pieces."""


class RequestParser:
    """Checks a request's columns and parses them into fields."""

    def __init__(
        self, encoder: Encoder, unread: Collection[str] = (), labels: bool = False
    ) -> None:
        """No column is required for the sake of the model's `unread` features.

        With `labels`, it reads all that training does.
        """
        schema = encoder.transforms.schema
        self._schema = schema
        self._fitted, self._log_columns = encoder.transforms, encoder.log_columns
        # Seen items are those of a request's time, even where no feature reads it.
        timed = [schema.role("time")] if schema.has_catalogs and "time" in schema.roles else []
        self.fields = [*dict.fromkeys([*schema.fields(labels), *timed]), *schema.given_fields()]
        self._stored = {*schema.joined, *(it.column for it in schema.given_fields())}
        made = [*schema.id_features.items(), *encoder.transforms.number_columns]
        featured = {
            it.column for name, spec in made if name not in unread for it in spec.how.fields
        }
        keys = {*schema.joined.values(), *map(schema.roles.get, CATALOGS)}
        self._sparse = [
            f for f in self.fields if f.column in {*schema.sparse_columns} - self._stored
        ]
        required = (featured | keys) - self._stored - {*schema.sparse_columns}
        self.inputs: dict[str, Input] = {}
        for field in self.fields:
            column = Input(field.kind, field.column in required, field.width)
            self.inputs.setdefault(field.column, column)
        self._required = [field for field in self.fields if field.column in required]
        needs_time = "time" in schema.roles and not schema.optional_time()
        self._time = schema.role("time") if needs_time else None
        formats = {
            f: schema.formats.get(f.spelled_as or f.column, ColumnFormat()) for f in self.fields
        }
        self._plain = {
            f: PlainCells(replace(it, reading=schema.reading)) for f, it in formats.items()
        }
        self._weighted = {name: it.how.fields for name, it in schema.features.items() if it.weights}
        self._paired = [it for name, it in self._weighted.items() if name not in unread]
        known = [*self.inputs, *self._log_columns, *schema.joined]
        self._holders = {c[:i] for c in known for i, mark in enumerate(c) if mark == "."}
        self._known = {*known, *self._holders}
        self._folded, self._structs = set(map(fold, self._known)), set(map(fold, self._holders))
        self.names_in = lru_cache(256)(self._names_in)

    def knows(self, name: str) -> bool:
        """Whether training met a column, or a struct, of this name."""
        return name in self._known or (len(name) <= _LONGEST_NAME and fold(name) in self._folded)

    def reads(self, name: str) -> bool:
        return bool(self.names_in((name,))) or self._is_struct(name)

    def _is_struct(self, name: str) -> bool:
        return bool(self._structs) and fold(name) in self._structs

    def _names_of(self, rows: Sequence[Mapping[str, Any]], struct: str = "") -> Iterator[str]:
        for key in dict.fromkeys(chain.from_iterable(rows)):
            yield (name := f"{struct}.{key}" if struct else key)
            if self._is_struct(name):
                inner = [cell for row in rows if isinstance(cell := row.get(key), Mapping)]
                yield from self._names_of(inner, name)

    def require_known(self, rows: Sequence[Mapping[str, Any]], where: str) -> None:
        """The names in these rows, and the keys inside their structs, each in one spelling.

        So however many names a request brings, no more pass than twice the model's.
        """
        names, respelled = [], dict[str, str]()
        for name in self._names_of(rows):
            names.append(name)
            if not (isinstance(name, str) and self.knows(name)):
                hint = suggest(str(name)[:100], self.inputs)
                raise UserError(f"{where} has {shorten(name)}, which is no column. {hint}")
            if name not in self._known and respelled.setdefault(fold(name), name) != name:
                raise _spelled_twice(where, name, respelled[fold(name)])
        for name in respelled.values():
            found = self.names_in(tuple(names))
            for column in self.names_in((name,)).keys() & found.keys():
                if found[column] != name:
                    raise _spelled_twice(where, name, found[column])

    def require_context(self, context: Mapping[str, Any]) -> None:
        if self._structs or not self._known.issuperset(context):
            self.require_known([context], CONTEXT)
        self.require_flat(context, "context")

    def require_flat(self, row: Mapping[str, Any], place: str, struct: str = "") -> None:
        """For a row of known names. A file's reader would take a nested cell for an id's text,
        and make a column of each key in it.
        """
        for key, cell in row.items():
            if type(cell) not in _NESTED:
                continue
            name = f"{struct}.{key}" if struct else key
            kinds = {self.inputs[column].kind for column in self.names_in((name,))}
            if single := kinds - {"list", "weights", "vector", "times"}:
                raise UserError(
                    f"{place}.{name}: it is not a single value. Give one {min(single)}."
                )
            if kinds and (type(cell) is dict or not _NESTED.isdisjoint(map(type, cell))):
                raise UserError(f"{place}.{name}: it must be a flat list.")
            if type(cell) is dict and self._is_struct(name):
                self.require_flat(cell, place, name)
            elif type(cell) is dict and struct:
                raise UserError(f"{place}.{name}: the log had no object here. Leave it out.")

    def _names_in(self, given: tuple[str, ...]) -> dict[str, str]:
        """For each input among `given`, its name there."""
        # None of the log's own columns stands for a stored one, however alike their names.
        others = [name for name in given if name not in self._log_columns]
        found = {c: find_column(c, others if c in self._stored else given) for c in self.inputs}
        return {column: name for column, name in found.items() if name is not None}

    def parse(self, request: Request) -> Values:
        """The fields whose columns the request has."""
        context = {name: [value] for name, value in request.context.items()}
        shared, own = self.inputs_of(context), self.inputs_of(request.rows)
        for column in shared.keys() & own.keys():
            raise UserError(f"{column!r} is both in the context and in the rows. Give it once.")
        values: Values = {}
        for columns, start in ((shared, None), (own, request.first_row)):
            for ids, weights in self._paired:
                if (ids.column in columns) != (weights.column in columns):
                    raise UserError(f"{ids.column!r} and {weights.column!r} must come together.")
            for field in self.fields if columns else ():
                if field.column in columns:
                    found = self._plainly(field, columns[field.column])
                    found = found or self._generally(field, columns, start)
                    values[field] = found[:1] if _are_equal(found) else found
        for ids, weights in (it for it in self._weighted.values() if values.keys() >= {*it}):
            pairs = list(beside(values[ids], values[weights]))
            # Weights are given where their ids are, so that stored ids keep their own.
            values[weights] = [None if listed is None else its or [] for listed, its in pairs]
            for listed, its in pairs:
                if len(listed or ()) != len(its or ()):
                    raise UserError(
                        f"Column {weights.column!r}: {shorten(its)} doesn't hold one weight for "
                        f"each id of {ids.column!r}."
                    )
        for field in (it for it in self._schema.given_times() if it in values):
            histories = values.get(self._schema.given_history(field.weighs), [None])
            for listed, its in beside(histories, values[field]):
                known = [it for it in its or () if it is not None]
                if its and (len(its) != len(listed or ()) or known != sorted(known)):
                    problem = TIMES_PROBLEM.format(field.weighs)
                    raise UserError(f"Column {field.column!r}: a list {problem}")
        return values

    def cells(self, field: Field, cells: list[Any], place: str) -> list[Any]:
        """Parse loose values of one field. An error names their `place`."""
        try:
            found = self._plainly(field, cells) or self._generally(
                field, {field.column: cells}, None
            )
        except UserError as error:
            raise UserError(f"{place}: {str(error).removeprefix(f'{CONTEXT}, ')}") from None
        return found * (len(cells) // len(found))

    def complete(self, values: Values, request: Request) -> Values:
        """Refuse what a file can't lack, and add the keys that training could go without."""
        if absent := [field.column for field in self._required if field not in values]:
            raise self.lacking(absent, request)
        if self._time and None in (times := values.get(self._time, [])):
            column, row = self._time.column, request.first_row + times.index(None)
            shared = column in self.names_in(tuple(request.context))
            raise UserError(
                f"{_place(None if shared else row)}, column {column!r}: a missing value leaves the "
                "row without its time."
            )
        return {field: [MISSING[field.kind]] for field in self._sparse} | values

    def lacking(self, columns: list[str], request: Request) -> UserError:
        names = ", ".join(map(repr, dict.fromkeys(columns)))
        strange = [name for name in request.rows if not self.knows(name)]
        hint = f" {suggest(columns[0], strange)}" if strange else ""
        return UserError(f"The request has no column {names}.{hint}")

    def inputs_of(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The model's columns among these, or inside their structs, by its own names."""
        found = {column: columns[name] for column, name in self.names_in(tuple(columns)).items()}
        if self._holders and (holders := {find_column(h, list(columns)) for h in self._holders}):
            structs = {name: columns[name] for name in holders if name is not None}
            inside = [c for c in self.inputs if c not in found and _is_inside(c, list(structs))]
            if inside:
                found |= dict(zip(inside, self._chunk(structs, inside).table.columns, strict=True))
        return found

    def _plainly(self, field: Field, column: Any) -> list[Any] | None:
        if isinstance(column, pa.Array | pa.ChunkedArray):
            column = column.to_pylist()
        elif getattr(getattr(column, "dtype", None), "kind", "M") in "OUbiuf":
            column = column.tolist()
        elif not isinstance(column, list | tuple):
            return None
        if len(column) > 1 and set(map(type, column)) in ({str}, {int}) and _are_equal(column):
            column = column[:1]
        plain = self._plain[field]
        if field.label:
            return plain.labels(column, field.label)
        if field.kind == "list":
            return plain.id_lists(column, field.separator)
        if field.kind == "times":
            found = [plain.times(it) if type(it) is list else None for it in column]
            return None if None in found else found
        if field.kind == "text":
            return plain.texts(column)
        if field.kind == "vector":
            return plain.vectors(column, field.width)
        if field.kind == "weights":
            return plain.weights(column)
        return {"id": plain.ids, "number": plain.numbers, "time": plain.times}[field.kind](column)

    def _generally(self, field: Field, columns: dict[str, Any], start: int | None) -> list[Any]:
        """As a file's cells are read."""

        def locate(row: int) -> str:
            return _place(None if start is None else start + row)

        names = [field.column, *[field.weighs] * (field.kind == "weights")]
        try:
            chunk = self._chunk({name: columns[name] for name in names}, names)
            chunk = replace(chunk, locate=locate)
            found = convert(field, chunk, self._schema.formats).to_pylist()
        except BadCells as error:
            error.column = field.column
            raise UserError(error.message(chunk)) from None
        except (TypeError, ValueError, RecursionError, pa.ArrowException) as error:
            raise UserError(f"Column {field.column!r} can't be read: {error}") from None
        if field.kind == "list":
            require_separators(self._fitted, chunk)
        if field.kind not in LIST_FIELDS:
            return [MISSING[field.kind] if value is None else value for value in found]
        given = is_given(chunk, field.column)
        return [value if here else None for value, here in zip(found, given, strict=True)]

    def _chunk(self, columns: Mapping[str, Any], names: list[str]) -> Chunk:
        return next(Source.of_frame(columns, self._schema.reading).chunks(names, Malformed()))


def _are_equal(cells: Sequence[Any]) -> bool:
    return cells[0] in cells[-1:] and cells.count(cells[0]) == len(cells)


def _spelled_twice(where: str, name: str, other: str) -> UserError:
    return UserError(f"{where} has {name!r} beside {other!r}. Spell it one way.")


def _place(row: int | None) -> str:
    return CONTEXT if row is None else f"Row {row} (counting from 0)"


def _is_inside(column: str, structs: list[str]) -> bool:
    return any(find_column(column[:i], structs) for i, mark in enumerate(column) if mark == ".")


def beside(*columns: list[Any]) -> Iterable[tuple[Any, ...]]:
    """Row by row, where a column of one value stands for all rows."""
    count = max(map(len, columns))
    return zip(*(it if len(it) == count else it * count for it in columns), strict=True)
