"""What a stream learns from rows that are unlike its first ones."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import recsys
from recsys.app.scoring import predict
from recsys.data.encoder.encoder import Encoder
from tests.support.stream_logs import HEADER, flat, lines, settings_for, stream, write_files

ROWS = 600
PLAIN = ["data=file", "data.path=log", "data.stream=true", "data.label=y", "device=cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").mkdir()


def _words(share):
    return np.where(share > 0.5, "north", "south")


COLUMNS = {
    "another unit": (lambda s: 1 + s, lambda s: 50 + 50 * s),
    "a smaller unit": (lambda s: 100 * s, lambda s: s),
    "a shift": (lambda s: 1000 + s, lambda s: 1030 + s),
    "empty, then numbers": (lambda s: pa.nulls(len(s), "str"), lambda s: 70 + 70 * s),
    "empty, then words": (lambda s: pa.nulls(len(s), "str"), _words),
    "zero, then numbers": (lambda s: 0 * s, lambda s: (1 + s) / 1000),
    "one word, then two": (lambda s: _words(0 * s), _words),
}


@pytest.mark.parametrize("case", COLUMNS)
def test_a_column_is_learnt_from_and_served_whatever_it_was_at_first(case):
    rng = np.random.default_rng(0)
    for number, name in enumerate(["log/0.csv", "log/1.csv", "log/2.csv", "test.csv"]):
        share = rng.random(ROWS)
        columns = {"c": COLUMNS[case][number > 0](share), "shop": rng.choice(["a", "b"], ROWS)}
        table = pa.table(columns | {"y": (share > 0.5) ^ (rng.random(ROWS) < 0.03)})
        pyarrow.csv.write_csv(table, name)
    more = ["data.test_path=test.csv", "trainer.batch_size=32", "export.every=20", "run_dir=run"]
    assert recsys.train([*PLAIN, *more, "dense_optimizer.lr=0.003"])["test"]["auc"] > 0.9
    predict("run", "test.csv", "scores.csv", device="cpu")
    served = recsys.Scorer.load("run/export").score(table.drop_columns("y").to_pylist())
    np.testing.assert_allclose(served, pyarrow.csv.read_csv("scores.csv")["score"], atol=1e-5)


def test_a_column_that_is_undecided_may_be_absent_or_hold_anything(tmp_path):
    maps = pa.array([[("k", 1)]] * 4, pa.map_(pa.string(), pa.int64()))
    first = {"y": [0, 1, 0, 1], "shop": list("abab"), "c": [0] * 4, "m": maps}
    pyarrow.parquet.write_table(pa.table(first), "log/0.parquet")
    (tmp_path / "log/1.csv").write_text("y,shop,c\n0,a,12e45678\n1,b,word\n1,b,2.5\n")
    (tmp_path / "log/2.csv").write_text("y,shop\n0,a\n")
    assert recsys.train([*PLAIN, "export.path=live", "run_dir=run"])["progressive"]["rows"] == 8
    rows = [{"shop": "a", "c": value} for value in (2.5, "2.5", "word", "other")]
    scores = recsys.Scorer.load("live").score(rows)
    assert scores[0] == pytest.approx(scores[1]) and scores[0] != scores[2]


def test_a_partition_is_a_feature(tmp_path):
    for number in range(8):
        (folder := tmp_path / f"log/{number}/market={'ns'[number % 2]}").mkdir(parents=True)
        labels = (np.random.default_rng(number).random(200) < 0.1) ^ (number % 2)
        pyarrow.csv.write_csv(pa.table({"y": labels}), folder / "part.csv")
    recsys.train([*PLAIN, "trainer.batch_size=16", "export.path=live", "run_dir=run"])
    north, south = recsys.Scorer.load("live").score([{"market": "n"}, {"market": "s"}])
    assert north < 0.3 and south > 0.7


@pytest.mark.parametrize("timed", [False, True])
def test_rows_are_shuffled_within_a_window_unless_they_have_a_time(timed, tmp_path, monkeypatch):
    monkeypatch.setattr("recsys.data.stream.fitting._WINDOW_ROWS", 20)
    write_files(tmp_path / "log", [50])
    rows = flat(stream(settings_for("log")[:-1], tmp_path / "run", *["data.time=x"] * timed)[1])
    assert [sorted(rows[start:][:20]) for start in (0, 20, 40)] == [
        list(range(start, min(start + 20, 50))) for start in (0, 20, 40)
    ]
    assert (rows == sorted(rows)) == timed


@pytest.mark.parametrize("file", [0, 1])
def test_an_absurd_label_is_a_malformed_row(file, tmp_path):
    for number in range(2):
        absurd = "1e30,999,u1,i1\n" * (number == file)
        (tmp_path / f"log/{number}.csv").write_text(HEADER + lines(20 * number, 20) + absurd)
    settings = [*settings_for("log"), "data.label_kind=regression"]
    error, first = stream(settings, tmp_path / "run")
    assert f"{file}.csv, line 22, column 'y': '1e30'" in str(error)
    summary, rest = stream(settings, tmp_path / "run", "data.skip_malformed=true")
    assert flat(first + rest) == list(range(40)) and summary["progressive"]["rmse"] < 5


def _write_labels(name, labels, first=0):
    rows = (f"{y},{x},u{x % 3},i{x % 2}\n" for x, y in enumerate(labels, first))
    Path("log", name).write_text(HEADER + "".join(rows))


def test_a_file_that_is_sorted_by_its_label_starts_at_its_base_rate(tmp_path, monkeypatch):
    monkeypatch.setattr("recsys.data.stream.fitting.FIRST_ROWS", 20)
    _write_labels("0.csv", [0] * 60 + [1] * 20)
    assert sorted(flat(stream(settings_for("log")[:-1], tmp_path / "run")[1])) == list(range(80))
    encoder = Encoder.load(max(tmp_path.glob("run/checkpoints/*/encoder")))
    assert encoder.features.tasks[0].base_rate == 0.25


@pytest.mark.parametrize("follow", [False, True])
def test_a_first_file_of_one_class_is_trained_on_once_a_later_one_has_both(
    follow, tmp_path, monkeypatch
):
    _write_labels("0.csv", [0] * 8)
    settings, arrive = settings_for("log"), partial(_write_labels, "1.csv", [0, 1] * 4, 8)
    if follow:
        monkeypatch.setattr("recsys.data.stream.arrivals.QUIET_SECONDS", 0)
        clock = SimpleNamespace(sleep=lambda _: Path("log/1.csv").exists() or arrive())
        monkeypatch.setattr("recsys.data.stream.fitting.time", clock)
    else:
        assert "both classes are needed" in str(stream(settings, tmp_path / "run")[0])
        arrive()
    steps = stream(settings, tmp_path / "run", f"data.follow={follow}", "trainer.max_steps=2")[1]
    assert flat(steps) == list(range(16))
