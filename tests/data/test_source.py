"""The columns that files and frames offer, what is said about them, and small files together."""

import json
import math
import os
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from recsys.data import Join
from recsys.data.cells import chunk as chunk_module
from recsys.data.cells.chunk import Malformed
from recsys.data.cells.times import DAY
from recsys.data.encoder.parsing import Parser
from recsys.data.encoder.request_fields import RequestParser
from recsys.data.field import Field
from recsys.data.frames import stored_frame
from recsys.data.readers import lines, reader, typed
from recsys.data.readers import source as source_module
from recsys.data.readers.files import find_files
from recsys.data.readers.source import Source
from recsys.data.settings import Reading
from recsys.errors import UserError
from tests.data.helpers import contents, encoded, prepared, write


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").mkdir()
    return tmp_path / "log"


def opened(path, known=(), **reading):
    return Source.of_files(find_files(str(path), "path"), Reading(**reading), known)


def columns(source, names=None, **options):
    chunks = list(source.chunks(names or source.names, Malformed(), **options))
    return {
        name: [cell for chunk in chunks for cell in chunk.column(name).to_pylist()]
        for name in names or source.names
    }


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FRAME = pd.DataFrame({"user": ["u1", "u2", "u1"], "y": [1, 0, 1]}, index=[5, 2, 9])
INDEXED = {
    "csv": (FRAME.to_csv(), "column1"),
    "csv read and saved again": (FRAME.to_csv(index_label="Unnamed: 0"), "Unnamed: 0"),
    "write.table of some rows": ('"user","y"\n"5","u1",1\n"2","u2",0\n"9","u1",1\n', "column1"),
    "write.table": ('"user" "y"\n"a" "u1" 1\n"b" "u2" 0\n"c" "u1" 1\n', "column1"),
    "parquet": (FRAME.to_parquet(), "__index_level_0__"),
}


@pytest.mark.parametrize("way", INDEXED)
def test_an_unnamed_index_is_marked_and_stays_readable(log, way):
    content, index = INDEXED[way]
    source = opened(write(log / "a", content), ["user", "y"])
    found = columns(source)
    assert source.index_columns == {index}
    assert found["user"] == ["u1", "u2", "u1"]
    assert list(map(str, found["y"])) == ["1", "0", "1"]
    assert list(map(str, found[index])) in (["5", "2", "9"], ["a", "b", "c"])


def test_only_some_files_may_have_an_index(log):
    write(log / "a", FRAME.to_parquet())
    write(log / "b", FRAME.to_parquet(index=False))
    write(log / "c", FRAME.to_csv())
    assert columns(opened(log))["user"] == ["u1", "u2", "u1"] * 3
    assert list(opened(log).all_names()) == ["user", "y", "__index_level_0__"]


@pytest.mark.parametrize("index", [pd.RangeIndex(3, 9, 2), pd.Index([3, 5, 7])])
def test_a_named_index_is_a_column(log, index):
    frame = FRAME.set_axis(index.rename("item"))
    stored = opened(write(log / "a", frame.to_parquet()))
    frames = (Source.of_frame(it, Reading()) for it in (frame, pa.Table.from_pandas(frame)))
    for source in (stored, *frames):
        assert columns(source)["item"] == columns(source, ["item"])["item"] == [3, 5, 7]
        assert not source.index_columns


@pytest.mark.parametrize("body", ["u1,1,x\nu2,0,x\n", "7,1,x\n7,0,x\n", "7,1,x\n"])
def test_a_cell_too_many_is_not_taken_for_a_row_name(log, body):
    with pytest.raises(UserError, match="line 2, column 3: the row has 3 cells"):
        columns(opened(write(log / "a", "user,y\n" + body), ["y"]))


@pytest.mark.parametrize(("names", "in_doubt"), [("123", False), ("012", False), ("529", True)])
def test_row_names_that_could_be_ids_are_pointed_out(log, names, in_doubt):
    source = opened(write(log / "a", "user,y\n" + "".join(f'"{n}",u,1\n' for n in names)), ["y"])
    assert columns(source)["user"] == ["u"] * 3
    assert ["row name" in warning for warning in source.warnings] == [True] * in_doubt


