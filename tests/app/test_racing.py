"""`experiment=auto`."""

import json
import shlex
import signal
from unittest import mock

import numpy as np
import pytest

import recsys
from recsys.app import racing
from recsys.app.training import open_trainer
from recsys.errors import UserError
from recsys.training.step import TrainingStep
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_end,
    checkpoint_at,
    config_of,
    run,
    steps_saved,
    write_log,
)


@pytest.fixture
def settings(tmp_path):
    data = write_log(tmp_path / "log.csv", rows=400)
    data = [it for it in data if it.startswith("data")]
    return ["experiment=auto", *data, "device=cpu", "model.hidden=[8]", "trainer.epochs=3"]


def race_of(folder):
    return json.loads((folder / "race.json").read_text())


def test_the_best_on_validation_is_trained_and_its_command_repeats_it(settings, tmp_path, capsys):
    summary = run(settings, tmp_path / "run")
    race = race_of(tmp_path / "run")
    scores = {name: it["valid"] for name, it in race["recipes"].items()}
    assert len(set(scores.values())) == 3 and race["winner"] == max(scores, key=scores.get)
    assert race["command"] in capsys.readouterr().out and not steps_saved(tmp_path / "run/race/0")
    words = shlex.split(race["command"])
    assert "trainer.batch_size=16" in words
    again = recsys.train([*words[2:], f"run_dir={tmp_path}/again"])
    assert again["test"] == summary["test"] and not (tmp_path / "again/race").exists()
    assert_same_end(tmp_path / "run", tmp_path / "again")
    with mock.patch.object(racing, "_race", side_effect=AssertionError):
        assert run(settings, tmp_path / "run")["test"] == summary["test"]
        assert recsys.train([f"experiment={tmp_path}/run/config.yaml"])["test"] == summary["test"]
        warm = run(settings, tmp_path / "warm", f"init_from={tmp_path}/run", "trainer.epochs=1")
    assert warm["steps"] and race_of(tmp_path / "warm")["winner"] == race["winner"]
    for key in ("run_dir", "init_from"):
        with pytest.raises(UserError, match=f"{key}=.* no race chose that"):
            recsys.train([*settings, f"{key}={tmp_path}/again"])


def test_a_race_goes_on_after_a_stop_and_on_other_ranks(settings, tmp_path, capsys):
    run(settings, tmp_path / "calm")
    take, taken = TrainingStep.take, []

    def stopping(self, *arguments, **options):
        taken.append(None)
        if len(taken) == 75:  # In the second recipe.
            signal.raise_signal(signal.SIGTERM)
        return take(self, *arguments, **options)

    for name in ("same", "other"):
        taken.clear()
        with mock.patch.object(TrainingStep, "take", stopping):
            assert run(settings, tmp_path / name).code == 143
        assert f"Continue with run_dir={tmp_path / name}\n" in capsys.readouterr().out
    assert "cannot continue" in str(run(settings, tmp_path / "same", "seed=1"))
    run(settings, tmp_path / "same")
    assert_same_end(tmp_path / "calm", tmp_path / "same")
    assert race_of(tmp_path / "same") == race_of(tmp_path / "calm")
    run_ranks(2, run, settings, tmp_path / "other")
    assert race_of(tmp_path / "other")["winner"] == race_of(tmp_path / "calm")["winner"]


def test_typed_settings_beat_the_recipes_and_alike_ones_race_once(settings, tmp_path):
    run(settings, tmp_path, "optimizer=adam", "model.norm=none", "trainer.batch_size=100")
    race = race_of(tmp_path)
    assert [it["steps"] for it in race["recipes"].values()] == [12, 12]
    assert "rmsprop" not in race["command"] and "optimizer=adam" in race["command"]


