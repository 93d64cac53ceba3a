"""Runs with counters: their epochs, their frozen figures and their grouped AUC."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import recsys
from recsys.app.scoring import evaluate
from recsys.app.training import open_trainer
from tests.support.ranks import run_ranks
from tests.support.runs import checkpoint_at, config_of, run, tensors_of

STEPS = 8
"""In an epoch."""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Users differ in how much they click, and nothing else matters."""
    rng, file = np.random.default_rng(0), tmp_path_factory.mktemp("epochs") / "log.csv"
    users, times = rng.integers(300, size=5000), 1_700_000_000 + 60 * rng.permutation(5000)
    clicked = rng.random(5000) < rng.beta(2, 2, 300)[users]
    columns = {"user": users, "item": rng.integers(20, size=5000), "time": times, "y": clicked}
    pd.DataFrame(columns).to_csv(file, index=False)
    return [
        *("data=file", f"data.path={file}", "data.label=y", "data.infer=false", "device=cpu"),
        *(f"data.{role}={role}" for role in ("user", "item", "time")),
        *("model.hidden=[8]", "model.cross_layers=1", "embedding_dim=4", "backend=portable"),
        *("trainer.batch_size=500", "trainer.epochs=3", "dense_optimizer.lr=0.02"),
    ]


@pytest.mark.parametrize(
    ("more", "order", "restarts"),
    [
        ([], "time", True),
        (["trainer.eval_every=3"], "time", False),
        (["trainer.order=time"], "time", False),
        (["data.counters=none"], "shuffled", False),
        (["optimizer=adam", "optimizer.weight_decay=0.01"], "shuffled", False),
    ],
)
def test_counters_choose_the_order_and_fresh_tables(settings, tmp_path, more, order, restarts):
    with open_trainer(config_of(settings, tmp_path, *more)) as trainer:
        chosen, loader = trainer.step.settings, trainer.step.loader
        assert (chosen.order, chosen.restart_tables) == (order, restarts)
        records = trainer.data.loader("train", 1).data.records
        oldest = records["labels"][trainer.data.time_order()[:500]]
        assert (loader.batch(STEPS).labels.sum() == oldest.sum()) == (order == "time")


def test_each_epoch_has_fresh_tables_also_after_a_stop_on_other_ranks(settings, tmp_path):
    each_step = [
        "checkpoint.every=1",
        "checkpoint.keep=99",
        "trainer.epochs=2",
        "data.unknown_rate=0",
    ]
    run(settings, tmp_path / "calm", *each_step)
    first, last, again, end = (
        tensors_of(checkpoint_at(tmp_path / "calm", it)) for it in (1, STEPS, STEPS + 1, 2 * STEPS)
    )
    (state,) = (it for it in first if it.startswith("tables.user.") and "weight" not in it)
    assert torch.equal(first[state] > 0, again[state] > 0)
    assert (last[state] > 0).sum() > (again[state] > 0).sum()
    weight = next(it for it in first if it.startswith("dense.") and it.endswith("weight"))
    before = tensors_of(checkpoint_at(tmp_path / "calm", STEPS - 1))[weight]
    # Adam moves a weight by about its rate, of which a quarter is left in an epoch's last step.
    assert (
        (last[weight] - before).abs().max()
        < 0.4 * 0.02
        < (again[weight] - last[weight]).abs().max()
    )
    assert run(settings, tmp_path / "stopped", *each_step, signal_at=STEPS).code == 143
    run_ranks(2, run, settings, tmp_path / "stopped", *each_step)
    torch.testing.assert_close(tensors_of(checkpoint_at(tmp_path / "stopped")), end)


def test_the_refit_shows_its_tables_each_row_once(settings, tmp_path):
    summary = recsys.train([*settings, f"run_dir={tmp_path}"])
    assert summary["best_step"] > STEPS and summary["refit"] == {"steps": 2, "rows": 1000}


def test_frozen_figures_are_a_servers_and_give_the_grouped_auc(settings, tmp_path):
    log = pd.read_csv(settings[1].partition("=")[2]).sort_values("time")
    for name, rows in (("past", log[:4500]), ("next", log[4500:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    files = [f"data.path={tmp_path}/past.csv", f"data.test_path={tmp_path}/next.csv"]
    summary = run(settings, tmp_path / "run", *files, f"export.path={tmp_path}/export")
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    live, frozen = summary["test"], summary["test_frozen"]
    assert live["auc"] > 0.65 and live["auc"] != frozen["auc"] and live["gauc"] == frozen["gauc"]
    # The export holds the test rows too, and as of each row's time it knows the earlier ones.
    assert evaluate(tmp_path / "run")["test"] == pytest.approx(live, abs=1e-6)
    alone = run(settings, tmp_path / "alone", files[0], "data.test_fraction=0")
    assert alone["valid"] == summary["valid"]
    assert evaluate(tmp_path / "alone", tmp_path / "next.csv") == pytest.approx(frozen, abs=1e-5)
    for name in ("alone", "run"):
        extended = evaluate(tmp_path / name, tmp_path / "next.csv", extend_histories=True)
        assert extended == pytest.approx(live, abs=1e-5)
    # Nothing tells a user's rows apart, yet by a running rate their order is worse than chance.
    scores = recsys.Scorer.load(tmp_path / "export").score(log[2500:])
    pairs = log[2500:].assign(score=scores).pipe(lambda it: it.merge(it, on="user"))
    pairs = pairs[pairs.y_x & ~pairs.y_y]
    assert (pairs.score_x > pairs.score_y).mean() < 0.45


def test_a_placeholder_date_does_not_make_all_counts_look_old(settings, tmp_path):
    log = pd.read_csv(settings[1].partition("=")[2])
    last = log.time.max()
    log.loc[log.time.idxmin(), "time"] = 4_070_000_000  # In 2098.
    log.to_csv(tmp_path / "log.csv", index=False)
    run(settings, tmp_path / "run", f"data.path={tmp_path}/log.csv", f"export.path={tmp_path}/out")
    scorer = recsys.Scorer.load(tmp_path / "out")
    for count in (1, 50):
        now, later = (
            scorer.score([{"user": n, "item": 1, "time": int(last + gap)} for n in range(count)])
            for gap in (30 * 86400, 28 * 86400 * 7 + 2 * 86400)
        )
        np.testing.assert_allclose(now, later, atol=1e-6)
