"""The cache, the synthetic log and the named sets."""

import hashlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from recsys.config import build_option
from recsys.data import Dataset, DataSettings, Download, PublicSet, Synthetic, prepare
from recsys.data import cache as caching
from recsys.data.preparation import pipeline
from recsys.errors import UserError
from tests.support.logs import NO_SPLIT, contents, prepared, write

LOG = "a,y\np,1\nq,0\np,0\n"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "it's a [cache]"
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(folder))
    return folder


def test_the_cache_goes_by_content_and_settings(tmp_path, cache):
    first = prepared(write(tmp_path / "a.csv", LOG))
    assert prepared(write(tmp_path / "b.csv", LOG)).folder == first.folder
    edited = prepared(write(tmp_path / "a.csv", LOG.replace("q", "r")))
    stricter = prepared(tmp_path / "b.csv", min_count=3)
    for other, key in ((edited, "data.path"), (stricter, "data.min_count")):
        assert other.fingerprint != first.fingerprint
        assert [k for k, v in other.identity.items() if first.identity.get(k) != v] == [key]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes(len(data)), None])
@pytest.mark.parametrize("name", ["train.bin", "encoder/vocabulary-0.arrow", "checksums.json"])
def test_a_damaged_cache_is_made_again(tmp_path, cache, capsys, name, damage):
    folder = prepared(write(tmp_path / "a.csv", LOG)).folder
    file = folder / name
    file.write_bytes(damage(file.read_bytes().rstrip(b"\n"))) if damage else file.unlink()
    with pytest.raises(UserError, match=name):
        Dataset(folder)
    assert contents(prepared(tmp_path / "a.csv"))["a"] == ["p", "q", "p"]
    assert f"{name} is damaged or missing" in capsys.readouterr().err


def test_a_large_file_is_verified_again_only_once_it_has_been_touched(tmp_path, cache, monkeypatch):
    read, checksum_of_file = [], caching.checksum_of_file
    monkeypatch.setattr(caching, "_ALWAYS_READ_BYTES", -1)
    monkeypatch.setattr(caching, "time", SimpleNamespace(**vars(time) | {"time": lambda: math.inf}))
    monkeypatch.setattr(
        caching, "checksum_of_file", lambda f: read.append(f.name) or checksum_of_file(f)
    )
    folder = prepared(write(tmp_path / "a.csv", LOG)).folder
    assert prepared(tmp_path / "a.csv").folder == folder and read.count("train.bin") == 1
    (folder / "train.bin").write_bytes(bytes((folder / "train.bin").stat().st_size))
    os.utime(folder / "train.bin", (0, 0))
    with pytest.raises(UserError, match=r"train\.bin.*fails its checksum"):
        Dataset(folder)


@pytest.mark.parametrize("then", [LOG + "r,1\n", LOG.replace("q", "r"), LOG + '"r', None])
def test_a_file_that_changes_while_it_is_read_leaves_no_entry(tmp_path, cache, monkeypatch, then):
    path, parsed = tmp_path / "a.csv", pipeline.ParsedLog

    def change_first(*arguments, **more):
        status = path.stat()
        if then is None:
            path.unlink()
        else:
            write(path, then)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return parsed(*arguments, **more)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was"):
        patch.setattr(pipeline, "ParsedLog", change_first)
        prepared(write(path, LOG))
    assert contents(prepared(write(path, LOG)))["a"] == ["p", "q", "p"]


def test_jobs_that_start_together_prepare_once(tmp_path, cache, monkeypatch):
    calls, write_rows = [], pipeline.write_rows
    monkeypatch.setattr(pipeline, "write_rows", lambda *a: calls.append(a) or write_rows(*a))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(prepared, [write(tmp_path / "a.csv", LOG)] * 3))
    assert len(calls) == len({data.folder for data in found}) == 1


def test_preparation_needs_no_torch_and_survives_a_kill(tmp_path, cache):
    path = write(tmp_path / "a.csv", LOG)
    script = """if True:
        import os, sys
        from recsys.data import DataSettings, prepare
        from recsys.data.encoder.encoder import Encoder
        Encoder.save = lambda *_: sys.exit(1) if "torch" in sys.modules else os.kill(os.getpid(), 9)
        prepare(DataSettings(sys.argv[1], label="y", valid_fraction=0, test_fraction=0))
    """
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    (remains,) = (cache / "prepared").glob(".partial-*")
    data = Dataset(prepare(DataSettings(path, label="y", **NO_SPLIT)))
    assert data.folder.name in remains.name
    assert contents(data)["a"] == ["p", None, "p"]
    assert not remains.exists()


def test_a_full_disk_is_one_message_and_leaves_nothing(tmp_path, cache, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pipeline, "write_rows", full)
    with pytest.raises(UserError, match=r"No space left.*RECSYS_CACHE_DIR"):
        prepared(write(tmp_path / "a.csv", LOG))
    assert not any(path.is_dir() for path in (cache / "prepared").iterdir())


