"""The reader of JSON Lines.

DuckDB parses the lines. Python's parser names the columns, from one line of each shape. It also
gets the malformed lines, to say where the fault is, and those that DuckDB would read differently.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, list_lengths, ranges
from recsys.data.cells.chunk import Chunk, Malformed, check_names
from recsys.data.cells.values import is_list
from recsys.data.column_format import Bare
from recsys.data.engine import select
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import (
    LINE_BLOCK_BYTES,
    LineReader,
    Remarks,
    as_text,
    bare_numbers_in,
    text_column,
)
from recsys.errors import UserError

# Numbers stay text, so that no id is rounded.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
# For telling types. Python refuses to convert a very long integer, and any will do.
_TYPED_DECODER = json.JSONDecoder(parse_int=len, parse_constant=str)
_ODD = -1
# DuckDB searches a line anew for each key, so on wider files Python is faster.
_MOST_COLUMNS = 200
# Below this, setting up DuckDB's queries takes longer than Python does for the lines.
_FEWEST_BYTES = 2**16
_NOTE = r" *(?:(?P<fence>```|~~~)|#|//|/\*|--)"
_OBJECT_BELOW_A_NOTE = re.compile(
    rf'(?:.*\n){{0,3}}?{_NOTE}(?:.*\n){{1,1000}}? *\{{ *"[^"\t\n][^\t\n]*\}} *\n'
)
# DuckDB allows a comma before a bracket and `nan`, and has no limit on nesting. A space before a
# colon would hide a repeated key.
_LAX = r"\"\s+:|,\s*[}\]]|[:,\[]\s*-?(?i:nan|inf)|\\u0000|(?:[\[{][^\[{]*){200}"
_LIST_OF_MORE_THAN_VALUES = r'\[(?:[\[{]|"JSON")'
# DuckDB keeps integers of any length, but would respell `1.10` and round a long fraction. Quotes
# keep them. Put inside a string, the quotes spoil its line, which then goes to Python.
_FRACTION = r"(-?(?:0|[1-9]\d*)(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]?\d+)|-0)(\s*[,}\]])"
_VALUE = "CASE WHEN kinds[{0}] <> 'OBJECT' THEN cells[{0}] END"
_LIST = """CASE WHEN kinds[{0}] = 'ARRAY' THEN from_json(cells[{0}], '["VARCHAR"]')
    WHEN kinds[{0}] NOT IN ('OBJECT', 'NULL') THEN [cells[{0}]] END"""


def is_json_lines(start: str) -> bool:
    """Also under a comment or a Markdown fence, so that the message can be about that line."""
    return bool(re.match(r'\{\s*["}]', start) or _OBJECT_BELOW_A_NOTE.match(start))


class JsonLinesReader(LineReader):
    """Reads one JSON object from each line, with nested keys as dotted columns."""

    description = "JSON Lines"
    is_sparse = True

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        self.oddities: dict[str, str] = {}
        self.unreadable: dict[str, int] = {}
        """For a name that two keys of one object give, the first such line."""
        self._bare: dict[str, Bare] = {}
        self._fields: dict[str, set[str]] = defaultdict(set)
        """For each key that holds an object, the columns that come of it."""
        self._filled: set[str] = set()
        self._seen: set[tuple[tuple[str, ...], type]] = set()
        keys: dict[str, None] = {}
        # A key may first appear on any line.
        for first, block in file.blocks(LINE_BLOCK_BYTES):
            for row, text in _telling(block):
                with suppress(ValueError):
                    keys.update(self._examine(text, first + row))
            self.names = check_names(keys, file.path)
        if not keys:
            raise UserError(f"{file.path} is not JSON Lines: no line holds one whole object.")
        self._seen.clear()
        nulls = keys.keys() - self._filled
        self._filled.clear()
        self.holders = sorted({*self._fields, *nulls})
        absent = {key for key in nulls if keys.keys() & self.fields_of(key) - {key}}
        self.names = check_names((key for key in keys if key not in absent), file.path)

    def _examine(self, text: str, line: int) -> dict[str, None]:
        """The columns of a line. Notes what is amiss with them."""
        names: dict[str, None] = {}
        for name, path, value in self._values(text, _TYPED_DECODER):
            # One value of each type tells all, but lists differ in their items.
            if (path, type(value)) not in self._seen or isinstance(value, list):
                self._seen.add((path, type(value)))
                self._note_type(name, path, value)
            if value == {}:
                continue
            if name in names:
                self.unreadable.setdefault(name, line)
            elif isinstance(value, list) and any(isinstance(it, dict | list) for it in value):
                self.oddities.setdefault(
                    name,
                    f"{self.file.path}, column {name!r} holds lists of objects or of lists, each "
                    "of which counts as one id. Store what you need of it as plain lists.",
                )
            names[name] = None
        return names

    def _note_type(self, name: str, path: tuple[str, ...], value: Any) -> None:
        for depth in range(1, len(path) + (value == {})):
            self._fields[".".join(path[:depth]).strip()].add(name)
        if value not in (None, {}):
            self._filled.add(name)
        bare = bare_numbers_in(value if isinstance(value, list) else [value])
        if bare and self._bare.get(name) != "fractions":
            self._bare[name] = bare

    def fields_of(self, holder: str) -> set[str]:
        return self._fields.get(holder, set())

    def bare_numbers(self, name: str) -> Bare | None:
        return self._bare.get(name)

    def chunks(self, names: list[str], malformed: Malformed, remarks: Remarks) -> Iterator[Chunk]:
        for name in filter(self.unreadable.__contains__, names):
            raise UserError(
                f"{self.file.path}, line {self.unreadable[name]}: two keys both give the column "
                f"{name!r}, since nested keys are joined by dots and spaces are trimmed. Rename "
                "one, or list the column in data.ignore."
            )
        return super().chunks(names, malformed, remarks)

    def parse(self, text: str) -> dict[str, Any]:
        values = self._values(text, _DECODER)
        return {name: as_text(value) for name, _, value in values if value != {}}

    def _values(
        self, text: str, decoder: json.JSONDecoder
    ) -> list[tuple[str, tuple[str, ...], Any]]:
        try:
            row = decoder.decode(text)
            if "\\ud" in text or "\\uD" in text:
                json.dumps(row, ensure_ascii=False).encode()
            if not isinstance(row, dict):
                raise ValueError("column 1: each line must hold one JSON object")
            return list(_flatten(row))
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

    def _read(
        self, block: bytes, first: int, names: list[str], malformed: Malformed
    ) -> tuple[pa.Table, np.ndarray]:
        if len(names) > _MOST_COLUMNS or len(block) < _FEWEST_BYTES:
            return super()._read(block, first, names, malformed)
        lines = _split(block)
        paths, lists, usual = self._layout(lines)
        exact = pc.replace_substring_regex(lines, _FRACTION, r'"\1"\2')
        usual &= flags(select("SELECT json_valid(text) FROM given", exact)[0])
        odd = np.flatnonzero(~usual)
        numbered = zip((odd + first).tolist(), lines.take(odd).to_pylist(), strict=True)
        others, other_lines = self._parsed(numbered, names, malformed)
        lists.update(name for name in names if is_list(others[name].type))
        table = _extract(exact.filter(usual), names, paths, lists)
        numbers = np.concatenate([np.flatnonzero(usual) + first, other_lines])
        if not len(others):
            return table, numbers
        columns = [text_column(others[name].to_pylist(), name in lists) for name in names]
        table = pa.concat_tables([table, pa.table(columns, schema=table.schema)])
        order = np.argsort(numbers)
        return table.take(order), numbers[order]

    def _layout(self, lines: pa.Array) -> tuple[dict[str, tuple[str, ...]], set[str], np.ndarray]:
        """The keys that lead to each column, the columns with lists, and the lines that agree."""
        shapes = _shapes(lines, _structures(lines))
        paths: dict[str, tuple[str, ...]] = {}
        lists = set()
        odd = [_ODD]
        for row in _examples(shapes):
            for name, path, value in _flatten(_DECODER.decode(lines[row].as_py())):
                # On another line, a key such as "0" would pick an item of a list.
                if any(map(str.isdigit, path[1:])) or paths.setdefault(name, path) != path:
                    odd.append(shapes[row])
                if isinstance(value, list):
                    lists.add(name)
        return paths, lists, ~np.isin(shapes, odd)


def _split(block: bytes) -> pa.Array:
    return pc.split_pattern(pa.array([block[:-1]]).cast(pa.string()), "\n").values


def _telling(block: bytes) -> Iterable[tuple[int, str]]:
    """Lines that between them show all of a block's keys and their types, each after its row."""
    if len(block) < _FEWEST_BYTES:
        return enumerate(block[:-1].decode().split("\n"))
    lines = _split(block)
    structures = _structures(lines)
    shapes = _shapes(lines, structures)
    rows = _examples(np.where(shapes == _ODD, _ODD, structures.indices.fill_null(_ODD)))
    # Types combine in many ways, but one line for each type in each place of a shape is enough.
    pieces = pc.split_pattern(structures.take(rows).dictionary_decode(), ",")
    lengths = list_lengths(pieces)
    rows = np.repeat(rows, lengths)
    places = ranges(np.zeros_like(lengths), lengths)
    kinds = pieces.flatten().dictionary_encode().indices
    typed = pa.table({"shape": shapes[rows], "place": places, "kind": kinds, "row": rows})
    firsts = typed.group_by(["shape", "place", "kind"]).aggregate([("row", "min")])["row_min"]
    rows = np.union1d(firsts.to_numpy(), np.flatnonzero(shapes == _ODD))
    return zip(rows.tolist(), lines.take(rows).to_pylist(), strict=True)


