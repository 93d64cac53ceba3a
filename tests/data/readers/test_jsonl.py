"""JSON Lines of every shape give their rows, or name the line that is wrong."""

import json

import pytest

from recsys.data.cells.chunk import Malformed
from recsys.data.readers.files import Listing
from recsys.data.readers.source import Source
from recsys.data.settings import Reading
from recsys.errors import UserError
from tests.data.readers.reading import read
from tests.support.logs import write

pytestmark = pytest.mark.quick


def test_json_numbers_stay_exact_and_keys_may_come_late(tmp_path):
    write(tmp_path / "log", '{"id": 18446744073709551615}\n{"id": 1, "a": {"b": [1, "x"]}}\n')
    rows = read(tmp_path / "log", ["id", "a.b"], trim=False)
    assert rows == [["18446744073709551615", None], ["1", ["1", "x"]]]


@pytest.mark.parametrize(
    "number", ["1" * 40, "-0", "1.10", "1e5", "1.23457E+18", "9007199254740993.0", "NaN"]
)
def test_json_numbers_keep_their_spelling(tmp_path, number):
    write(tmp_path / "log", f'{{"a": {number}, "b": [{number},{number} ]}}\n')
    assert read(tmp_path / "log", ["a", "b"], trim=False) == [[number, [number, number]]]


def test_json_lines_of_every_shape_keep_their_order(tmp_path):
    rows = {
        '{"a": {"b": 1}, "c": "x"}': ["1", ["x"], None, None],
        '{"a.b": 2, "c": [null, 3]}': ["2", [None, "3"], None, None],
        '{"a": {"b": "1.50, 2"}, "c": []}': ["1.50, 2", [], None, None],
        '{"c": 4, "c": 5, "C/~": 6}': [None, ["5"], None, "6"],
        '{"c": {"0": 7}}': [None, None, "7", None],
        '{"c": [[8]], "a": {}}': [None, ["['8']"], None, None],
        '{"C/~": 9, "c": null}': [None, None, None, "9"],
    }
    write(tmp_path / "log", "\n\n".join(rows) + "\n")
    source = Source.of_files(Listing([tmp_path / "log"]), Reading())
    assert source.names == ["a.b", "c", "C/~", "c.0"]
    names = ["a.b", "c", "c.0", "C/~"]
    assert read(tmp_path / "log", names, trim=False) == list(rows.values())
    (chunk,) = source.chunks(names, Malformed())
    assert [chunk.locate(i) for i in range(7)] == [
        f"{tmp_path / 'log'}, line {line}" for line in range(1, 14, 2)
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"y": 1,}', "column [89]: not valid JSON"),
        ('{"y": nan}', "column 7: not valid JSON"),
        ('{"y": 01.5}', "column 8: not valid JSON"),
        ('{"y": 1} {"y": 2}', "column 10: not valid JSON"),
        ("[1]", "column 1: each line must hold one JSON object"),
        ('{"y":' * 100_000 + "1" + "}" * 100_000, "column 1: the JSON is nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_json_line_is_placed_and_can_be_skipped(tmp_path, line, message):
    write(tmp_path / "log", f'{{"y": 1}}\n\n{line}\n{{"y": 0}}\n')
    with pytest.raises(UserError, match=f"line 3, {message}"):
        read(tmp_path / "log", ["y"])
    malformed = Malformed(skip=True)
    assert read(tmp_path / "log", ["y"], malformed) == [["1"], ["0"]]
    assert malformed.count == 1


def test_wide_json_lines(tmp_path):
    row = {f"c{i}": i for i in range(201)}
    write(tmp_path / "log", json.dumps(row) + "\n")
    assert read(tmp_path / "log", list(row)) == [[str(i) for i in range(201)]]


def test_of_a_repeated_key_the_last_counts_however_it_is_spaced(tmp_path):
    write(tmp_path / "log", '{"a":1,"a" :2}\n')
    assert read(tmp_path / "log", ["a"]) == [["2"]]


def test_json_booleans_keep_their_spelling(tmp_path):
    write(tmp_path / "log", '{"a": true, "b": [false, 1]}\n')
    assert read(tmp_path / "log", ["a", "b"], trim=False) == [["true", ["false", "1"]]]


def test_json_lines_that_are_valid_only_together_are_malformed(tmp_path):
    write(tmp_path / "log", '{"y": 1}\n{"y": [1\n2]}\n{"y": 2},null,{"y": 3}\n')
    assert read(tmp_path / "log", ["y"], malformed := Malformed(skip=True)) == [["1"]]
    assert malformed.count == 3