@pytest.mark.parametrize("block", [4, 2**20])
@pytest.mark.parametrize(
    ("text", "passed"),
    [
        ("a,b\n1,2\n,\n3,4\n", [3]),
        ('a,b\n"",""\n1,2\n\n3,4\n , \n\n', [2, 6]),
        ("a\tb\n1\t2\n\t\n", [3]),
        (",\n1,2\n3,4\n", [1]),
        ("a\n\n1\n\n\n2\n\n\n", [2, 4, 5]),
        ('a\n1\n""\n', [3]),
        ('a\n"1\n\n2"\n3\n\n', []),
    ],
)
def test_empty_rows_are_named(log, monkeypatch, block, text, passed):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    source = opened(write(log / "f", text), ["a"])
    for _ in range(2):
        columns(source)
        assert source.warnings == [
            f"{log / 'f'}, line {n} holds only empty cells and was passed over." for n in passed
        ]


def test_many_empty_rows_are_counted(log):
    source = opened(write(log / "f", "a,b\n" + "1,2\n,\n" * 40))
    assert len(columns(source)["a"]) == 40
    assert len(source.warnings) == 5
    assert source.warnings[-1].endswith("In all there are 40 empty rows.")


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


def test_a_key_may_be_in_any_of_the_files(log, tmp_path):
    write(log / "a", jsonl({"y": 1, "early": "p"}))
    write(log / "b", jsonl({"y": 0, "late": "q"}))
    source = opened(log)
    assert columns(source) == {"y": ["1", "0"], "early": ["p", None], "late": [None, "q"]}
    assert source.warnings[0] == f"{log / 'a'} has no 'late', so its rows get missing values."
    test = write(tmp_path / "test", jsonl({"y": 1}, {"y": 0}))
    assert prepared(log, test_path=test, ids=("early", "late")).rows("test") == 2


def test_sparse_keys_come_in_chunks_of_few_cells(log, monkeypatch):
    monkeypatch.setattr(reader, "MOST_CELLS", 1000)
    rows = [{f"k{i % 250}": str(i), f"k{i * 7 % 250}": "x"} for i in range(301)]
    source = opened(write(log / "a", jsonl(*rows)))
    assert columns(source) == {name: [row.get(name) for row in rows] for name in source.names}
    chunks = list(source.chunks(source.names, Malformed()))
    assert max(map(len, chunks)) == 4
    places = [chunk.locate(i) for chunk in chunks for i in range(len(chunk))]
    assert places == [f"{log / 'a'}, line {line}" for line in range(1, 302)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("1 0:3:1 1:17:0.5\n0 0:4:1\n", "libFFM"),
        ("0:3:1\t1:17:1\n", "libFFM"),
        ("3 qid:1 1:0.5 2:1\n", "SVMlight"),
        ("1 |user u1 |item i2\n-1 |user u2\n", "Vowpal Wabbit"),
        ("0 | price:.23 sqft:.25\n1 2 'second | price:.18\n", "Vowpal Wabbit"),
        ("1 'row1|f a b\n", "Vowpal Wabbit"),
        ("|user u1 |item i2\n", "Vowpal Wabbit"),
        ("1 | a b c\n", "Vowpal Wabbit"),
        ('#May\n\n{"y": 1}\n', "line 1.*JSON Lines, which allows no comment"),
        ('/* May\n   2024 */\n{"y": 1}\n', "line 1.*JSON Lines, which allows no comment"),
        ('~~~json\n{"y": 1}\n~~~\n', "line 1.*JSON Lines, which allows no Markdown fence"),
        ("```csv\na,y\np,1\nq,0\n```\n", "line 5: a Markdown fence"),
        ('{"y": 1}\n// the end\n', "line 2.*JSON Lines, which allows no comment"),
    ],
)
def test_other_formats_are_named(log, text, name):
    with pytest.raises(UserError, match=name):
        columns(opened(write(log / "a", text)))


@pytest.mark.parametrize(
    "line", ["1|Toy Story|x", "1 | u1 | Toy Story", "1 a|b|c", "1\t12:30:45", "1 09:30:00 10:15:05"]
)
def test_tables_that_resemble_them_are_read(log, line):
    assert opened(write(log / "a", f"{line}\n" * 3)).has_delimited_text


def test_later_rows_of_a_list_may_bring_keys():
    source = Source.of_frame([{"a": "p"}, {"a": 7, "b": "q"}], Reading())
    assert columns(source) == {"a": ["p", "7"], "b": [None, "q"]}


