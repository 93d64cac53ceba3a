"""What holds for every option of the `model` group. A new one is found here by itself."""

import inspect

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from recsys.app import train
from recsys.app.scoring import export, predict
from recsys.config import build_option, options
from recsys.serving import Scorer
from tests.life_cycle.axes import COUNTING
from tests.support.planted import write_data_config, write_log
from tests.support.ranks import run_ranks

MODELS = [name for name in options("model") if name not in ("custom", *COUNTING)]
DRAWING = "two_tower model.negatives=8 model.temperature=0.3 embedding_dim=8"
VARIANTS = [
    "dcn_v2 model.structure=stacked model.rank=8 model.norm=layer",
    "final_mlp model.first_context=[a] model.second_context=[b,x]",
    DRAWING,
    "final_net model.second=[] model.gate=false model.norm=none",
]
DATA = {
    "pair": {"label": "pair"},
    "additive": {"label": "additive"},
    "recalled": {"label": "recalled"},
    "two_tasks": {"labels": {"pair": {}, "amount": {"kind": "regression", "weight": 0.5}}},
    "interactions": {"item": "liked", "ids": ["user", "liked"], "numbers": [], "features": {}},
}
DATA["interactions"]["time"] = "time"
SEQUENTIAL = ("sasrec", "hstu")
# For a model with more to show than an interaction: its data, and the test figures' ranges.
SIGNALS = {
    "logistic_regression": ("additive", {"auc": (0.97, 1)}),
    "din": ("recalled", {"auc": (0.95, 1)}),
    "mmoe": ("two_tasks", {"pair/auc": (0.97, 1), "amount/rmse": (0, 25)}),
    "two_tower": ("interactions", {"recall@8": (0.95, 1)}),
    DRAWING: ("interactions", {"recall@8": (0.95, 1)}),
    **dict.fromkeys(SEQUENTIAL, ("interactions", {"recall@8": (0.9, 1)})),
}
INTERACTION = ("pair", {"auc": (0.97, 1)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for seed, (part, rows) in enumerate({"train": 4001, "valid": 301, "test": 403}.items()):
        write_log(folder, part, rows, seed)
    for name, changes in DATA.items():
        write_data_config(folder, name, **changes)
    # Few enough rows that each user has items of their taste left to find.
    few = str(write_log(folder, "few", 600, seed=3))
    write_data_config(folder, "interactions", **DATA["interactions"], path=few)
    return folder


def train_each(runs):
    return {name: train(overrides) for name, overrides in runs.items()}


def learning(folder, case):
    name, *settings = case.split()
    data, _ = SIGNALS.get(name, INTERACTION)
    more = {
        "din": ["trainer.max_steps=250"],
        "logistic_regression": ["dense_optimizer.lr=0.05"],
        "two_tower": ["model.top_k=[8]", "embedding_dim=4", "trainer.max_steps=40"],
        **{name: ["model.top_k=[8]", "trainer.max_steps=30"] for name in SEQUENTIAL},
    }
    return [
        f"data={folder / data}.yaml",
        f"model={name}",
        "optimizer.lr=0.2",
        "dense_optimizer.lr=0.01",
        "trainer.batch_size=256",
        "trainer.max_steps=60",
        "trainer.eval_every=1000",
        *more.get(name, []),
        *settings,
    ]


@pytest.fixture(scope="module")
def learned(folder):
    runs = {case: learning(folder, case) for case in MODELS + VARIANTS}
    runs["linear on pair"] = [*learning(folder, "logistic_regression"), f"data={folder}/pair.yaml"]
    for number, overrides in enumerate(runs.values()):
        overrides.append(f"run_dir={folder}/learned/{number}")
    return run_ranks(1, train_each, runs)[0]


@pytest.mark.parametrize("case", MODELS + VARIANTS)
def test_it_learns_the_signal_that_it_is_for(learned, case):
    for metric, (low, high) in SIGNALS.get(case, INTERACTION)[1].items():
        assert low <= learned[case]["test"][metric] <= high


def test_the_planted_interaction_is_beyond_a_linear_model(learned):
    assert learned["linear on pair"]["test"]["auc"] < 0.6


def train_export_predict(folder, world_size):
    """Every option that could depend on the ranks, mixed widths, and a last batch of one row."""
    summaries = {}
    for name in MODELS:
        data = SIGNALS.get(name, INTERACTION)[0]
        out = folder / f"{name}-{world_size}"
        overrides = [f"data={folder / data}.yaml", f"model={name}", f"run_dir={out}/run"]
        overrides += ["trainer.batch_size=500", "trainer.max_steps=10", "trainer.eval_every=10"]
        # The softmax's gradients are larger, and a step that overshoots magnifies rounding.
        lr = 0.002 if name in SEQUENTIAL else 0.05 if name == "two_tower" else 1
        overrides += ["dense_optimizer=sgd", "optimizer=sgd", f"optimizer.lr={lr}"]
        takes = inspect.signature(build_option("model", name).target).parameters
        if "hidden" in takes:
            overrides += ["model.hidden=[16,8]"]
        if "dropout" in takes:
            overrides += ["model.dropout=0.2", *["model.norm=batch"] * ("norm" in takes)]
        if name not in ("logistic_regression", *SEQUENTIAL):
            overrides += ["tables.user.dim=6"]
        summaries[name] = train(overrides)
        export(out / "run", out / "export")
        predict(out / "run", folder / "test.parquet", out / "scores.parquet")
    return summaries


@pytest.fixture(scope="module")
def by_world_size(folder):
    return {
        size: run_ranks(size, train_export_predict, folder, size, deadline=500)[0]
        for size in (1, 2)
    }


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_same_model_on_one_and_two_ranks(folder, by_world_size, name):
    one, two = (load_file(folder / f"{name}-{n}/export/model.safetensors") for n in (1, 2))
    assert one.keys() == two.keys()
    for key in one:
        np.testing.assert_allclose(one[key], two[key], atol=2e-4, err_msg=key)
    assert by_world_size[1][name]["test"] == pytest.approx(by_world_size[2][name]["test"], 1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_its_export_gives_the_same_scores(folder, by_world_size, name):
    out = folder / f"{name}-2"
    predicted = np.stack(pq.read_table(out / "scores.parquet").columns, axis=1).squeeze()
    scores = Scorer.load(out / "export").score(pq.read_table(folder / "test.parquet"))
    assert len(scores) == 403 and scores.std(axis=0).min() > 0
    np.testing.assert_allclose(scores, predicted, rtol=1e-5, atol=1e-5)