def test_a_large_log_races_on_a_sample_and_trains_one_member(settings, tmp_path):
    settings += write_log(tmp_path / "log.csv", rows=600)[1:2]
    with open_trainer(config_of(settings, tmp_path / "run", "race.rows=100")) as trainer:
        assert trainer.step.loader.rows > 400 and len(trainer.step.model.module.members) == 1
        assert trainer.step.tables.shapes["user"][1] == 16
        sample = racing.Sample(trainer.data, 100)
        numbers = [
            it.loader("train", 600, shuffle=False).batch(0).numbers for it in (sample, trainer.data)
        ]
        assert np.isin(numbers[0][:100], numbers[1]).all() and len(numbers[0][:100].unique()) == 100
    assert {it["steps"] for it in race_of(tmp_path / "run")["recipes"].values()} == {3 * 7}


def test_a_loser_is_dropped_and_a_diverging_recipe_left_behind(settings, tmp_path):
    idle = "['optimizer.lr=0','dense_optimizer.lr=0']"
    recipes = f"race.recipes={{idle:{idle},wild:['dense_optimizer.lr=1e30']}}"
    run(settings, tmp_path, recipes, "trainer.epochs=6", "trainer.patience=null")
    found = race_of(tmp_path)["recipes"]
    assert found["idle"]["dropped"] and found["idle"]["steps"] * 2 == found["no_penalty"]["steps"]
    assert found["wild"] == {}


@pytest.mark.parametrize(
    ("scores", "hopeless"),
    [
        ([0.6, 0.6], False),
        ([0.6, 0.6, 0.6], True),
        ([0.6, 0.61, 0.63], False),
        ([0.8, 0.7, 0.6], False),
    ],
)
def test_a_slow_starter_that_still_gains_stays_in(scores, hopeless):
    assert racing.is_hopeless(scores, 0.75) == hopeless


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["data.valid_fraction=0"], "races on a validation split"),
        (["data.stream=true", "trainer.epochs=1"], "Leave data.stream out"),
        (["data.label=null"], "label"),
        (["race.recipes.mine=['optimizer.rate=1']"], "race's recipe mine"),
        (["race.recipes.mine=['data.min_count=5']"], "all recipes must share"),
        (["trainer.micro_batches=2"], "race's recipe strong_penalty"),
    ],
)
def test_what_cannot_race_is_refused_before_a_folder_is_made(settings, tmp_path, more, said):
    assert said in str(run(settings, tmp_path / "run", *more)) and not (tmp_path / "run").exists()


def test_a_warm_start_on_a_few_rows_keeps_what_the_model_knew(settings, tmp_path):
    settings += ["race.recipes.no_penalty=['optimizer.lr=0']"]
    recipe = [it for it in settings if it != "trainer.epochs=3"]
    run(settings, tmp_path / "parent")
    assert race_of(tmp_path / "parent")["winner"] != "no_penalty"
    few = write_log(tmp_path / "few.csv", rows=12, seed=1)[1]
    start = f"init_from={checkpoint_at(tmp_path / 'parent').folder}"
    for _ in range(2):
        assert run(recipe, tmp_path / "warm", few, start)["epochs"] == 1
    before, after = (checkpoint_at(tmp_path / it).identity for it in ("parent", "warm"))
    key = "tables.user.optimizer.weight_decay"
    assert after[key] == pytest.approx(before[key], rel=1e-3)
    more = write_log(tmp_path / "more.csv", rows=3000, seed=2)[1]
    with open_trainer(config_of(settings, tmp_path / "more", more, start)) as trainer:
        assert trainer.step.settings.batch_size == 128


def test_a_users_own_recipe_beats_the_races(settings, tmp_path):
    (tmp_path / "experiment").mkdir()
    own = "defaults: [auto, _self_]\nmodel: {norm: none, members: 2}\ntrainer: {batch_size: 50}"
    (tmp_path / "experiment/mine.yaml").write_text(own)
    given = ["experiment=mine", *settings[1:], "race.rows=100", f"run_dir={tmp_path}/run"]
    given += write_log(tmp_path / "log.csv", rows=600)[1:2]
    recsys.train(given, config_dir=tmp_path)
    found = checkpoint_at(tmp_path / "run").identity
    keys = "model.norm", "model.members", "trainer.batch_size", "tables.user.dim"
    assert [found[it] for it in keys] == ["none", 2, 50, 64]