def _structures(lines: pa.Array) -> pa.DictionaryArray:
    """Each line with types in the place of its values, or null where DuckDB can't be trusted."""
    strict = pc.if_else(pc.match_substring_regex(lines, _LAX), None, lines)
    sql = "SELECT CASE WHEN json_valid(text) THEN json_structure(text) END FROM given"
    return select(sql, strict)[0].combine_chunks().cast(pa.string()).dictionary_encode()


def _shapes(lines: pa.Array, coded: pa.DictionaryArray) -> np.ndarray:
    """A number shared by the lines with the same keys and lists, or `_ODD` for Python's lines."""
    found = coded.dictionary
    flat = flags(pc.starts_with(found, "{"))
    flat &= ~flags(pc.match_substring_regex(found, _LIST_OF_MORE_THAN_VALUES))
    # Whether a value is a number, text or null makes no difference. "JSON" is an empty object.
    untyped = pc.replace_substring_regex(found, r':"(?:NULL|BOOLEAN|U?BIGINT|DOUBLE|VARCHAR)"', ":")
    shapes = pc.if_else(flat, untyped, None).dictionary_encode().indices.take(coded.indices)
    # Of a repeated key, DuckDB keeps the first value; the last one counts.
    keys = pc.count_substring(found, '":').take(coded.indices)
    shapes = pc.if_else(pc.equal(keys, pc.count_substring(lines, '":')), shapes, None)
    return shapes.fill_null(_ODD).to_numpy()


def _examples(shapes: np.ndarray) -> np.ndarray:
    """The first row of each shape."""
    found, rows = np.unique(shapes, return_index=True)
    return rows[found != _ODD]


def _extract(
    lines: pa.Array, names: list[str], paths: dict[str, tuple[str, ...]], lists: set[str]
) -> pa.Table:
    # No line that DuckDB gets has NUL in a key, so that key stands for a column that none holds.
    pointers = [
        "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in paths.get(name, "\0"))
        for name in names
    ]
    columns = [(_LIST if name in lists else _VALUE).format(i) for i, name in enumerate(names, 1)]
    sql = f"""SELECT {", ".join(columns)} FROM (
        SELECT json_extract_string(text, $1) AS cells, json_type(text, $1) AS kinds FROM given)"""
    kinds = [(name, pa.list_(pa.string()) if name in lists else pa.string()) for name in names]
    return select(sql, lines, pointers).rename_columns(names).cast(pa.schema(kinds))


def _flatten(
    row: dict[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Each value or empty object, after its column's name and the keys that lead to it."""
    for key, value in row.items():
        keys = (*path, key)
        if isinstance(value, dict) and value:
            yield from _flatten(value, keys)
        else:
            yield ".".join(keys).strip(), keys, value
