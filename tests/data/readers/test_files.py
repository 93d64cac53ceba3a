"""Which files a path stands for, what their folders add, and which part each one serves."""

import os
from pathlib import Path

import pytest

from recsys.data import DataSettings, Join, MovieLens, PublicSet, prepare
from recsys.data.readers.files import find_files
from recsys.data.schema import Schema
from recsys.data.schema_inference.sources import Sources, input_files
from recsys.data.settings import Reading
from recsys.errors import UserError
from tests.support.logs import contents, prepared, write

pytestmark = pytest.mark.quick
LOG = "a,y\np,1\nq,0\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def make(*names, content=LOG):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(Path(name), content)


def found(pattern):
    return list(map(str, find_files(pattern, "path").files))


def notes(pattern):
    return find_files(pattern, "path").notes


@pytest.mark.parametrize("pattern", ["log", "log/", "log/*", "log/**", "log/**/*", "l*/**/*.csv"])
def test_folders_and_globs_follow_one_rule(pattern):
    data = ["log/day_2.csv", "log/day_10.csv", "log/more/day_1.csv"]
    make(*data, "log/_SUCCESS", "log/.hidden.csv", "log/README.txt", "log/_temporary/0/part.csv")
    assert found(pattern) == data
    assert "log/_temporary" in notes(pattern)[0]
    assert "twice" not in "".join(notes(pattern))


def test_a_glob_takes_only_what_it_matches():
    make("log/day_2.csv", "log/day_10.csv", "log/README", "log/a/x.csv", "log/a/b/x.csv")
    assert found("log/day_?.csv") == ["log/day_2.csv"]
    assert found("log/*/x.csv") == ["log/a/x.csv"]
    assert notes("log/*.csv") == []
    with pytest.raises(UserError, match=r"no such file.*Did you mean 'day_2.csv'"):
        found("log/dey_2.csv")


def test_only_what_is_plainly_no_data_is_passed_over():
    data = "licensed_users.txt license.csv license_plates readme_clicks.csv license/a _day=1/a"
    others = "LICENSE licence.txt LICENSE-2.0.txt ml-README.txt README.en.txt a.md a.csv~ a.csv.tmp"
    make(*(f"log/{name}" for name in f"{data} {others}".split()))
    assert sorted(found("log")) == sorted(f"log/{name}" for name in data.split())


def test_what_is_spelled_out_is_read():
    make("_in/.log/README", "_in/d/_part.csv", "_in/d/part.csv", "_in/d/_tmp/part.csv")
    assert found("_in/.log/README") == ["_in/.log/README"]
    assert found("_in/*/_part.csv") == found("_in/d/_p*") == ["_in/d/_part.csv"]
    assert found("_in/*/_tmp/*") == ["_in/d/_tmp/part.csv"]


def test_what_exists_is_no_pattern():
    make("logs [1]/a[1].csv", "logs [1]/a1.csv", "logs 1/a1.csv", "logs [1]/d/b[1].csv")
    assert found("logs [1]/a[1].csv") == ["logs [1]/a[1].csv"]
    assert found("logs [1]/a[12].csv") == ["logs [1]/a1.csv"]
    assert found("logs [1]/*/b[1].csv") == ["logs [1]/d/b[1].csv"]
    assert PublicSet("a[1].csv", folder="logs [1]").located().path == "logs [1]/a[1].csv"


@pytest.mark.parametrize("pattern", ["log", "log/**/*.csv"])
def test_links_are_followed_and_each_file_is_read_once(pattern):
    make("log/day1/a.csv", "elsewhere/b.csv", "beside.csv")
    links = {"a_latest": "day1", "day2": "../elsewhere", "up": "..", "day1/back": ".."}
    for name, target in (links | {"gone.csv": "nowhere", "self.csv": "self.csv"}).items():
        Path("log", name).symlink_to(target)
    os.link("log/day1/a.csv", "log/day1/b.csv")
    assert found(pattern) == ["log/day1/a.csv", "log/day2/b.csv"]
    assert notes(pattern) == [
        "Passed over as broken links: log/gone.csv, log/self.csv.",
        "Passed over as reached twice: log/a_latest, log/day1/b.csv, log/day1/back, log/up.",
    ]
    with pytest.raises(UserError, match="a link to nowhere"):
        found("log/gone.csv")


def test_what_was_passed_over_is_listed_briefly():
    make("log/a.csv", *(f"log/.{i}.crc" for i in range(30)))
    make("log/nothing.csv", content="")
    os.mkfifo("log/pipe")
    assert notes("log") == [
        "Passed over as empty: log/nothing.csv.",
        "Passed over as hidden or unfinished: log/.0.crc, log/.1.crc, log/.2.crc, log/.3.crc, "
        "log/.4.crc and 25 more.",
        "Passed over as not regular files: log/pipe.",
    ]
    Path("log/a.csv").unlink()
    with pytest.raises(UserError, match=r"holds no data files.*log/nothing.csv"):
        found("log")


