"""A text file's encoding is found, or given, or named as the fault."""

from pathlib import Path

import pytest

from recsys.data.cells.chunk import Malformed
from recsys.data.readers import lines
from recsys.data.readers.files import Listing
from recsys.data.readers.source import Source
from recsys.data.schema_inference.inspection import inspect_file
from recsys.data.settings import DataSettings, Reading
from recsys.errors import UserError
from tests.data.readers.reading import BODY, CLEAN, read
from tests.support.logs import contents, prepared, write

pytestmark = pytest.mark.quick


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


def test_a_byte_order_mark_decides_whatever_follows(tmp_path):
    write(tmp_path / "log", ("用" * 3000 + "\na\n").encode("utf-16"))
    assert Source.of_files(Listing([tmp_path / "log"]), Reading(header=True)).names == ["用" * 3000]
    write(tmp_path / "log", "y\na\n\ud800b\n".encode("utf-16", "surrogatepass"))
    with pytest.raises(UserError, match="is not UTF-16"):
        read(tmp_path / "log")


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
