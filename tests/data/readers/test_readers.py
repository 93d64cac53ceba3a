"""Files as people save them give the rows of the clean file, or name what is wrong."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recsys.data.cells.chunk import MAX_COLUMNS, MAX_LINE_BYTES, Malformed
from recsys.data.readers import lines
from recsys.errors import UserError
from tests.data.readers.reading import BODY, CLEAN, MARKED, NAMES, ROWS, read
from tests.support.logs import contents, prepared, write

pytestmark = pytest.mark.quick
reuses_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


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
