"""Each named set, from its files as the publisher ships them."""

import gzip
import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from recsys.config import build_option
from recsys.data import Dataset, prepare
from recsys.errors import UserError

pytestmark = pytest.mark.quick


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def people(rows):
    row = "0, 0, 0, 0, 0, 0, 0, {}, " + "0, " * 33 + "{}\n"
    kinds = [("Never married", "- 50000."), ("Divorced", "50000+."), ("Divorced", "- 50000.")]
    return "".join(row.format(*kinds[n % 3]) for n in range(rows)).encode()


CENSUS = {"census-income.data": people(100), "census-income.test": people(30)}
IN_TAR = {"census.tar.gz": tarred(CENSUS | {"census-income.names": b"| About"})}
PERSON = "39, Private, 7, HS-grad, 9, Divorced, ?, Wife, White, Female, 0, 0, 40, Peru, {}\n"
ADULTS = "".join(PERSON.format(label) for label in ("<=50K", ">50K") * 50)
ADULT = {
    "adult.data": ADULTS + "\n",
    "adult.test": "|1x3 Cross validator\n" + ADULTS.replace("K\n", "K.\n") + "\n",
}
RATINGS = [
    (user, movie, 1 + 4 * ((user + movie) % 2), 10**9 + movie)
    for user in (1, 2)
    for movie in range(10)
]
DAT = "".join("::".join(map(str, row)) + "\n" for row in RATINGS).encode()
CSV = b"userId,movieId,rating,timestamp\n" + DAT.replace(b"::", b",")
MOVIES = b"1::One (1990)::Drama|War\n2::Two (1991)::War\n"
DAY = b"".join(
    b"\t".join([b"%d" % (n % 2), *[b"3"] * 13, *[b"68fd1e64"] * 26]) + b"\n" for n in range(10)
)

SHIPPED = [
    ("census_income", {"census+income+kdd.zip": zipped(IN_TAR)}, {}, [90, 10, 30]),
    ("census_income", {"census-income/census.tar.gz": IN_TAR["census.tar.gz"]}, {}, [90, 10, 30]),
    (
        "census_income",
        {f"census-income/{name}.gz": gzip.compress(data) for name, data in CENSUS.items()},
        {},
        [90, 10, 30],
    ),
    ("census_income", {"census-income/census-income.data": people(100)}, {}, [80, 10, 10]),
    ("adult", {"adult/adult.zip": zipped(ADULT)}, {}, [90, 10, 100]),
    ("movielens", {"ml-latest-small/ml-latest-small/ratings.csv": CSV}, {}, [16, 2, 2]),
    (
        "movielens",
        {"ml-1m.zip": zipped({"ml-1m/ratings.dat": DAT, "ml-1m/movies.dat": MOVIES})},
        {"path": "ml-1m.zip"},
        [16, 2, 2],
    ),
    (
        "movietweetings",
        {"100K/ratings.dat": DAT.replace(b"::5::1", b"::9::1"), "100K/movies.dat": MOVIES},
        {"folder": "100K"},
        [16, 2, 2],
    ),
    (
        "criteo",
        {f"day_{n}.gz": gzip.compress(DAY) for n in (0, 1)},
        {"path": "day_*.gz"},
        [16, 2, 2],
    ),
]


@pytest.fixture(autouse=True)
def in_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECSYS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("pooch.retrieve", lambda *_, **__: pytest.fail("It would download."))


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


@pytest.mark.parametrize(("name", "files", "changes", "rows"), SHIPPED)
def test_a_set_is_read_from_its_files_as_published(name, files, changes, rows):
    put(files)
    data = Dataset(prepare(build_option("data", name, **changes)))
    assert [data.rows(part) for part in ("train", "valid", "test")] == rows
    assert sorted(str(path) for path in Path().rglob("*") if path.is_file()) == sorted(files)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"census-income/census.tar.gz": IN_TAR["census.tar.gz"][:99]}, "cannot be unpacked"),
        ({"census-income/other.csv": b"a"}, "neither census-income.data nor census-income.test"),
    ],
)
def test_a_folder_without_the_set_is_a_users_mistake(files, message):
    put(files)
    with pytest.raises(UserError, match=message):
        prepare(build_option("data", "census_income"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ml/1m/ratings.dat": DAT, "ml/20m/ratings.csv": CSV}, "more than once: in 1m, 20m"),
        (
            {"ml/all.zip": zipped({"1m/ratings.dat": DAT, "10m/ratings.dat": DAT})},
            "all.zip holds several files named ratings.dat",
        ),
    ],
)
def test_none_of_several_releases_is_picked_in_silence(files, message):
    put(files)
    with pytest.raises(UserError, match=message):
        prepare(build_option("data", "movielens", folder="ml"))


@pytest.mark.parametrize(
    ("key", "message"), [("path", "Give it as data.folder"), ("folder", "holds no adult.data")]
)
def test_an_archive_in_the_wrong_place_is_named(key, message):
    put({"other.zip": zipped(CENSUS)})
    with pytest.raises(UserError, match=message):
        prepare(build_option("data", "adult", **{key: "other.zip"}))
