"""The fields of structs and of JSON objects are columns."""

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from recsys.data.cells.chunk import Malformed
from recsys.data.readers.source import Source
from recsys.data.settings import Reading
from recsys.errors import UserError
from tests.data.readers.reading import columns, jsonl, opened
from tests.support.logs import contents, prepared, write

pytestmark = pytest.mark.quick


NESTED = [
    {"device": {"os": "a", "screen": {"dpi": 3}, "apps": ["x"]}, "y": 1},
    {"device": None, "y": 0},
    {"device": {"os": "b", "screen": None, "apps": []}, "y": 1},
]


@pytest.mark.parametrize("way", ["parquet", "table", "rows", "pandas", "pandas on arrow"])
def test_the_fields_of_structs_are_columns(log, way):
    table = pa.Table.from_pylist(NESTED)
    parquet.write_table(table, log / "a")
    frames = {
        "table": table,
        "rows": NESTED,
        "pandas": pd.DataFrame(NESTED),
        "pandas on arrow": table.to_pandas(types_mapper=pd.ArrowDtype),
    }
    source = opened(log) if way == "parquet" else Source.of_frame(frames[way], Reading())
    assert columns(source) == {
        "device.os": ["a", None, "b"],
        "device.screen.dpi": [3, None, None],
        "device.apps": [["x"], None, []],
        "y": [1, 0, 1],
    }
    whole = columns(source, ["device.apps", "device"])["device"]
    assert whole == [row["device"] for row in NESTED]


@pytest.mark.parametrize("device", [None, {"maker": "m"}])
def test_a_field_that_no_row_has_is_missing(device):
    source = Source.of_frame({"device": [device], "y": ["text"]}, Reading())
    assert columns(source, ["device.os"]) == {"device.os": [None]}
    assert "no 'device.os'" in source.warnings[0]
    with pytest.raises(UserError, match=r"no column 'y\.os'"):
        columns(source, ["y.os"])


def test_a_struct_can_be_ignored_as_a_whole(log):
    rows = [{**row, "device.id": "p"} for row in NESTED] * 9
    parquet.write_table(pa.Table.from_pylist(rows), log / "a")
    assert contents(prepared(log))["device_os"][:3:2] == ["a", "b"]
    data = prepared(log, ids=("device.id",), ignore=("device",))
    assert list(contents(data)) == ["device_id", "y"]


def nested(path, rows):
    if path.suffix == ".jsonl":
        return write(path, jsonl(*rows))
    parquet.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


DEVICES = [
    {"u": f"u{i % 30}", "d": {"os": "ab"[i % 2], "v": {"m": f"m{i % 7}"}}, "y": i % 11 % 2}
    for i in range(210)
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("more", [[], [{"u": "u1", "d": None, "y": 0}]])
def test_objects_are_ignored_as_structs_are(log, name, more):
    path = nested(log / name, DEVICES + more)
    assert opened(path).names == ["u", "d.os", "d.v.m", "y"]
    assert list(contents(prepared(path, ignore=("d",)))) == ["u", "y"]
    assert list(contents(prepared(path, ignore=("d.v",)))) == ["d_os", "u", "y"]
    assert list(contents(prepared(path, ignore=("d",), ids=("d.os",)))) == ["d_os", "u", "y"]
    held = [contents(prepared(path, split="stable", ignore=it), "test") for it in ((), ("d",))]
    assert held[0]["u"] == held[1]["u"]


@pytest.mark.parametrize(("cell", "system"), [(None, None), ({}, None), ({"os": "a"}, "a")])
def test_an_object_may_lack_its_fields(log, cell, system):
    source = opened(write(log / "a", jsonl({"u": "u1", "d": cell})))
    assert columns(source, ["d.os", "d.v.m"]) == {"d.os": [system], "d.v.m": [None]}
    assert "missing values" in source.warnings[0]
    source = opened(write(log / "a", jsonl({"d": None}, {"d": "phone"})))
    with pytest.raises(UserError, match=r"no column 'd\.os'"):
        columns(source, ["d.os"])


def test_columns_that_give_no_feature_are_named(log):
    maps = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64()))
    cells = {"m": maps, "seen": [[{"item": 1}]], "a": [{"b": 1, "c": 2}], "a.b": [3]}
    source = opened(write(log / "a.parquet", cells))
    assert columns(source, ["a.c"]) == {"a.c": [2]}
    assert source.warnings == []
    assert columns(source)["a.b"] == [3]
    said = ["'m' holds maps", "'seen' holds lists of structs", "field 'b' of 'a' is not read"]
    assert all(it in line for it, line in zip(said, source.warnings, strict=True))
    source = opened(write(log / "b", jsonl({"seen": [{"item": 1}]})))
    columns(source)
    assert "'seen' holds lists of objects" in source.warnings[0]


@pytest.mark.parametrize("row", [{"a.b": 1, "a": {"b": 2}}, {"a.b": 1, "a.b ": 2}])
def test_keys_that_collide_are_refused_where_they_are_read(log, row):
    source = opened(write(log / "a", jsonl({"a.b": 0, "y": 0}, {**row, "y": 1})))
    assert columns(source, ["y"]) == {"y": ["0", "1"]}
    with pytest.raises(UserError, match=r"line 2: two keys both give the column 'a\.b'"):
        list(source.chunks(["a.b"], Malformed(skip=True)))
