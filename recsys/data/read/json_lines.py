"""The reader of JSON Lines.

DuckDB parses the lines. Python's parser names the columns, from one line of each shape. It also
gets the malformed lines, to say where the fault is, and those that DuckDB would read differently.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import Malformed, check_names
from recsys.data.cells.values import flags, is_list
from recsys.data.engine import select
from recsys.data.read.lines import TextFile
from recsys.data.read.structured import LINE_BLOCK_BYTES, LineReader, as_text, text_column
from recsys.errors import UserError

_ODD = -1
# DuckDB searches a line anew for each key, so on wider files Python is faster.
_MOST_COLUMNS = 200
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


class JsonLinesReader(LineReader):
    description = "JSON Lines"

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        # Numbers stay text, so that no id is rounded.
        self._decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
        keys: dict[str, None] = {}
        # A key may first appear on any line.
        for _, block in file.blocks(LINE_BLOCK_BYTES):
            lines = _split(block)
            shapes = _shapes(lines)
            telling = np.union1d(_examples(shapes), np.flatnonzero(shapes == _ODD))
            for text in lines.take(telling).to_pylist():
                try:
                    keys.update(dict.fromkeys(self.parse(text)))
                except ValueError:
                    continue
        if not keys:
            raise UserError(f"{file.path} is not JSON Lines: no line holds one whole object.")
        self.names = check_names(keys, file.path)

    def parse(self, text: str) -> dict[str, Any]:
        try:
            row = self._decoder.decode(text)
            if "\\ud" in text or "\\uD" in text:
                json.dumps(row, ensure_ascii=False).encode()
            if not isinstance(row, dict):
                raise ValueError("column 1: each line must hold one JSON object")
            return {name: as_text(value) for name, _, value in _flatten(row)}
        except json.JSONDecodeError as error:
            raise ValueError(f"column {error.colno}: not valid JSON ({error.msg})") from None
        except UnicodeEncodeError:
            raise ValueError("column 1: a string holds half of a surrogate pair") from None
        except RecursionError:
            raise ValueError("column 1: the JSON is nested too deeply") from None

    def _read(
        self, block: bytes, first: int, names: list[str], malformed: Malformed
    ) -> tuple[pa.Table, np.ndarray]:
        if not 0 < len(names) <= _MOST_COLUMNS:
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
        shapes = _shapes(lines)
        paths: dict[str, tuple[str, ...]] = {}
        lists = set()
        odd = [_ODD]
        for row in _examples(shapes):
            for name, path, value in _flatten(self._decoder.decode(lines[row].as_py())):
                # On another line, a key such as "0" would pick an item of a list.
                if any(map(str.isdigit, path[1:])) or paths.setdefault(name, path) != path:
                    odd.append(shapes[row])
                if isinstance(value, list):
                    lists.add(name)
        return paths, lists, ~np.isin(shapes, odd)


def _split(block: bytes) -> pa.Array:
    return pc.split_pattern(pa.array([block[:-1]]).cast(pa.string()), "\n").values


def _shapes(lines: pa.Array) -> np.ndarray:
    """A number shared by the lines with the same keys and lists, or `_ODD` for Python's lines."""
    strict = pc.if_else(pc.match_substring_regex(lines, _LAX), None, lines)
    sql = "SELECT CASE WHEN json_valid(text) THEN json_structure(text) END FROM given"
    coded = select(sql, strict)[0].combine_chunks().cast(pa.string()).dictionary_encode()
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
    """Each value, after its column's name and the keys that lead to it."""
    for key, value in row.items():
        keys = (*path, key)
        if isinstance(value, dict):
            yield from _flatten(value, keys)
        else:
            yield ".".join(keys).strip(), keys, value
