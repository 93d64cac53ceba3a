import json
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from recsys import cli
from recsys.app import sweep
from recsys.app.sweeping import compare
from recsys.app.trials import Trial
from recsys.config import compose
from recsys.config.command import CommandLine
from recsys.config.library import Library
from recsys.config.overrides import parse
from recsys.errors import UserError
from recsys.optim import SGD, Adam
from tests.support.jobs import SMALL, SMALL_DATA, commands

SWEEP = ["train", "--multirun", *SMALL, *SMALL_DATA, "trainer.max_steps=3"]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def stored(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def table(*summaries):
    trials = [Trial(n, "", {"seed": str(n)}, {"steps": 2, **it}) for n, it in enumerate(summaries)]
    text = compare(trials)
    return [line.split() for line in text.splitlines() if line.strip(" ─")]


def test_each_run_shows_its_own_metric_in_the_parts_that_it_has():
    assert table(
        {"test": {"rmse": 1.5, "mae": 1.0, "rows": 9}},
        {"watched": "recall@5", "valid": {"recall@5": 0.25, "users": 3}},
        {},
    ) == [
        ["run", "seed", "steps", "valid", "recall@5", "test", "rmse"],
        ["0", "0", "2", "1.5000"],
        ["1", "1", "2", "0.2500"],
        ["2", "2", "2"],
    ]


def test_a_sweep_with_no_validation_ends_with_its_table_and_report(tmp_path):
    parts = ["data.valid_fraction=0", "data.test_fraction=0,0.2", "trainer.max_steps=2"]
    sweep = ["train", "--multirun", *SMALL, *SMALL_DATA, *parts, "run_dir=sweep"]
    [results] = commands(1, sweep, ["export", "sweep/0", "small", "--int8"])
    assert [status for status, _, _ in results] == [0, 0]
    assert "test auc   test logloss" in results[0][1]
    assert "What int8 costs was not measured" in results[1][1]
    page = (tmp_path / "sweep/report.html").read_text()
    assert "the last weights of a run with no validation split" in page
    assert "A star marks" not in page
    assert "no winner, since no run had a validation split" in results[0][1]


def test_a_sweep_is_the_product_of_its_choices_as_they_were_typed():
    typed = ["seed=range(2)", "tables.ü*.dim=08,16", "model.hidden=[8,4],[2]", "data.path=é,0.10"]
    sweep = CommandLine(parse([*typed, "data.label=1e3"]), Library(), multirun=True)
    grid = [{it.key: it.text for it in job} for job in sweep.grid()]
    overrides = OverridesParser.create().parse_overrides(sweep.overrides())
    spelled = [
        [f"{it.get_key_element()}={text}" for text in it.sweep_string_iterator()]
        for it in overrides
        if it.is_sweep_override()
    ]
    assert [sweep.chosen(job) | {"data.label": "1e3"} for job in product(*spelled)] == grid
    assert len(grid) == 16
    assert list(grid[0].values()) == ["0", "08", "[8,4]", "é", "1e3"]
    assert list(grid[-1].values()) == ["1", "16", "[2]", "0.10", "1e3"]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("choice('may export.csv','a,b.csv')", ["may export.csv", "a,b.csv"]),
        ("choice(día 1.csv,k=1/it's (2,3).csv)", ["día 1.csv", "k=1/it's (2,3).csv"]),
        ("sort('b c','a\\b')", ["a\\b", "b c"]),
        ("1.1,1.10,true", ["1.1", "1.10", "true"]),
        ("choice(null,007,'null')", [None, "007", "null"]),
        ("\\${x},s${seed}", ["${x}", "s0"]),
    ],
)
@pytest.mark.parametrize("sweeper", ["basic", pytest.param("optuna", marks=pytest.mark.services)])
def test_each_run_gets_its_text_as_typed(typed, values, sweeper, monkeypatch):
    line = ["data=file", "data.path=é,", f"data.valid_path={typed}"]
    runs = configs_of_a_sweep(line, sweeper, monkeypatch)
    assert {(it.data.path, it.data.valid_path) for it in runs} == {("é,", it) for it in values}


@pytest.mark.parametrize("sweeper", ["basic", pytest.param("optuna", marks=pytest.mark.services)])
def test_a_swept_option_drops_the_recipes_keys_and_takes_the_typed_ones(sweeper, monkeypatch):
    line = ["experiment=small_log", "optimizer.lr=1e-3", "optimizer=sgd,adam"]
    runs = configs_of_a_sweep([*line, "model.first=choice([8],[12,4])"], sweeper, monkeypatch)
    assert {(it.optimizer, it.model.arguments["first"]) for it in runs} == set(
        product([SGD(lr=0.001), Adam(lr=0.001)], [(8,), (12, 4)])
    )


def configs_of_a_sweep(arguments, sweeper, monkeypatch):
    """What each run would train with."""
    configs = []

    def train(config):
        configs.append(config)
        return {"score": 0.5, "watched": "auc", "valid": {"auc": 0.5}}

    monkeypatch.setattr("recsys.app.trials.train_config", train)
    monkeypatch.setattr("recsys.app.sweeping.conclude", lambda *_: None)
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid"] * (sweeper == "optuna")
    sweep([*arguments, *search])
    return configs


def test_a_quoted_list_in_a_sweep_is_refused_as_typed():
    with pytest.raises(UserError, match=r"model\.hidden\.0='\[8\]': must be a whole number"):
        sweep(['model.hidden=choice("[8]","[12,4]")'])


