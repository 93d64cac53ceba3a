import json
from pathlib import Path

import pytest

from tests.support.jobs import SMALL, SMALL_DATA, commands

pytestmark = pytest.mark.services


def test_a_sweep_goes_to_a_store_and_a_run_continues_by_its_config_there(bucket):
    sweep = [
        "train",
        "-m",
        *SMALL,
        *SMALL_DATA,
        "trainer.max_steps=2",
        f"hydra.sweep.dir={bucket}/s",
    ]
    longer = ["train", f"experiment={bucket}/s/0/config.yaml", "trainer.max_steps=3"]
    [results] = commands(1, sweep, longer)
    assert [status for status, _, _ in results] == [0, 0], results
    assert json.loads((bucket / "s/sweep.json").read_text())["winner"] == "0"
    assert f"Continuing {bucket}/s/0 from step 2" in results[1][1]
    assert not list(Path().glob("s3*"))


def test_a_password_is_refused_before_hydra_stores_or_shows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = "s3://me:pass/word@shop/log.csv"
    Path("recipe.yaml").write_text(f"data: {{_name_: file, label: y, path: '{address}'}}\n")
    sweep = ["train", "-m", "data=file", "data.label=y", "seed=1,2", f"run_dir={tmp_path}/s"]
    lines = [[*sweep, f"data.path={address}"], [*sweep, f"experiment={address}"]]
    lines.append(["train", "-m", "experiment=./recipe.yaml", "seed=1,2", f"run_dir={tmp_path}/s"])
    for status, out, err in commands(1, *lines)[0]:
        assert status == 2 and "holds a password" in err and "pass/word" not in out + err
    assert not (tmp_path / "s").exists()


def test_pruning_keeps_the_data_of_a_run_whose_store_does_not_answer(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
    train = ["train", *SMALL, *SMALL_DATA, "trainer.max_steps=1", f"run_dir={bucket}/run"]
    assert commands(1, train)[0][0][0] == 0
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    [[(status, _, err)]] = commands(1, ["cache", "--prune"])
    assert status == 2 and "credentials were refused" in err
    assert list((tmp_path / "cache").glob("*/*/encoder"))
