"""What commit bd6cb28 stored, used as its owner would. See README.md."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch
from safetensors.numpy import load_file

import recsys
from recsys.app.scoring import evaluate, export, predict, recommend
from recsys.app.training import open_trainer
from recsys.checkpoint.store import best_checkpoint
from tests.released import own_loop
from tests.support.ranks import run_ranks
from tests.support.runs import config_of, lines_of, tensors_of

STORED = Path(__file__).parent / "market"
EXPECTED = json.loads((STORED / "expected.json").read_text())
RUNS = EXPECTED["settings"]


@pytest.fixture(autouse=True)
def market(tmp_path, monkeypatch):
    """A copy to work in, with an empty cache."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "market"))
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))


def _scores_of(source):
    predict(source, "new.csv", output := f"scores-of-{source}.csv", device="cpu")
    return pyarrow.csv.read_csv(output)["score"].to_pylist()


@pytest.mark.parametrize("source", EXPECTED["scores"])
def test_it_gives_the_stored_scores(source):
    wanted = pytest.approx(EXPECTED["scores"][source], abs=1e-5)
    assert run_ranks(1, _scores_of, source) == [wanted]
    if source not in RUNS:
        assert recsys.Scorer.load(source).score("new.csv").tolist() == wanted


def _export_and_evaluate(run):
    export(run, "exported", device="cpu")
    return _scores_of("exported"), evaluate(run) if EXPECTED["metrics"][run] else {}


@pytest.mark.parametrize("run", RUNS)
def test_a_run_is_exported_and_evaluates_to_its_summary(run):
    ((scores, found),) = run_ranks(1, _export_and_evaluate, run)
    assert scores == pytest.approx(EXPECTED["scores"][run], abs=1e-5)
    for part, metrics in EXPECTED["metrics"][run].items():
        assert {name: found[part][name] for name in metrics} == pytest.approx(metrics, abs=1e-5)


def _recommend(source):
    recommend(source, "top.csv", top_k=3, device="cpu")


@pytest.mark.parametrize("source", ["sasrec", "sasrec-fp32"])
def test_it_gives_the_stored_recommendations(source):
    run_ranks(1, _recommend, source)
    found, wanted = (pyarrow.csv.read_csv(f).to_pydict() for f in ("top.csv", "recommended.csv"))
    assert found.pop("score") == pytest.approx(wanted.pop("score"), abs=1e-5)
    assert found == wanted


@pytest.mark.parametrize(
    ("run", "how"),
    [*((run, how) for run in RUNS for how in ("arguments", "config.yaml")), ("ranker", "cache")],
)
def test_a_run_continues_with_the_stored_losses(run, how):
    if how == "cache":
        shutil.copytree("prepared", Path(os.environ["RECSYS_CACHE_DIR"], "prepared"))
    settings = [f"experiment={run}/config.yaml"] if how == "config.yaml" else RUNS[run]
    (summary,) = run_ranks(1, recsys.train, [*settings, "trainer.max_steps=16", f"run_dir={run}"])
    losses = [line["train"]["loss"] for line in lines_of(Path(run)) if "train" in line]
    assert losses == pytest.approx(EXPECTED["continued"][run], abs=1e-4)
    if run == "stream":
        assert summary["progressive"]["rows"] == EXPECTED["streamed"]["rows"]
    if (run, how) == ("stream", "arguments"):
        live = recsys.Scorer.load("stream-live").score("new.csv").tolist()
        assert run_ranks(1, _scores_of, run) == [pytest.approx(live, abs=1e-5)]


def _warm_start(run):
    """The old run's tables and the new one's, before it takes a step."""
    settings = [it for it in RUNS[run] if not it.startswith("export.")]
    config = config_of(settings, "next", "data.path=next.csv", f"init_from={run}")
    with open_trainer(config) as trainer:
        tables = trainer.step.tables
        started = {name: tables.gather(name) for name in tables.shapes}
        assert trainer.fit()["steps"] > 0
    return started


@pytest.mark.parametrize("run", RUNS)
def test_a_warm_start_holds_each_stored_vector_of_an_item(run):
    export_of = {"ranker": "ranker-fp32"}.get(run)
    if export_of:  # Its checkpoint holds the ensemble's rows as they were last touched.
        old = torch.from_numpy(load_file(f"{export_of}/model.safetensors")["tables.item.weight"])
    else:
        old = tensors_of(best_checkpoint(Path(run)))["tables.item.weight"]
    new = run_ranks(2, _warm_start, run)[0]["item"]
    assert len(old) > 20
    np.testing.assert_allclose(torch.cdist(old.double(), new.double()).amin(1), 0, atol=1e-6)


def _load_and_go_on():
    model, *others = own_loop.build(seed=1)
    values = recsys.load("saved", model, *others)
    with torch.no_grad():
        outputs = own_loop.outputs(model.eval(), 99).tolist()
    return values, outputs, own_loop.train(model.train(), *others, range(5, 10))


@pytest.mark.parametrize("ranks", [1, 3])
def test_what_an_own_loop_saved_scores_and_continues_as_it_did(ranks):
    values, outputs, losses = run_ranks(ranks, _load_and_go_on)[0]
    assert values == {"step": 5}
    assert outputs == pytest.approx(EXPECTED["saved"]["outputs"], abs=1e-6)
    assert losses == pytest.approx(EXPECTED["saved"]["losses"], abs=1e-6)