def test_a_mapping_is_no_column():
    with pytest.raises(UserError, match="is one value, not a column"):
        columns(Source.of_frame({"user": {0: "u1"}}, Reading()))


def test_a_file_name_need_not_be_text(log):
    write(log / os.fsdecode(b"caf\xe9.csv"), "a,y\np,1\n")
    write(log / os.fsdecode(b"caf\xe9.pq"), FRAME.to_parquet())
    assert columns(opened(log), ["y"])["y"] == ["1", 1, 0, 1]


def test_small_files_share_chunks_and_keep_their_lines(log, monkeypatch):
    monkeypatch.setattr(source_module, "CHUNK_ROWS", 8)
    for i in range(10):
        write(log / f"part{i}", f"a,b\n{i},x\n\n{i},y\n" if i % 2 else f"b,a\nx,{i}\n\ny,{i}\n")
    source = opened(log)
    chunks = list(source.chunks(["a", "b"], Malformed()))
    assert list(map(len, chunks)) == [8, 8, 4]
    assert columns(source) == {"a": [str(i // 2) for i in range(20)], "b": list("xy") * 10}
    places = [chunk.locate(i) for chunk in chunks for i in range(len(chunk))]
    assert places == [f"{log}/part{i}, line {line}" for i in range(10) for line in (2, 4)]


@pytest.mark.parametrize(
    ("kind", "one", "other", "right"),
    [
        ("number", ["0.5", "1,250"], ["0,5", "1.250"], [0.5, 1250]),
        ("time", ["13/01/1970", "02/01/1970"], ["01/13/1970", "01/02/1970"], [12 * DAY, DAY]),
    ],
)
def test_small_files_keep_their_own_format(log, kind, one, other, right):
    for i in range(20):
        write(log / f"part{i}", "a;y\n" + "".join(f"{c};1\n" for c in (other if i == 9 else one)))
    schema = prepared(write(log.parent / "ids.csv", "a,y\np,0\nq,1\n")).encoder.transforms.schema
    field = Field(kind, "a")
    found = Parser(replace(schema, formats={}), [field]).read(opened(log), Malformed())
    parsed = [fields[field].to_pylist() for fields, _ in found]
    assert [value for some in parsed for value in some] == right * 20
    assert len(parsed) < 10


def test_categories_of_many_files_are_joined(log):
    names = [[f"c{i}_{j}" for j in range(100)] for i in range(3)]
    for i, some in enumerate(names):
        cells = pd.Categorical(some, ordered=True)
        pd.DataFrame({"c": cells, "y": [0, 1] * 50}).to_parquet(log / f"part{i}")
    expected = {"c": [name for some in names for name in some]}
    assert columns(opened(log), ["c"]) == expected
    table = pa.concat_tables(parquet.read_table(log / f"part{i}") for i in range(3))
    assert columns(Source.of_frame(table, Reading()), ["c"]) == expected


def test_json_lines_under_prose_are_named(log):
    source = opened(write(log / "a", "The rows:\n```json\n" + jsonl({"y": 1}) + "```\n"))
    with pytest.raises(UserError, match=r"line 1, .* JSON Lines, which allows no plain text"):
        columns(source)


def test_small_files_are_prepared_and_scored_together(log, monkeypatch):
    for n in range(30):
        write(log / f"{n}.csv", f"a,y\np{n % 3},{n % 2}\n")
    sizes, parse = [], Parser.parse
    monkeypatch.setattr(Parser, "parse", lambda *its: sizes.append(len(its[1])) or parse(*its))
    data = prepared(log)
    assert contents(data)["a"] == encoded(data.encoder, log)["a"] == ["p0", "p1", "p2"] * 10
    assert sizes == [30, 30]


def test_a_key_that_training_sometimes_lacked_may_be_absent_later(tmp_path, capsys):
    def lines(name, keys):
        rows = (
            {"u": f"u{n % 3}", keys[n % len(keys)]: "ab"[n % 3 % 2], "y": n % 2} for n in range(60)
        )
        return write(tmp_path / name, "".join(json.dumps(row) + "\n" for row in rows))

    first = prepared(lines("monday.jsonl", ["k0", "k1"])).encoder
    tuesday = lines("tuesday.jsonl", ["k0"])
    assert encoded(first, tuesday)["k1"] == [""] * 60 and "no 'k1'" in capsys.readouterr().err
    assert contents(prepared(tuesday, previous=first))["k1"] == [""] * 60
    inputs = RequestParser(first).inputs
    assert [name for name in inputs if inputs[name].required] == ["u"]
    with pytest.raises(UserError, match="no column 'u'"):
        encoded(first, [{"k0": "a"}])


def test_a_side_table_may_repeat_a_row_that_holds_nan(tmp_path):
    side = write(tmp_path / "side.parquet", {"a": ["p", "p", "q"], "x": [math.nan, math.nan, 1.0]})
    path = write(tmp_path / "log.csv", {"a": ["p", "q"], "y": [0, 1]})
    data = prepared(path, joins=(Join(side, "a"),), numbers=("x",))
    assert contents(data)["x:missing"] == [1, 0]


def test_a_header_that_may_have_lost_a_name_is_refused(log):
    body = "5,u,1\n2,u,0\n9,u,1\n"
    with pytest.raises(UserError, match=r"one name fewer .* Add the missing name"):
        opened(write(log / "a", "user,y\n" + body), ["y"])
    assert columns(opened(write(log / "a", ",user,y\n" + body), ["y"]))["y"] == ["1", "0", "1"]


def test_periods_and_intervals_are_read_as_they_print(log):
    frame = pd.DataFrame({"month": pd.PeriodIndex(["2024-03", None, "2023-12"], freq="M")})
    expected = {"month": ["2024-03", None, "2023-12"]}
    assert columns(opened(write(log / "a", frame.to_parquet()))) == expected
    frame["band"] = pd.cut([20, 30, 200], [0, 25, 40])
    frame["span"] = frame["band"].astype(pd.IntervalDtype("float64"))
    expected |= {
        "band": ["(0, 25]", "(25, 40]", None],
        "span": ["(0.0, 25.0]", "(25.0, 40.0]", None],
    }
    assert columns(Source.of_frame(frame, Reading())) == expected
    assert columns(opened(stored_frame(frame))) == expected


def test_a_dict_of_polars_series_is_read_as_their_frame():
    cells = {"tags": [["a", "b"], [], None], "n": [1, None, 3], "user": ["u", "v", None]}
    series = pytest.importorskip("polars").DataFrame(cells).to_dict()
    assert columns(Source.of_frame(series, Reading())) == cells


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary("int8", "string")])
def test_long_text_comes_in_chunks_that_arrow_can_hold(log, monkeypatch, kind):
    monkeypatch.setattr(chunk_module, "_COLUMN_BYTES", 5000)
    cells = ["a"] * 50 + ["b" * 1000] * 50
    source = opened(write(log / "a.parquet", {"text": pa.array(cells, kind)}))
    chunks = list(source.chunks(["text"], Malformed()))
    assert max(chunk.column("text").nbytes for chunk in chunks) < 5500
    assert chunks[-1].locate(len(chunks[-1]) - 1).endswith("row 100")
    assert columns(source) == {"text": cells}


def test_a_batch_that_overflows_is_read_again_in_smaller_ones(log, monkeypatch):
    real = parquet.ParquetFile.iter_batches

    def overflowing(file, size, *others, **options):
        for place, batch in enumerate(real(file, size, *others, **options)):
            if place == 2 and size == 50:
                raise pa.ArrowInvalid("offset overflow while concatenating arrays")
            yield batch

    monkeypatch.setattr(typed, "CHUNK_ROWS", 50)
    monkeypatch.setattr(parquet.ParquetFile, "iter_batches", overflowing)
    cells = {"words": [[str(n)] for n in range(200)]}
    assert columns(opened(write(log / "a.parquet", cells))) == cells


@pytest.mark.parametrize("block", [4, 2**20])
@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n\n,\n3,4\n\n", "a\n1\n\n\n3\n\n"])
def test_empty_rows_can_keep_their_places(log, monkeypatch, text, block):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    source = opened(write(log / "a", text), ["a"])
    chunks = source.chunks(["a"], Malformed(keeps_empty=True))
    assert [it for chunk in chunks for it in chunk.column("a").to_pylist()] == [
        "1",
        None,
        None,
        "3",
    ]
    assert not source.warnings


def test_an_empty_row_is_scored_in_its_place(log):
    data = prepared(write(log / "a", "user,item,y\nu1,i1,1\nu2,i2,0\n"))
    found = encoded(data.encoder, write(log / "b", "user,item\nu1,i1\n,\nu2,i2\n"))
    assert found["user"] == ["u1", None, "u2"]
