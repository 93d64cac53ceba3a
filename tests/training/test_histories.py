"""Built histories beyond a run's own log: extended by a later file, and after a warm start."""

import contextlib
import shutil

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys.app import scoring
from recsys.runs.data_note import DataNote
from tests.support.jobs import commands
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, run

DATA = [
    *("data=file", "data.user=user", "data.item=item", "data.time=t", "data.label=y"),
    *("data.infer=false", "data.ids=[genre]", "data.min_count=1", "data.split=time"),
    "data.features={past:{kind:history,max_length:4},liked:{kind:history,positives_only:true}}",
    *("trainer.max_steps=6", "trainer.batch_size=32", "trainer.patience=null", "device=cpu"),
    *("trainer.refit=false", "data.counters=none"),
]
MODELS = {"din": ["model=din"], "two_tower": ["model=two_tower", "model.item_side=[genre]"]}


def log(rows, start, most):
    """In no order, with equal times."""
    random = np.random.default_rng(start)
    item = random.integers(0, 2 * most, rows)
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in random.integers(0, most, rows)],
            "item": [f"i{n}" for n in item],
            "genre": [f"g{n}" for n in item % 5],
            "t": start + random.integers(0, 40, rows),
            "y": random.integers(0, 2, rows),
        }
    )


def _train_both(folder, model):
    settings = [*DATA, *MODELS[model], f"data.path={folder}/log.csv", "data.test_fraction=0"]
    recsys.train([*settings, f"run_dir={folder}/{model}"])
    tested = [f"data.test_path={folder}/later.csv", f"run_dir={folder}/{model}-tested"]
    return recsys.train([*settings, *tested])["test"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Each model, trained with and without the later file as its test split."""
    folder = tmp_path_factory.mktemp("shop")
    log(300, 0, 20).to_csv(folder / "log.csv", index=False)
    log(200, 40, 28).to_csv(folder / "later.csv", index=False)
    return folder, {model: run_ranks(1, _train_both, folder, model)[0] for model in MODELS}


def _evaluate(folder, model):
    ways = [(model, True), (f"{model}-tested", True), (model, False)]
    file = folder / "later.csv"
    return [scoring.evaluate(folder / run, file, extend_histories=it) for run, it in ways]


@pytest.mark.parametrize(("model", "ranks"), [("din", 1), ("two_tower", 1), ("din", 2)])
def test_an_extended_evaluation_gives_the_test_metrics(shop, model, ranks):
    folder, tested = shop
    wanted = pytest.approx(tested[model], abs=1e-7)
    for extended, overlapping, stored in run_ranks(ranks, _evaluate, folder, model):
        assert extended == wanted and overlapping == wanted
        assert (stored == wanted) == (model == "two_tower")  # A replay takes the file in any case.


def test_extended_scores_are_those_of_histories_given_by_hand(shop, tmp_path):
    folder, _ = shop
    old, later = (pd.read_csv(folder / name) for name in ("log.csv", "later.csv"))
    later["y"] = later.y.mask(later.t > 75)
    everything = pd.concat([old, later]).sort_values("t", kind="stable")
    file = pd.concat([old[100:], later])

    def histories(rows):
        return [
            list(rows.item[(rows.user == it.user) & (rows.t < it.t)]) for it in file.itertuples()
        ]

    given = file.assign(past=histories(everything), liked=histories(everything[everything.y == 1]))
    file.to_csv(tmp_path / "file.csv", index=False)
    given.drop(columns=["t", "y"]).to_parquet(tmp_path / "given.parquet", index=False)
    [(extended, stored)] = commands(
        1,
        [*predict(folder, tmp_path / "file.csv", tmp_path / "a.csv"), "--extend-histories"],
        predict(folder, tmp_path / "given.parquet", tmp_path / "b.csv"),
    )
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
    assert "(past, liked): from the stored log, and from the earlier rows of" in extended[1]
    assert "(past, liked): from the stored log alone" in stored[1]


def predict(folder, file, output):
    return ["predict", folder / "din", file, "--output", output]


def test_what_cannot_be_extended_is_refused(shop, tmp_path):
    folder, _ = shop
    later, output = pd.read_csv(folder / "later.csv"), tmp_path / "scores.csv"
    for column in "ty":
        later.drop(columns=column).to_csv(tmp_path / f"no-{column}.csv", index=False)
    plain = ["data=file", f"data.path={folder}/log.csv", "data.label=y", "trainer.max_steps=1"]
    lines = {
        "needs a column 't'": predict(folder, tmp_path / "no-t.csv", output),
        "'liked' holds only positive rows": predict(folder, tmp_path / "no-y.csv", output),
        "needs a file": ["evaluate", folder / "din"],
        "nothing to extend": ["evaluate", tmp_path / "plain", folder / "later.csv"],
    }
    extending = ([*line, "--extend-histories"] for line in lines.values())
    [[_, *results]] = commands(1, ["train", *plain, f"run_dir={tmp_path}/plain"], *extending)
    for message, (status, _, err) in zip(lines, results, strict=True):
        assert status == 2 and message in err
    assert not output.exists()


def _lose_parent_and_cache(folder, root):
    def forget():
        shutil.rmtree(DataNote.read(root / "broken").folder)

    parent = shutil.copytree(folder / "two_tower", root / "parent")
    settings = [*DATA, *MODELS["two_tower"], f"data.path={folder}/later.csv", f"init_from={parent}"]
    straight = run(settings, root / "straight")
    run(settings, root / "broken", signal_at=3)
    shutil.rmtree(parent)
    forget()
    run(settings, root / "broken")
    forget()
    with contextlib.chdir(root):
        scoring.recommend("broken", "top.csv", top_k=99)
        return straight, scoring.evaluate("broken")


def test_a_warm_started_run_needs_neither_its_parent_nor_the_cache(shop, tmp_path):
    folder, _ = shop
    [(straight, evaluated)] = run_ranks(1, _lose_parent_and_cache, folder, tmp_path)
    assert_same_end(tmp_path / "broken", tmp_path / "straight")
    assert evaluated == {part: straight[part] for part in ("valid", "test")}
    seen = pd.concat(pd.read_csv(folder / name) for name in ("log.csv", "later.csv"))
    unseen = {user: set(seen.item) - set(its.item) for user, its in seen.groupby("user")}
    assert pd.read_csv(tmp_path / "top.csv").groupby("user").item.agg(set).to_dict() == unseen
