"""Runs, exports and prepared data of format 1, used as their owner would. See README.md."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import yaml
from safetensors.numpy import load_file

import recsys
from recsys.app.scoring import evaluate, export, predict, recommend
from recsys.data import Dataset
from tests.released import public_names
from tests.support.jobs import commands
from tests.support.ranks import run_ranks

STORED = Path(__file__).parent / "shop"
EXPECTED = json.loads((STORED / "expected.json").read_text())
RUNS = EXPECTED["settings"]


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    """A copy to work in, with an empty cache."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "shop"))
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))


def scores_of(source):
    predict(source, "new.csv", "scores.csv", device="cpu")
    return pyarrow.csv.read_csv("scores.csv")["score"].to_pylist()


@pytest.mark.parametrize("source", EXPECTED["scores"])
def test_it_gives_the_stored_scores(source):
    wanted = pytest.approx(EXPECTED["scores"][source], abs=1e-5)
    assert run_ranks(1, scores_of, source) == [wanted]
    if source not in RUNS:
        assert recsys.Scorer.load(source).score("new.csv").tolist() == wanted


@pytest.mark.parametrize("source", ["towers", "towers-fp32"])
def test_it_gives_the_stored_recommendations(source):
    run_ranks(1, _recommend, source)
    found, wanted = (pyarrow.csv.read_csv(f).to_pydict() for f in ("top.csv", "recommended.csv"))
    assert found.pop("score") == pytest.approx(wanted.pop("score"), abs=1e-5)
    assert found == wanted


def _export_and_score(run):
    export(run, "exported", device="cpu")
    return scores_of(run), scores_of("exported")


def test_a_run_with_a_frozen_table_is_exported():
    from_run, from_export = run_ranks(2, _export_and_score, "frozen")[0]
    assert from_export == pytest.approx(from_run, abs=1e-6) and len(set(from_run)) > 1


def _recommend(source):
    recommend(source, "top.csv", top_k=3, device="cpu")


@pytest.mark.parametrize("run", RUNS)
def test_a_run_evaluates_to_its_summary(run):
    found = run_ranks(1, evaluate, run)[0]
    for part, metrics in EXPECTED["metrics"][run].items():
        assert {name: found[part][name] for name in metrics} == pytest.approx(metrics, abs=1e-5)


@pytest.mark.parametrize(
    ("run", "cache", "how"),
    [
        *((run, "deleted", "arguments") for run in RUNS),
        ("ranking", "kept", "arguments"),
        ("ranking", "deleted", "config.yaml"),
        ("towers", "deleted", "config.yaml"),
    ],
)
def test_a_run_continues_with_the_stored_losses(run, cache, how):
    if cache == "kept":
        shutil.copytree("prepared", Path(os.environ["RECSYS_CACHE_DIR"], "prepared"))
    settings = RUNS[run] if how == "arguments" else [f"experiment={run}/config.yaml"]
    run_ranks(1, recsys.train, [*settings, "trainer.max_steps=16", f"run_dir={run}"])
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    losses = [line["train"]["loss"] for line in lines if "train" in line]
    assert losses == pytest.approx(EXPECTED["continued"][run], abs=1e-4)
    if cache == "kept":
        used = Path(json.loads(Path(run, "data.json").read_text())["folder"])
        assert used.name == EXPECTED["prepared"]["name"]


def _warm_start(run):
    # The rates are zero and step 11 has no event of the ensemble, so no vector moves.
    still = [
        "optimizer.lr=0",
        "tables.*.optimizer.lr=0",
        "trainer.max_steps=1",
        "trainer.refit=false",
    ]
    settings = [setting.replace("log.csv", "next.csv") for setting in RUNS[run]]
    recsys.train([*settings, *still, f"init_from={run}", "run_dir=next"])
    export("next", "next-fp32", device="cpu")


def _vectors_by_id(folder, table):
    place = json.loads(Path(folder, "encoder/encoder.json").read_text())["vocabularies"].index(
        table
    )
    ids = pyarrow.ipc.open_file(f"{folder}/encoder/vocabulary-{place}.arrow").read_all()["id"]
    weights = load_file(f"{folder}/model.safetensors")[f"tables.{table}.weight"]
    return dict(zip([None, *ids.to_pylist()], weights, strict=True))


@pytest.mark.parametrize("run", ["ranking", "towers"])
def test_a_warm_start_keeps_each_known_ids_vector(run):
    run_ranks(2, _warm_start, run)
    for table in ("user", "item"):
        old, new = (_vectors_by_id(f"{name}-fp32", table) for name in (run, "next"))
        assert new.keys() > old.keys()
        np.testing.assert_allclose([new[id] for id in old], list(old.values()), atol=1e-6)


def test_the_prepared_data_gives_the_stored_batch():
    wanted = EXPECTED["prepared"]
    dataset = Dataset(Path("prepared", wanted["name"]))
    assert {part: dataset.rows(part) for part in wanted["rows"]} == wanted["rows"]
    assert dataset.describe() == wanted["description"]
    batch = dataset.loader("train", 8, seed=3).batch(2)
    assert wanted["batch"] == {
        "keys": batch.ids.keys(),
        "ids": batch.ids.values().tolist(),
        "lengths": batch.ids.lengths().tolist(),
        "numbers": batch.numbers.tolist(),
        "labels": batch.labels.tolist(),
    }


def test_the_runs_are_compared_in_a_report():
    [(status, _, err)] = commands(1, ["report", *RUNS, "--output", "all.html"])[0]
    assert status == 0, err
    page = Path("all.html").read_text()
    for run, parts in EXPECTED["metrics"].items():
        watched = yaml.safe_load(Path(run, "summary.json").read_text())["watched"]
        assert f"{parts['test'][watched]:.4f}" in page


def test_a_program_written_against_the_release_still_runs():
    run_ranks(1, public_names.main)
    assert Path("mine/summary.json").exists()