def test_a_sweep_outlives_a_run_that_diverges_and_its_command_repeats_the_winner():
    folders = ["hydra.sweep.dir=${now:%f}", "hydra.sweep.subdir=lr-${tables.user.optimizer.lr}"]
    line = [*SWEEP, "optimizer=sgd", "tables.user.optimizer.lr=1e30,0.50,900", *folders]
    [(status, out, err)], [silent] = commands(2, [*line, "trainer.watch=logloss"])
    assert (status, silent) == (0, (0, "", ""))
    assert "Run 0 diverged" in err
    assert ["0", "1e30", "diverged"] in [line.split() for line in out.splitlines()]
    [folder] = Path().iterdir()
    losses = {name: summary(folder / name)["valid"]["logloss"] for name in ("lr-0.5", "lr-900")}
    record = json.loads((folder / "sweep.json").read_text())
    assert record["winner"] == min(losses, key=losses.get) and len(set(losses.values())) == 2
    assert out.splitlines()[-1].strip() == record["command"]
    commands(2, shlex.split(record["command"])[1:])
    [again] = Path("runs").iterdir()
    assert summary(again)["test"] == summary(folder / record["winner"])["test"]


def test_a_sweep_compares_a_recipe_with_none():
    Path("mine.yaml").write_text("seed: 5")
    [[(status, _, err)]] = commands(1, [*SWEEP, "experiment=mine.yaml,null", "run_dir=s"])
    assert status == 0, err
    assert [stored(f"s/{number}")["seed"] for number in range(2)] == [5, 0]


def test_two_runs_never_share_a_folder():
    line = [*SWEEP, "trainer.max_steps=1,2", "run_dir=s", "hydra.sweep.subdir=${seed}"]
    [[(status, _, err)]] = commands(1, line)
    assert status == 2 and "runs 0 and 1 one folder" in err
    assert summary("s/0")["steps"] == 1


def test_the_winners_command_survives_a_comma_in_its_folder():
    commands(1, [*SWEEP, "hydra.sweep.dir='a,b'", "seed=${hydra:job.num}"])
    words = shlex.split(json.loads(Path("a,b/sweep.json").read_text())["command"])
    assert compose(words[2:]).trainer.max_steps == 3


@pytest.mark.services
class TestPlugins:
    RECIPE = """
defaults: [{override /hydra/sweeper: optuna}]
optimizer: sgd
hydra:
  mode: MULTIRUN
  sweep: {dir: search}
  sweeper:
    n_trials: 4
    n_jobs: 1
    sampler: {n_startup_trials: 2}
    params:
      optimizer.lr: tag(log, interval(0.01, 10))
      tables.u*.optimizer.lr: choice(1, 1e30)
"""

    def test_optuna_on_two_ranks_from_a_recipe_and_again_to_continue(self):
        Path("search.yaml").write_text(self.RECIPE)
        line = [word for word in SWEEP if word != "--multirun"] + ["experiment=search.yaml"]
        first, again = commands(2, line, line)[0]
        assert (first[0], again[0]) == (0, 0), first[2] + again[2]
        record = json.loads(Path("search/sweep.json").read_text())
        whole = [Path("search", run["folder"]) for run in record["runs"] if not run["diverged"]]
        assert 1 < len(whole) < len(record["runs"]) == 4
        assert again[1].count("Continuing") == len(whole)
        best = max(whole, key=lambda run: summary(run)["valid"]["auc"])
        found = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
        assert (found["best_value"], record["winner"]) == (summary(best)["valid"]["auc"], best.name)
        assert found["best_params"]["optimizer.lr"] == stored(best)["optimizer"]["lr"]
        assert summary(best)["world_size"] == 2
        commands(2, shlex.split(record["command"])[1:])
        assert summary(next(Path("runs").iterdir()))["test"] == summary(best)["test"]

    @pytest.mark.parametrize(
        ("more", "sign"), [([], 1), (["hydra.sweeper.direction=maximize"], -1)]
    )
    def test_optuna_seeks_a_low_loss(self, more, sign):
        search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "trainer.watch=logloss"]
        [[(status, _, err)]] = commands(
            1, [*SWEEP, *search, *more, "dense_optimizer.lr=interval(0.001,0.1)", "run_dir=s"]
        )
        assert status == 0, err
        lowest, other = sorted(summary(f"s/{n}")["valid"]["logloss"] for n in range(2))
        found = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
        assert sign * found["best_value"] == lowest < other

    def test_a_storage_that_optuna_cannot_use_is_refused(self, monkeypatch, capsys):
        versions = {"optuna": "2.10.1", "sqlalchemy": "2.0.0"}
        monkeypatch.setattr("recsys.app.sweeping.version", versions.get)
        search = ["hydra/sweeper=optuna", "hydra.sweeper.storage=sqlite:///study.db"]
        assert cli.main([*SWEEP, *search, "seed=choice(1,2)"]) == 2
        assert "pip install 'sqlalchemy<2'" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("launcher", "ranks"),
        [
            ("hydra/launcher=joblib hydra.launcher.n_jobs=2 optimizer.lr=1e30,0.1", 1),
            ("hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2", 2),
        ],
    )
    def test_a_launcher_runs_the_jobs_in_processes_of_its_own(self, launcher, ranks):
        line = [*SWEEP[1:], *launcher.split(), "optimizer=sgd", "run_dir=s"]
        script = Path(__file__).parents[2] / "train.py"
        result = subprocess.run([sys.executable, script, *line], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        record = json.loads(Path("s/sweep.json").read_text())
        assert [run["diverged"] for run in record["runs"]] == [True, False][ranks - 1 :]
        assert summary(Path("s", record["winner"]))["world_size"] == ranks
        assert f"Winner: run {record['winner']}" in result.stdout
