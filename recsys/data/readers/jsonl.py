"""The reader of JSON Lines: Python parses each line, and the objects are flattened by column."""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import Chunk, Malformed, check_names
from recsys.data.column_format import Bare
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import LineReader, ReadWarnings, text_column
from recsys.errors import UserError

# Numbers stay text, so that no id is rounded.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
# For the scan, which needs only their types. Python refuses to convert a very long integer.
_TYPED_DECODER = json.JSONDecoder(parse_int=len, parse_constant=str)
_SCANNED_BYTES = 2**18
_NOTE = r" *(?:(?P<fence>```|~~~)|#|//|/\*|--)"
_OBJECT_BELOW_A_NOTE = re.compile(
    rf'(?:.*\n){{0,3}}?{_NOTE}(?:.*\n){{1,1000}}? *\{{ *"[^"\t\n][^\t\n]*\}} *\n'
)


def is_json_lines(start: str) -> bool:
    """Also under a comment or a Markdown fence, so that the message can be about that line."""
    return bool(re.match(r'\{\s*["}]', start) or _OBJECT_BELOW_A_NOTE.match(start))


class _Values(NamedTuple):
    """What some rows hold under one path of keys, apart from objects."""

    keys: tuple[str, ...]
    rows: np.ndarray
    values: np.ndarray
    types: set[type]
    """With `dict`, if other rows hold objects there."""


class JsonLinesReader(LineReader):
    """Reads one JSON object from each line, with nested keys as dotted columns."""

    description = "JSON Lines"
    is_sparse = True

    def __init__(self, file: TextFile) -> None:
        """Reads the whole file, since a key may first appear on any line."""
        super().__init__(file)
        self.unreadable: dict[str, int] = {}
        """For a name that two keys of one object give, the first such line."""
        self.structs: dict[str, set[str]] = {}
        self._types: dict[str, set[type]] = {}
        self._item_types: dict[str, set[type]] = defaultdict(set)
        self._is_scanned = False
        for first, block in file.blocks(_SCANNED_BYTES):
            self._scan(*self.rows(block.decode(), first, Malformed(skip=True)))
            check_names(self._types, file.path)
        self._is_scanned = True
        if not self._types:
            raise UserError(f"{file.path} is not JSON Lines: no line holds one whole object.")
        nulls = {name for name, types in self._types.items() if types == {type(None)}}
        self.structs = {name: set() for name in nulls} | self.structs
        names = (name for name in self._types if not (name in nulls and self.structs[name]))
        self.names = check_names(names, file.path)
        self.column_warnings = {
            name: f"{file.path}, column {name!r} holds lists of objects or of lists, each "
            "of which counts as one id. Store what you need of it as plain lists."
            for name, types in self._item_types.items()
            if types & {dict, list}
        }

    def _scan(self, objects: list[Any], lines: np.ndarray) -> None:
        """Note the columns of some objects, with their types."""
        found = list(_flatten(objects))
        self.structs = {_name(it.keys): set() for it in found if dict in it.types} | self.structs
        filled: dict[str, np.ndarray] = {}
        leaves = sorted((it for it in found if len(it.rows)), key=lambda it: it.rows[0])
        for keys, rows, values, types in leaves:
            name = _name(keys)
            for depth in range(1, len(keys)):
                self.structs[_name(keys[:depth])].add(name)
            self._types.setdefault(name, set()).update(types - {dict})
            if list in types:
                items = chain.from_iterable(it for it in values if isinstance(it, list))
                self._item_types[name].update(map(type, items))
            if name in filled and len(twice := np.intersect1d(filled[name], rows)):
                self.unreadable.setdefault(name, int(lines[twice[0]]))
            filled[name] = np.append(filled.get(name, rows[:0]), rows)

    def bare_numbers(self, name: str) -> Bare | None:
        types = self._types.get(name, set()) | self._item_types[name]
        return "fractions" if float in types else "whole" if int in types else None

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        for name in filter(self.unreadable.__contains__, names):
            raise UserError(
                f"{self.file.path}, line {self.unreadable[name]}: two keys both give the column "
                f"{name!r}, since nested keys are joined by dots and spaces are trimmed. Rename "
                "one, or list the column in data.ignore."
            )
        return super().chunks(names, malformed, remarks)

    def rows(self, block: str, first: int, malformed: Malformed) -> tuple[list[Any], np.ndarray]:
        """As one array, which takes half the time, unless some line isn't one whole object."""
        mark, count = secrets.token_hex(8), block.count("\n")
        with suppress(ValueError, RecursionError):
            found = self._decode("[" + block.replace("\n", f'\n,"{mark}",')[:-1] + "]")
            if found[1::2] == [mark] * count and set(map(type, found[::2])) == {dict}:
                return found[::2], np.arange(first, first + count)
        return super().rows(block, first, malformed)

    def _decode(self, text: str) -> Any:
        value = (_DECODER if self._is_scanned else _TYPED_DECODER).decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
        return value

    def parse(self, text: str) -> dict[str, Any]:
        try:
            row = self._decode(text)
        except json.JSONDecodeError as error:
            why = error.msg
            note = re.match(_NOTE, text)
            if note or not text[: error.pos].strip():
                what = (
                    "plain text" if not note else "Markdown fence" if note["fence"] else "comment"
                )
                why = f"the file is JSON Lines, which allows no {what}; remove this line"
            raise ValueError(f"column {error.colno}: not valid JSON ({why})") from None
        except UnicodeEncodeError:
            raise ValueError("column 1: a string holds half of a surrogate pair") from None
        except RecursionError:
            raise ValueError("column 1: the JSON is nested too deeply") from None
        if not isinstance(row, dict):
            raise ValueError("column 1: each line must hold one JSON object")
        return row

    def table(self, rows: list[Any], names: list[str]) -> pa.Table:
        found: dict[str, list[_Values]] = defaultdict(list)
        for values in _flatten(rows):
            found[_name(values.keys)].append(values)
        blank = pa.nulls(len(rows), pa.string())
        columns = [_column(found[name], len(rows)) if name in found else blank for name in names]
        return pa.table(columns, names=names)