def test_the_synthetic_log_knows_its_best_auc():
    settings = Synthetic(rows=5000, split="time")
    data = Dataset(prepare(settings))
    chances, clicks = np.fromfile(settings._folder() / "truth.bin").reshape(-1, 2)[4500:].T
    assert contents(data, "test")["clicked"] == clicks.tolist()
    assert data.facts["best_auc"]["test"] == pytest.approx(roc_auc_score(clicks, chances))
    assert chances.mean() == pytest.approx(clicks.mean(), abs=0.05)
    assert "SYNTHETIC" in data.describe()
    with pytest.raises(UserError, match="add data=file"):
        Synthetic(path="clicks.csv")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a loopback server for `tmp_path / "served"`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("RECSYS_DATA_DIR", raising=False)
    (tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_named_set_is_found_or_else_downloaded_and_checked(tmp_path, cache, server, monkeypatch):
    served = tmp_path / "served"
    write(served / "log.csv", LOG)
    good = Download(f"{server}/log.csv", hashlib.sha256(LOG.encode()).hexdigest())
    settings = PublicSet("log.csv", label="y", folder="tiny", downloads=(good,), **NO_SPLIT)
    assert Dataset(prepare(settings)).rows("train") == 3
    for bad in (replace(good, sha256="0" * 64), Download(f"{server}/gone.csv")):
        with pytest.raises(UserError, match=r"(?s)Could not download.*RECSYS_DATA_DIR"):
            prepare(replace(settings, downloads=(bad,)))
    (served / "log.csv").unlink()
    assert Dataset(prepare(settings)).rows("train") == 3
    with zipfile.ZipFile(served / "set.zip", "w") as archive:
        archive.writestr("inner/log.csv", LOG + "q,1\n")
    zipped = replace(settings, downloads=(Download(f"{server}/set.zip"),))
    assert Dataset(prepare(zipped)).rows("train") == 4
    (tmp_path / "tiny").mkdir()
    write(tmp_path / "tiny" / "log.csv", LOG + "q,1\nq,1\n")
    monkeypatch.setenv("RECSYS_DATA_DIR", str(tmp_path))
    assert Dataset(prepare(settings)).rows("train") == 5


RATINGS = [(user, movie, 3 + movie % 3, 10**9 + movie) for user in (1, 2) for movie in (1, 2, 3)]


def lines(delimiter, rows):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode("latin-1")


MOVIES = [(1, "Été (1990)", "Drama|War"), (2, "Two: More (1991)", "War"), (3, "3 (1992)", "Drama")]
FLAGGED = [(i, name, "01-Jan-1995", "", "u", *[0] * 17, i % 2, 0) for i, name, _ in MOVIES]
LAYOUTS = {
    "csv": {
        "ratings.csv": lines(",", [("userId", "movieId", "rating", "timestamp"), *RATINGS]),
        "movies.csv": lines(",", [("movieId", "title", "genres"), *MOVIES]),
    },
    "1m": {
        "ratings.dat": lines("::", RATINGS),
        "movies.dat": lines("::", MOVIES),
        "users.dat": lines("::", [(1, "F", 1, 10, "48067"), (2, "M", 56, 16, "02460-1")]),
    },
    "100k": {
        "u.data": lines("\t", RATINGS),
        "u.item": lines("|", FLAGGED),
        "u.user": lines("|", [(1, 24, "M", "writer", "85711"), (2, 53, "F", "other", "T8H1N")]),
    },
}


@pytest.mark.parametrize(
    ("layout", "joined"),
    [
        ("csv", {"genres"}),
        ("1m", {"genres", "gender", "age", "occupation", "zip"}),
        ("100k", {"War", "gender", "age", "occupation", "zip"}),
    ],
)
def test_movielens_layouts(tmp_path, layout, joined):
    for name, content in LAYOUTS[layout].items():
        write(tmp_path / name, content)
    settings = build_option("data", "movielens", path=str(tmp_path), **NO_SPLIT)
    found = contents(Dataset(prepare(settings)))
    counters = {"user_counter", "movie_counter"}
    assert set(found) == {
        "user",
        "movie",
        "rating",
        "time_hour",
        "time_weekday",
        *counters,
        *joined,
    }
    assert (found["movie"], found["rating"]) == (["1", "2", "3"] * 2, [1, 1, 0] * 2)


@pytest.mark.parametrize(
    ("name", "changes", "rows", "test_positives"),
    [
        ("movietweetings", {}, [80_000, 10_000, 10_000], 4983),
        ("adult", {}, [29_304, 3257, 16_281], 3846),
        ("census_income", {}, [79_809, 9976, 9977], None),
        ("criteo", {"split": "random"}, [800, 100, 100], None),
        ("movielens", {}, [80_419, 10_059, 10_358], None),
        ("movielens_interactions", {"valid_fraction": 0}, [80_419, 0, 20_417], None),
    ],
)
def test_public_sets_follow_their_protocols(data_dir, name, changes, rows, test_positives):
    data = Dataset(prepare(build_option("data", name, **changes)))
    assert [data.rows(part) for part in ("train", "valid", "test")] == rows
    if test_positives:
        assert data.loader("test", rows[2]).batch(0).labels.sum() == test_positives
