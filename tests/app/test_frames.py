import shutil

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import recsys
from recsys import cli
from recsys.app.scoring import evaluate
from recsys.data.cache import cache_dir
from recsys.data.frames import stored_frame
from tests.analysis.test_commands import shop
from tests.support.ranks import run_ranks

SETTINGS = [
    "data.label=click",
    "data.split=random",
    "device=cpu",
    "model.hidden=[8]",
    "trainer.max_steps=3",
]


def _test_metrics(frames):
    return [recsys.train(SETTINGS, data=frame)["test"] for frame in frames]


def test_each_kind_of_frame_gives_the_model_of_its_file(tmp_path):
    frame = shop(400, 20, 0)
    frame["when"] = pd.date_range("2024-01-01", periods=400, freq="h", tz="Europe/Berlin")
    frame["tags"] = frame.tags.str.split("|")
    frame.to_parquet(tmp_path / "log.parquet")
    wanted = recsys.train([*SETTINGS, "data=file", "data.path=log.parquet"])["test"]
    shuffled_index = frame.astype({"town": "category"}).set_axis(range(400, 0, -1))
    assert _test_metrics([shuffled_index, pl.from_pandas(frame)]) == [wanted] * 2
    for found in run_ranks(2, _test_metrics, [pa.table(frame)]):
        assert found == [pytest.approx(wanted, rel=1e-4)]


def test_categories_of_numbers_are_ids(capsys):
    frame = pd.DataFrame({"band": pd.Categorical([10, 25] * 99), "click": [0, 1, 1] * 66})
    assert cli.main(["inspect", str(stored_frame(frame)), "data.label=click"]) == 0
    assert "stored as categories" in capsys.readouterr().out


def test_a_run_keeps_its_frame_and_continues_only_on_the_same_one(tmp_path, monkeypatch):
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "it's ${a} cache"))
    settings, frame = [*SETTINGS[:-1], "run_dir=run"], shop(400, 20, 0)
    recsys.train([*settings, "trainer.max_steps=1"], data=frame)
    with pytest.raises(recsys.UserError, match=r"data\.path: was content"):
        recsys.train(settings, data=frame[1:])
    summary = recsys.train([*settings, "trainer.max_steps=2"], data=frame.copy())
    assert cli.main(["cache", "--prune"]) == 0 and len(list(cache_dir().glob("frames/*"))) == 1
    shutil.rmtree(cache_dir() / "prepared")
    assert evaluate("run", device="cpu")["test"] == pytest.approx(summary["test"])
    assert "320 rows of a data frame" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("more", "data", "message"),
    [
        (["data.path=a.csv"], {"click": [1]}, "Leave one of them out"),
        ([], "a.csv", "data=file data.path=a.csv"),
        ([], pd.DataFrame({"click": []}), "has no rows"),
        ([], pl.LazyFrame({"click": [1]}), "collect"),
        ([], {"band": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}, "column 'band' holds"),
        ([], 5, "Expected a path or a data frame"),
    ],
)
def test_what_is_no_frame_to_train_on_is_refused(more, data, message):
    with pytest.raises(recsys.UserError, match=message):
        recsys.train([*SETTINGS, *more], data=data)
