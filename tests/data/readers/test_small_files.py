"""Small files are read together, and each keeps its own lines and format."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from recsys.data.cells.chunk import Malformed
from recsys.data.cells.times import DAY
from recsys.data.encoder.parsing import Parser
from recsys.data.field import Field
from recsys.data.readers import source as source_module
from recsys.data.readers.source import Source
from recsys.data.settings import Reading
from tests.data.readers.reading import columns, opened
from tests.support.logs import contents, encoded, prepared, write

pytestmark = pytest.mark.quick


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


def test_small_files_are_prepared_and_scored_together(log, monkeypatch):
    for n in range(30):
        write(log / f"{n}.csv", f"a,y\np{n % 3},{n % 2}\n")
    sizes, parse = [], Parser.parse
    monkeypatch.setattr(Parser, "parse", lambda *its: sizes.append(len(its[1])) or parse(*its))
    data = prepared(log)
    assert contents(data)["a"] == encoded(data.encoder, log)["a"] == ["p0", "p1", "p2"] * 10
    assert sizes == [30, 30]
