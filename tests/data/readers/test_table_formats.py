"""A Delta table is read through its log, and its kin are refused."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from recsys.data import DataSettings, Join
from recsys.data.readers.files import find_files
from recsys.data.stream.fitting import fit_to_first_rows
from recsys.errors import UserError
from tests.support.logs import contents, prepared, write

pytestmark = pytest.mark.quick
deltalake = pytest.importorskip("deltalake")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(users, mode="overwrite", more=None, path="lake/log", **options):
    table = pa.table({"user": list(users), "y": [n % 2 for n in range(len(users))], **(more or {})})
    deltalake.write_deltalake(path, table, mode=mode, **options)


def cells(path="lake/log", column="user", **settings):
    found = contents(prepared(path, ids=tuple({"user", column}), **settings))
    return dict(sorted(zip(found["user"], found[column], strict=True)))


def commit(*actions):
    version = len(list(Path("lake/log/_delta_log").glob("*.json")))
    lines = "".join(json.dumps(action) + "\n" for action in actions)
    Path(f"lake/log/_delta_log/{version:020}.json").write_text(lines)


@pytest.mark.parametrize("path", ["lake/log", "lake", "lake/*", "lake/log/*.parquet"])
def test_only_the_latest_version_is_read(path):
    store("abcd")
    assert "".join(cells(path)) == "abcd"
    store("efgh")
    deltalake.DeltaTable("lake/log").delete("user = 'g'")
    assert "".join(cells(path)) == "efh"
    deltalake.DeltaTable("lake/log").restore(0)
    assert "".join(cells(path)) == "abcd"


def test_partition_values_come_through():
    towns = ["New York", "a/b%20", None, "Köln", "Köln"]
    store("vwxyz", more={"town": towns}, partition_by=["town"])
    store("abcde", more={"town": towns}, partition_by=["town"])
    assert cells(column="town") == dict(zip("abcde", [it or "" for it in towns], strict=True))
    assert cells("lake/log/town=K%C3%B6ln", "town") == {"d": "Köln", "e": "Köln"}


def test_a_column_that_was_added_is_missing_in_older_files():
    store("ab")
    store("cd", "append", {"town": ["x", "z"]}, schema_mode="merge")
    assert cells(column="town") == {"a": "", "b": "", "c": "x", "d": "z"}
    log = write(Path("log.csv"), {"user": "ad", "clicked": [0, 1]})
    joined = cells(log, "town", label="clicked", joins=(Join("lake/log", "user"),))
    assert joined == {"a": "", "d": "z"}


def test_deletion_vectors_are_refused_once_there_is_one():
    store("abcd", configuration={"delta.enableDeletionVectors": "true"})
    assert "".join(cells()) == "abcd"
    lines = Path(f"lake/log/_delta_log/{0:020}.json").read_text().splitlines()
    (added,) = (it["add"] for it in map(json.loads, lines) if "add" in it)
    # A bitmap of the row numbers 0 and 1, in Z85.
    bitmap = "^Bg9^0rr910000000000iXQKl0rr91000315c8Xg00031"
    vector = {"storageType": "i", "pathOrInlineDv": bitmap, "sizeInBytes": 36, "cardinality": 2}
    removed = {"path": added["path"], "dataChange": True}
    commit({"remove": removed}, {"add": added | {"deletionVector": vector}})
    with pytest.raises(UserError, match="uses deletion vectors"):
        cells()


def test_column_mapping_is_refused():
    store("abcd", configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(UserError, match="uses column mapping"):
        cells()


def test_a_lost_file_and_a_damaged_log_are_refused():
    store("ab")
    store("cd", "append")
    next(Path("lake/log").glob("*.parquet")).unlink()
    with pytest.raises(UserError, match=r"lists .*parquet, which is not there"):
        cells()
    Path(f"lake/log/_delta_log/{2:020}.json").write_text("{")
    with pytest.raises(UserError, match=r"log of the Delta table .* can't be read"):
        cells()


def test_the_missing_package_is_named(monkeypatch):
    store("ab")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"pip install 'recsys\[delta\]'"):
        cells()


def test_a_stream_is_refused():
    store("ab")
    with pytest.raises(UserError, match="would train on rows twice"):
        fit_to_first_rows(DataSettings("lake/log", label="y", stream=True), "", None)


@pytest.mark.parametrize("path", ["lake", "lake/log", "lake/log/data", "lake/log/data/day=1/*"])
@pytest.mark.parametrize(
    ("mark", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x.commit", "Hudi")]
)
def test_other_table_formats_are_refused(path, mark, name):
    for file in map(Path("lake/log").joinpath, ("data/day=1/a.csv", "metadata/b.csv")):
        file.parent.mkdir(parents=True)
        write(file, "user,y\na,1\n")
    assert find_files(path, "path").files
    Path("lake/log", mark).parent.mkdir(exist_ok=True)
    write(Path("lake/log", mark), "{}")
    with pytest.raises(UserError, match=f"log is an Apache {name} table"):
        find_files(path, "path")
