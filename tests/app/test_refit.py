"""`trainer.refit`: the served model has seen the newest rows, and the figures have not."""

import contextlib
import io
import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys.app.refit import RefitTrainer, refit_config
from recsys.app.scoring import evaluate, export, predict
from recsys.checkpoint.store import best_checkpoint
from recsys.errors import UserError
from tests.support.ranks import run_ranks
from tests.support.runs import SignalledStep, assert_same_end, config_of

SETTINGS = [
    *("data=file", "data.path=log.csv", "data.label=y", "data.time=tick", "device=cpu"),
    *("data.user=user", "data.item=item", "trainer.batch_size=25", "trainer.epochs=3"),
    *("model=fm", "optimizer.lr=0.3"),
]
LATE = {"user": ["u1", "u1"], "item": ["i22", "i23"]}
"""Items that come only in the last fifth of the log. Odd ones are clicked."""


def _write(name, start=0, stop=1000):
    rng, ticks = np.random.default_rng(0), np.arange(2000)
    items = rng.integers(10, size=2000) + 20 * (ticks >= 800)
    log = {"user": [f"u{n}" for n in rng.integers(20, size=2000)], "tick": ticks + 1}
    log |= {"item": [f"i{n}" for n in items], "y": (items % 2) ^ (rng.random(2000) < 0.1)}
    pd.DataFrame(log)[start:stop].to_csv(name, index=False)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _write("log.csv")


def _train(*more, run="run"):
    by_key = {it.partition("=")[0]: it for it in (*SETTINGS, *more)}
    return recsys.train([*by_key.values(), f"run_dir={run}"])


def _saying(action):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        return action(), said.getvalue()


def _knows_the_late_items(folder):
    unclicked, clicked = recsys.Scorer.load(folder).score(LATE)
    return bool(clicked - unclicked > 0.3)


def _use():
    summary = _train("export.path=live")
    export("run", "small", int8=True)
    predict("run", "log.csv", "scores.csv")
    return summary, _train("trainer.refit=false", "export.path=plain", run="other"), evaluate("run")


def test_exports_and_predict_take_the_refitted_weights_and_figures_the_measured():
    (summary, plain, evaluated), said = run_ranks(2, _saying, _use)[0]
    assert summary["refit"]["rows"] == 200 and "refit" not in plain
    assert summary["test"] == plain["test"] == pytest.approx(evaluated["test"], abs=1e-6)
    assert json.loads(Path("run/summary.json").read_text()) == summary
    assert [*map(_knows_the_late_items, ("live", "small", "plain"))] == [True, True, False]
    served = recsys.Scorer.load("live").score("log.csv")
    np.testing.assert_allclose(pd.read_csv("scores.csv")["score"], served, atol=1e-5)
    assert "refitted on the held-out rows" in said and "as measured before the refit" in said
    assert "in int8, a loss of" in said and "refitted" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("more", "rows"),
    [
        (["data.split=stable"], None),
        (["data.split=random", "trainer.refit=true"], 200),
        (["data.test_path=later.csv"], None),
        (["data.test_path=later.csv", "trainer.refit=true"], 150),
        (["data.valid_path=later.csv"], None),
        (["data.split=time", "data.valid_fraction=0", "data.test_fraction=0"], None),
    ],
)
def test_by_default_it_takes_what_a_split_by_time_held_out(more, rows):
    _write("later.csv", 1000, 1050)
    (summary,) = run_ranks(1, _train, *more)
    assert summary.get("refit", {}).get("rows") == rows


def _stopped_in_the_refit():
    begin = RefitTrainer.fit

    def fit(trainer):
        trainer.step = SignalledStep(trainer.step, 3, signal.SIGTERM)
        return begin(trainer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RefitTrainer, "fit", fit)
        _train("export.path=live")
    export("run", "meanwhile")
    assert best_checkpoint(Path("run/refit")).step == 3 and not Path("live").exists()
    _train("export.path=live")
    _train(run="unbroken")


def test_a_refit_that_is_stopped_continues_exactly():
    ((_, said),) = run_ranks(1, _saying, _stopped_in_the_refit)
    assert "Continue with run_dir=run\n" in said
    assert_same_end(Path("run/refit"), Path("unbroken/refit"))
    assert _knows_the_late_items("live") and not _knows_the_late_items("meanwhile")


@pytest.mark.parametrize(
    ("more", "order", "last_rate"),
    [
        (["model=fm"], "time", 0.1),
        (["model=two_tower"], "time", 1),
        (["model=sasrec", "data.split=time"], "time", 1),
        (["model=two_tower", "schedule=cosine"], "time", 0.1),
        (["model=sasrec", "trainer.refit=true"], "auto", 0.1),
    ],
)
def test_a_retrieval_model_ends_on_the_newest_rows_at_its_full_rate(more, order, last_rate):
    config = refit_config(config_of([*SETTINGS[:-2], *more], Path("run")), 4, 0.25)
    assert config.trainer.order == order
    assert config.schedule.factor(10, 10) == pytest.approx(last_rate)


def _extended():
    _train("trainer.epochs=1", "data.split=user_time", "trainer.refit=true")
    _train("trainer.epochs=3", "data.split=user_time")
    _train("trainer.epochs=3", "data.split=user_time", "trainer.refit=true", run="unbroken")


def test_a_run_that_is_extended_is_refitted_anew():
    run_ranks(1, _extended)
    assert_same_end(Path("run/refit"), Path("unbroken/refit"))


def _warm_starts():
    _train(run="monday")
    for name, start, stop in (("new", 1000, 1500), ("all", 0, 1050), ("quiet", 0, 0)):
        _write(f"{name}.csv", start, stop)
        for _ in "12":  # The second finds the run finished.
            _train(
                f"data.path={name}.csv", "init_from=monday", f"export.path={name}/live", run=name
            )
    _train("data.path=new.csv", "init_from=quiet", run="after")


def test_a_warm_start_takes_the_refitted_weights_unless_they_know_its_held_out_rows():
    ((_, said),) = run_ranks(1, _saying, _warm_starts)
    starts = [it for it in said.splitlines() if it.startswith("Starting from")]
    assert ["monday/refit/" in it for it in starts] == [True, False, True, False]
    assert all(_knows_the_late_items(f"{run}/live") for run in ("new", "all", "quiet"))
    assert_same_end(Path("new/refit"), Path("after/refit"))


def _on_the_log():
    _train("trainer.refit=false")
    _write("later.csv", 800, 1000)
    return evaluate("run", "log.csv"), evaluate("run", "later.csv")


def test_evaluate_separates_the_rows_that_were_trained_on():
    ((whole, later),) = run_ranks(1, _on_the_log)
    assert (whole["trained_on"]["rows"], whole["not_trained_on"]["rows"]) == (800, 200)
    assert whole["not_trained_on"]["auc"] == pytest.approx(later["auc"])
    assert whole["trained_on"]["auc"] > 0.8 > later["auc"] and "trained_on" not in later


def _refusal(*more):
    with pytest.raises(UserError, match=r"trainer\.refit.*Leave it out"):
        _train("trainer.refit=true", *more)
    return _train(*more)["steps"]


@pytest.mark.parametrize(
    "more",
    [
        ["data.valid_fraction=0", "data.test_fraction=0"],
        ["data.negatives_kept=0.5", "data.test_path=later.csv"],
        ["data.stream=true", "trainer.epochs=1"],
    ],
)
def test_a_refit_that_cannot_be_is_refused(more):
    _write("later.csv", 1000, 1050)
    assert run_ranks(1, _refusal, *more)[0] > 0