def _name(keys: Sequence[str]) -> str:
    return ".".join(keys).strip()


def _flatten(objects: list[Any]) -> Iterator[_Values]:
    """The values under each path of keys. The work follows the cells, not rows times keys."""
    waiting = _by_key((), np.arange(len(objects)), objects)[::-1]
    while waiting:
        keys, rows, values, types = waiting.pop()
        if dict in types:
            nested = np.array([isinstance(it, dict) for it in values])
            waiting += _by_key(keys, rows[nested], values[nested].tolist())[::-1]
            rows, values = rows[~nested], values[~nested]
        yield _Values(keys, rows, values, types)


def _by_key(outer: tuple[str, ...], rows: np.ndarray, objects: list[Any]) -> list[_Values]:
    keys = pa.array(list(chain.from_iterable(objects)), pa.string()).dictionary_encode()
    codes = keys.indices.to_numpy()
    cells = np.fromiter(chain.from_iterable(map(dict.values, objects)), object, len(codes))
    rows = rows.repeat(np.fromiter(map(len, objects), int))
    groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum())[:-1]
    return [
        _Values((*outer, key), rows[group], values := cells[group], set(map(type, values)))
        for key, group in zip(keys.dictionary.to_pylist(), groups, strict=True)
    ]


def _column(parts: list[_Values], length: int) -> pa.Array:
    """Text or lists of text, with null in the other rows."""
    rows = np.concatenate([it.rows for it in parts])
    places = np.full(length, -1, np.int32)
    places[rows] = np.arange(len(rows))
    values = text_column(np.concatenate([it.values for it in parts]).tolist())
    return values.take(pa.array(places, mask=places < 0))