@pytest.mark.parametrize("address", ["nosuch://key:secret@b/log", "a1::b2://b/log?token=secret"])
@pytest.mark.parametrize(
    "settings",
    [
        DataSettings,
        MovieLens,
        lambda address: PublicSet(address, folder="."),
        lambda address: DataSettings("a.csv", joins=(Join(address, "a"),)),
        lambda address: DataSettings("a.csv", test_path=Path(address)),
    ],
)
def test_an_address_with_a_secret_is_refused_and_not_repeated(settings, address):
    make("a.csv")
    with pytest.raises(UserError, match=r"starts with \w+:// holds a password") as error:
        prepare(settings(address))
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("pattern", ["log", "log/*/*/part*", "log/**/part*"])
def test_folder_names_give_columns(pattern):
    make("log/town=K%C3%B6ln%2FDeutz/day=01/part", content='{"a": "p", "y": 1}\n')
    make("log/town=__HIVE_DEFAULT_PARTITION__/day=02/part", content="a,y\nq,0\n")
    make("log/town=a=b/day=03/part.parquet", content={"a": ["r"], "y": [1], "Day": ["stored"]})
    rows = contents(prepared(pattern, ids=("a", "town", "day")))
    assert rows["a"] == ["q", "r", "p"]
    assert rows["town"] == ["", "a=b", "Köln/Deutz"]
    assert rows["day"] == ["02", "stored", "01"]


def test_a_partition_that_is_named_keeps_its_column():
    make(*(f"log/day={day}/y={y}/a" for day in "12" for y in "01"), content="a\np\n")
    data = prepared("log", valid_path="log/day=2", ids=("day",))
    assert contents(data) == {"day": ["1", "1"], "y": [0, 1]}
    assert contents(data, "valid") == {"day": [None, None], "y": [0, 1]}


@pytest.mark.parametrize("held_out", ["log/b.csv", "./log/../log/b.csv", "link.csv", "log/b*"])
@pytest.mark.parametrize("part", ["valid", "test"])
def test_a_held_out_file_does_not_train(part, held_out):
    make("log/a.csv")
    make("log/b.csv", content="a,y\nr,1\nr,0\n")
    Path("link.csv").symlink_to("log/b.csv")
    paths = {f"{part}_path": held_out}
    data = prepared("log", ids=("a",), **paths)
    assert (contents(data)["a"], data.rows(part)) == (["p", "q"], 2)
    assert input_files(DataSettings("log", **paths))["path"].notes == [
        f"Left out of data.path, since data.{part}_path names the same: log/b.csv."
    ]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"valid_path": "log"}, r"^path=.*log/a.csv, are in data.valid_path too"),
        ({"valid_path": "log/a.csv", "test_path": "log/b.csv"}, r"^path=.*data.test_path"),
        ({"valid_path": "c.csv", "test_path": "./c.csv"}, r"^valid_path=.*data.test_path"),
    ],
)
def test_a_part_with_no_file_of_its_own_is_refused(paths, message):
    make("log/a.csv", "log/b.csv", "c.csv")
    with pytest.raises(UserError, match=message):
        input_files(DataSettings("log", **paths))


def test_a_side_table_may_lie_in_the_folder_of_the_log():
    make("brand=x/day=7/log.csv")
    make("brand=x/day=7/items.csv", content="a,brand\np,b1\nq,b2\n")
    join = Join("brand=x/day=7/items.csv", "a")
    data = prepared("brand=x/day=7", joins=(join,), ids=("brand",))
    assert contents(data)["brand"] == ["b1", "b2"]


def test_a_side_table_offers_its_row_numbers_only_when_asked():
    make("log.csv")
    make("indexed.csv", content=",a,y\n0,p,1\n1,q,0\n")
    make("items.csv", content=",a,brand\n0,p,b1\n1,q,b2\n")

    def joined(path, earlier=None, **settings):
        settings = DataSettings(path, label="y", joins=(Join("items.csv", "a"),), **settings)
        return list(Sources(settings, input_files(settings), earlier).joined)

    assert joined("log.csv") == joined("indexed.csv") == ["brand"]
    earlier = Schema({}, {}, {}, {}, {"column1": "a"}, Reading(), {})
    assert joined("log.csv", earlier) == ["column1", "brand"]
    assert joined("log.csv", ignore=("column1",)) == ["column1", "brand"]
