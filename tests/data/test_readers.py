"""Files as people save them give the rows of the clean file, or name what is wrong."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recsys.data.cells.chunk import MAX_COLUMNS, MAX_LINE_BYTES, Malformed
from recsys.data.readers import lines
from recsys.data.readers.files import Listing
from recsys.data.readers.source import Source
from recsys.data.schema_inference.inspection import inspect_file
from recsys.data.settings import DataSettings, Reading
from recsys.errors import UserError
from tests.data.helpers import contents, prepared, write

NAMES = ["user", "title", "price", "y"]
ROWS = [["007", "café", "1.5", "1"], ["8", "tea", None, "0"], ["9", "jam", "-3", "1"]]
CLEAN = "user,title,price,y\n007,café,1.5,1\n8,tea,,0\n9,jam,-3,1\n"
MARKED = CLEAN.encode("utf-8-sig")
BODY = CLEAN.partition("\n")[2]
reuses_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(path, names=NAMES, malformed=None, known=("y",), trim=True, **reading):
    paths = path if isinstance(path, list) else [path]
    source = Source.of_files(Listing(paths), Reading(**reading), known)
    rows = []
    for chunk in source.chunks(names, malformed or Malformed()):
        rows += zip(*(chunk.column(name).to_pylist() for name in names), strict=True)
    return [[(c.strip() or None) if c and trim else c for c in row] for row in rows]


def quoted(text, delimiter=","):
    rows = (line.split(",") for line in text.splitlines())
    return "".join(delimiter.join(f'"{cell}"' for cell in row) + "\n" for row in rows)


SAVED = {
    **{repr(mark): CLEAN.replace(",", mark) for mark in ("\t", ";", "|", "::", ", ", "\x01")},
    "quoted": quoted(CLEAN),
    "quoted after a space": quoted(CLEAN, ", "),
    "quoted with ::": quoted(CLEAN, "::"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN[:-1],
    "ctrl-z": CLEAN + "\x1a",
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "latin-1")},
    **{name: CLEAN.encode(name) for name in ("utf-16-le", "utf-32", "cp1252")},
    "utf-16 in gzip": gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-16")),
    "cp1252 in gzip": gzip.compress(CLEAN.encode("cp1252")),
    "titles": "Click report, May\nexported 2024-05-01\n\n" + CLEAN,
    "padded titles": "Click report,,,\n,,,\n" + CLEAN,
    "files joined end to end": CLEAN.replace("\n8", "\n\ufeffuser,title,price,y\n8"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n" + CLEAN.replace("\n8", "\n\n,,,\n  \n8") + "\n\n",
    "empty cells only": CLEAN + ",,,\n",
    "header case": " User , TITLE,Price ,Y\n" + BODY,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": "user,title,price,y\n" + BODY.replace("\n", ",\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN[:25].encode()) + gzip.compress(CLEAN[25:].encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "json lines": "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("known", [("y",), ()])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, way, known):
    write(tmp_path / "log", SAVED[way])
    assert read(tmp_path / "log", known=known) == ROWS


@pytest.mark.parametrize("start", ["", "|1x3 junk\n", "user,title,price,y\n", "a,b,c,d\n"])
def test_given_names_serve_with_or_without_a_header(tmp_path, start):
    write(tmp_path / "log", start + BODY)
    assert read(tmp_path / "log", columns=tuple(NAMES)) == ROWS


def test_columns_with_no_header_are_numbered(tmp_path):
    write(tmp_path / "log", BODY)
    assert read(tmp_path / "log", [f"column{i}" for i in (1, 2, 3, 4)]) == ROWS


@pytest.mark.parametrize("columns", [tuple(NAMES), ()])
def test_a_value_that_spells_a_column_name_is_no_header(tmp_path, columns):
    write(tmp_path / "log", BODY + "10,Title,2,0\n")
    names = columns or ["column1"]
    assert len(read(tmp_path / "log", names, known=("title",), columns=columns)) == 4


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ("a,x|y|z|w,1", ["a", "x|y|z|w", "1"]),
        ("a,x;y,1", ["a", "x;y", "1"]),
        ("1;1,5;2,5", ["1", "1,5", "2,5"]),
        ("a\tx,1,2,3\tb", ["a", "x,1,2,3", "b"]),
    ],
)
def test_the_delimiter_is_told_from_marks_inside_cells(tmp_path, line, cells):
    write(tmp_path / "log", f"{line}\n" * 3)
    assert read(tmp_path / "log", ["column1", "column2", "column3"], known=()) == [cells] * 3


def test_a_title_may_hold_a_number(tmp_path):
    write(tmp_path / "log", "Report,2024,Q1\n" + CLEAN)
    assert read(tmp_path / "log") == ROWS


def test_files_may_order_their_columns_differently(tmp_path):
    write(tmp_path / "a.csv", CLEAN)
    write(tmp_path / "b.tsv", "Y\tprice\ttitle\tuser\n0\t2\tegg\t10\n")
    write(tmp_path / "empty.csv", "")
    files = sorted(tmp_path.iterdir())
    assert read(files) == [*ROWS, ["10", "egg", "2", "0"]]


def test_quotes_inside_unquoted_cells_are_text(tmp_path):
    write(tmp_path / "log", 'title\ty\n"Weird Al" live\t1\n12" single\t0\n"open\t1\n')
    titles = read(tmp_path / "log", ["title"])
    assert titles == [['"Weird Al" live'], ['12" single'], ['"open']]


def test_json_numbers_stay_exact_and_keys_may_come_late(tmp_path):
    write(tmp_path / "log", '{"id": 18446744073709551615}\n{"id": 1, "a": {"b": [1, "x"]}}\n')
    rows = read(tmp_path / "log", ["id", "a.b"], trim=False)
    assert rows == [["18446744073709551615", None], ["1", ["1", "x"]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("title", ["é", "ÀÉÎÕÜ", "€“—”", "é$$%%", "charset=latin-1 é"])
@pytest.mark.parametrize("rows", [1, 500])
def test_text_that_is_no_prose_keeps_its_characters(tmp_path, encoding, title, rows):
    write(tmp_path / "log", ("y\n" + f"{title}\n" * rows).encode(encoding))
    assert read(tmp_path / "log", ["y"]) == [[title]] * rows


RUSSIAN = "Вчера вечером мы долго гуляли по старому городу и обсуждали новые книги"
JAPANESE = "昨日の夜、私たちは古い町を長い間歩いて、新しい本について話しました"


@pytest.mark.parametrize(("text", "encoding"), [(RUSSIAN, "cp1251"), (JAPANESE, "cp932")])
def test_a_guessed_encoding_is_named(tmp_path, monkeypatch, text, encoding):
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 2**12)
    rows = "".join(f"{text}{n % 7},{n % 2}\n" for n in range(200))
    path = write(tmp_path / "log", f"title,y\n{rows}".encode(encoding))
    data = prepared(path)
    assert contents(data)["title"][8] == f"{text}1"
    for words in (data.describe(), inspect_file(DataSettings(path), progress=False).text):
        assert f"a header, decoded as {encoding}" in words
        assert "set data.encoding" in words


@pytest.mark.parametrize("plain_rows", [0, 20_000])
@pytest.mark.parametrize(
    ("titles", "encoding"),
    [
        (["crème brûlée", "thé"], "cp1252"),
        (["São Paulo", "España"], "cp1252"),
        (["Kraków", "książka", "Wrocław"], "cp1250"),
        (["Москва", "книга"], "cp1251"),
        (["新しい本①", "ラーメン"], "cp932"),
    ],
)
def test_a_few_words_tell_the_code_page(tmp_path, titles, encoding, plain_rows):
    titles = titles + ["tea"] * plain_rows
    write(tmp_path / "log", ("title,y\n" + "".join(f"{it},1\n" for it in titles)).encode(encoding))
    assert read(tmp_path / "log", ["title"]) == [[it] for it in titles]


@pytest.mark.parametrize("title", ["é", "ÀÉÎÕÜ", "€“—”", "crème", "São Paulo"])
def test_the_setting_overrules_the_guess(tmp_path, title):
    path = write(tmp_path / "log", f"t,y\n{title},1\nb,0\n".encode("cp1252"))
    data = prepared(path, encoding="cp1252")
    assert contents(data)["t"] == [title, "b"]
    assert "data.encoding" not in data.describe()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    text = "title,y\n" + ("x" * 1023 + ",0\n") * 16_353 + f"{RUSSIAN},1\n" * 200
    source = Source.of_files(
        Listing([Path(write(tmp_path / "log", text.encode(encoding)))]), Reading()
    )
    *_, last = source.chunks(["title"], Malformed())
    assert last.column("title")[-1].as_py() == RUSSIAN
    assert ["read as cp1251" in it for it in source.warnings] == [True] * (encoding == "cp1251")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_sample_may_end_inside_a_character(tmp_path, monkeypatch, encoding, shift):
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 8192)
    titles = ["\ufffd" + "x" * shift, "😀" * 5000]
    write(tmp_path / "log", "\n".join(["y", *titles]).encode(encoding))
    assert read(tmp_path / "log", ["y"]) == [[title] for title in titles]


def test_a_late_byte_in_another_encoding_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 64)
    write(tmp_path / "log", (CLEAN + BODY * 9).encode() + b"1,\xe9,2,1\n")
    with pytest.raises(UserError, match="line 32: byte 0xe9 is not UTF-8"):
        read(tmp_path / "log")


@pytest.mark.parametrize("saved", ["cp1251", "utf-8-sig", "utf-16"])
def test_a_given_encoding_yields_only_to_a_mark(tmp_path, saved):
    write(tmp_path / "log", "y\nщи\n".encode(saved))
    assert read(tmp_path / "log", ["y"], encoding="cp1251") == [["щи"]]


@pytest.mark.parametrize(
    "number", ["1" * 40, "-0", "1.10", "1e5", "1.23457E+18", "9007199254740993.0", "NaN"]
)
def test_json_numbers_keep_their_spelling(tmp_path, number):
    write(tmp_path / "log", f'{{"a": {number}, "b": [{number},{number} ]}}\n')
    assert read(tmp_path / "log", ["a", "b"], trim=False) == [[number, [number, number]]]


def test_json_booleans_keep_their_spelling(tmp_path):
    write(tmp_path / "log", '{"a": true, "b": [false, 1]}\n')
    assert read(tmp_path / "log", ["a", "b"], trim=False) == [["true", ["false", "1"]]]


def test_json_lines_that_are_valid_only_together_are_malformed(tmp_path):
    write(tmp_path / "log", '{"y": 1}\n{"y": [1\n2]}\n{"y": 2},null,{"y": 3}\n')
    assert read(tmp_path / "log", ["y"], malformed := Malformed(skip=True)) == [["1"]]
    assert malformed.count == 3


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


def test_libfm(tmp_path):
    write(tmp_path / "log", "1 3:1 10:0.5\n-1 4:2e0 # note\n1\n")
    rows = read(tmp_path / "log", ["label", "features", "values"], trim=False)
    assert rows == [["1", ["3", "10"], ["1", "0.5"]], ["-1", ["4"], ["2e0"]], ["1", [], []]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,a\n", r"line 5, column 'price': the row has 2 cells, not 4"),
        (CLEAN + "1,a,b,2,1\n", r"line 5, column 5: the row has 5 cells"),
        (CLEAN + '1,"two\nlines",2,1\n\n1,a\n', r"line 8, column 'price'"),
        (CLEAN + '1,"open,2,1\n2,b,3,0\n3,"c",3,0\n', r"line 5, column 'title': a quote opens"),
        (CLEAN + '1,"open,2,1\n', r"line 5, column 'title': a quote opens"),
        (MARKED + b"1,\xe9,2,1\n", r"line 5: byte 0xe9 is not UTF-8"),
        (MARKED.replace(b"007", b"\xe9"), "line 2: byte 0xe9 is not UTF-8"),
        (MARKED.replace(b"\n", b"\r") + b"1,\xe9,2,1\r", "line 5: byte 0xe9 is not UTF-8"),
        (MARKED + b"1,\x81,2,1\n", "not UTF-8. Mend the file, or set data.enc"),
        (CLEAN.encode("utf-16") + b"1", "line 5: byte 0x31 is not UTF-16"),
        (CLEAN.encode() + b"\x001,a,2,1\n", "line 5: a NUL byte"),
        (gzip.compress(CLEAN.encode())[:-9], "can't be read"),
        (b"PK\x03\x04....", "zip archive or an Excel workbook"),
        (b"PAR1 and no more", "not a whole Parquet file"),
        (b"\x7fELF\x02\x00\x00\x01\x00\x00", "NUL byte"),
        ("", "is empty"),
        ('[{"y": 1}]', "JSON array"),
        ('{"user":1,"title":1,"price":1,"y":1}\n{"y": }\n', "line 2, column 7: not valid JSON"),
        ('{"user":1,"title":1,"price":1,"y":1}\n{"y": "\\ud800"}\n', "line 2.*surrogate"),
        ('# May\n{"user":1,"title":1,"price":1,"y":1}\n', "line 1, column 1: not valid JSON"),
        ('```json\n{"user":1,"title":1,"price":1,"y":1}\n', "line 1, column 1: not valid JSON"),
        ("y,y\n1,2\n", "two columns named 'y'"),
        ("usr,title,price,y\n" + BODY, "no column 'user'. Did you mean 'usr'"),
    ],
    ids=lambda value: None if len(value) < 40 and isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    write(tmp_path / "log", content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path / "log")
    assert str(tmp_path / "log") in str(error.value)


def test_limits(tmp_path):
    write(tmp_path / "long", CLEAN + "x" * (MAX_LINE_BYTES + 1))
    with pytest.raises(UserError, match="line 5: longer than the limit of 16 MiB"):
        read(tmp_path / "long")
    write(tmp_path / "wide", ",".join(f"c{i}" for i in range(MAX_COLUMNS + 1)) + "\n")
    with pytest.raises(UserError, match="10,001 columns; the limit is 10,000"):
        read(tmp_path / "wide")


def test_skipping_counts_and_keeps_the_rest(tmp_path):
    write(tmp_path / "log", CLEAN.replace("\n8", '\n1,2\n1,"open,2,1\n8'))
    malformed = Malformed(skip=True)
    assert read(tmp_path / "log", malformed=malformed) == ROWS
    assert malformed.count == 2
    assert "line 3" in malformed.example


cells = st.text(st.sampled_from("ab1 ,;|:\t\"\n'\\é中"), max_size=6)
tables = st.lists(st.tuples(cells, cells, st.sampled_from("01")), min_size=1, max_size=12)


@settings(reuses_files, max_examples=200)
@given(
    rows=tables,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    block=st.sampled_from([7, 30, 2**20]),
)
def test_round_trip_of_delimited_text(
    tmp_path, rows, delimiter, quoting, line_end, encoding, block
):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    writer.writerows([("a", "b", "y"), *rows])
    write(tmp_path / "log", stream.getvalue().encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", block)
        found = read(tmp_path / "log", ["a", "b", "y"], trim=False)
    assert found == [[cell or None for cell in row] for row in rows]


@reuses_files
@given(rows=st.lists(st.tuples(st.text(), st.lists(st.text(), min_size=1)), min_size=1))
def test_round_trip_of_json_lines_and_parquet(tmp_path, rows):
    objects = [json.dumps({"a": a, "b": b}, ensure_ascii=False) + "\n" for a, b in rows]
    write(tmp_path / "log.jsonl", "".join(objects))
    write(tmp_path / "log.parquet", {"a": [a for a, _ in rows], "b": [b for _, b in rows]})
    for name in ("log.jsonl", "log.parquet"):
        assert read(tmp_path / name, ["a", "b"], trim=False) == [list(row) for row in rows]


SALES = "shop,price,y\n" + "".join(f"s{n % 5},{n}.5,{n % 2}\n" for n in range(20))


@pytest.mark.parametrize("block", [200, 2**20])
@pytest.mark.parametrize(
    "last", ["Total,200,10\n", '"Grand Total:",200.0,', "Summe,,10\n,,\n\n", ",200,\n"]
)
def test_a_row_of_totals_is_malformed(tmp_path, monkeypatch, last, block):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    write(tmp_path / "log", SALES + last)
    with pytest.raises(UserError, match="line 22 holds the totals"):
        read(tmp_path / "log", ["shop"])
    assert len(contents(prepared(tmp_path / "log", skip_malformed=True))["y"]) == 20


def test_the_total_of_a_long_file_is_found(tmp_path):
    write(tmp_path / "log", "shop;price;y\n" + "shop;1,5;1\n" * 50_000 + "Total;75.000,00;\n")
    with pytest.raises(UserError, match="line 50002 holds the totals"):
        read(tmp_path / "log", ["shop"])


@pytest.mark.parametrize("last", ["Total,25.5,1", "Total Recall,200,1", ",900,1", "s1,200,1"])
def test_a_last_row_that_only_looks_like_totals_is_read(tmp_path, last):
    write(tmp_path / "log", f"{SALES}{last}\n")
    assert len(read(tmp_path / "log", ["shop"])) == 21


def test_a_byte_order_mark_decides_whatever_follows(tmp_path):
    write(tmp_path / "log", ("用" * 3000 + "\na\n").encode("utf-16"))
    assert Source.of_files(Listing([tmp_path / "log"]), Reading(header=True)).names == ["用" * 3000]
    write(tmp_path / "log", "y\na\n\ud800b\n".encode("utf-16", "surrogatepass"))
    with pytest.raises(UserError, match="is not UTF-16"):
        read(tmp_path / "log")


def test_of_a_repeated_key_the_last_counts_however_it_is_spaced(tmp_path):
    write(tmp_path / "log", '{"a":1,"a" :2}\n')
    assert read(tmp_path / "log", ["a"]) == [["2"]]
