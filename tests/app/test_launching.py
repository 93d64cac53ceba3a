"""Hydra's flags, resolvers and folders."""

import json
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.experimental.callback import Callback

from recsys import cli
from recsys.config import compose
from tests.support.jobs import SMALL, SMALL_DATA, commands

TRAIN = ["train", *SMALL, *SMALL_DATA, "trainer.max_steps=2"]


class Noting(Callback):
    def on_job_end(self, config, job_return, **_):
        with Path("noted").open("a") as file:
            print(hydra.core.hydra_config.HydraConfig.get().job.name, config.seed, file=file)


@pytest.fixture
def shown(capsys):
    def show(*arguments):
        assert cli.main(["train", *arguments]) == 0
        out, err = capsys.readouterr()
        assert not err and not Path("runs").exists() and not Path("outputs").exists()
        return out

    return show


def test_cfg_job_prints_what_would_run_as_a_recipe(shown):
    Path("my log.yaml").write_text("path: día.csv\nlabel: '007'\n")
    arguments = ["experiment=small_log", "optimizer=sgd", "data=my log.yaml", "~init"]
    arguments += ["tables.u*.optimizer=adam", "tables.u*.optimizer.lr=0.5", "run_dir=s${seed}"]
    Path("shown.yaml").write_text(shown("--cfg", "job", *arguments))
    printed = yaml.safe_load(Path("shown.yaml").read_text())
    assert (printed["trainer"]["log_every"], printed["run_dir"]) == (50, "s${seed}")
    assert "weight_decay" not in printed["optimizer"]
    config, again = compose(arguments), compose(["experiment=shown.yaml"])
    assert (again.stored, again.tables["user"]) == (config.stored, config.tables["user"])


def test_resolve_fills_in_hydras_resolvers(shown):
    folder = "run_dir=${hydra:runtime.choices.model}-${hydra:job.name}-${seed}-${now:%%}"
    out = shown("model=fm", folder, "-c", "job", "--resolve", "--package", "run_dir")
    assert out == "fm-train-0-%\n"
    out = shown("hydra.run.dir=a-${optimizer.lr}", "--cfg", "all", "--resolve")
    assert yaml.safe_load(out)["hydra"]["run"]["dir"] == "a-0.1"
    assert "launcher:" in shown("--cfg", "hydra", "--resolve")


def test_info_and_help_know_a_users_own_files(shown):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/mine.yaml").write_text("defaults: [sgd]")
    Path("conf/own.yaml").write_text("defaults: [{optimizer: mine}, _self_]\nseed: 4")
    files = ["--config-path", "conf", "--config-name", "own"]
    assert shown(*files, "--info", "defaults").count("| optimizer/sgd ") == 1
    assert "lars_sgd, mine," in shown(*files, "--help")
    assert shown(*files, "--cfg", "job", "-p", "seed") == "4\n"
    assert "launcher:" in shown("--cfg", "hydra")


def test_a_plugins_own_groups_can_be_picked(shown):
    picks = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=random"]
    assert "RandomSampler" in shown("--cfg", "hydra", "-p", "hydra.sweeper", *picks)


def test_all_ranks_get_one_folder_and_hydra_runs_once():
    awkward = ["tables.us?r.optimizer.lr=0.5", "tables.us?r.optimizer=sgd", "init=null"]
    awkward += ["model.hidden.0=4", "dense_optimizer=nadam", "~data.features.tags", "seed=7"]
    named = ["hydra.run.dir=out/${now:%f}-${optimizer.lr}", "export.path=${hydra:run.dir}/model"]
    callback = f"+hydra.callbacks.note._target_={__name__}.Noting"
    results = commands(2, [*TRAIN, *awkward, *named, callback], [*TRAIN, "run_dir=own/${now:%f}"])
    assert [status for rank in results for status, _, _ in rank] == [0] * 4, results[0]
    [run], [other] = Path("out").iterdir(), Path("own").iterdir()
    for folder in (run, other):
        assert json.loads((folder / "summary.json").read_text())["world_size"] == 2
    assert run.name.endswith("-0.1") and (run / "model/model.json").exists()
    assert "seed=7" in yaml.safe_load((run / ".hydra/overrides.yaml").read_text())
    assert Path("noted").read_text() == "train 7\n"


def test_what_cannot_work_is_refused_on_all_ranks_with_the_way_that_does():
    mistakes = {
        "hydra.launcher.tasks_per_node=2": ["-m", "hydra/launcher=submitit_local", "seed=1,2"],
        "can't join torchrun's ranks": ["-m", "hydra/launcher=joblib"],
        "Add --multirun": ["hydra/sweeper=optuna"],
        "add hydra/sweeper=optuna": ["-m", "optimizer.lr=interval(0.1,1)"],
        "A sweep's is hydra.sweep.dir": ["-m", "hydra.run.dir=a"],
        "Give one of them": ["hydra.run.dir=a", "run_dir=b"],
        "stays in it": ["hydra.job.chdir=true"],
        "hydra.run.dirr": ["hydra.run.dirr=a"],
        "not its winner": ["-m", "seed=1,2", "export.path=served"],
        "start above 0": ["-m", "hydra/sweeper=optuna", "optimizer.lr=tag(log,interval(0,1))"],
        "Did you mean 'adam'": ["-m", "hydra/sweeper=optuna", "optimizer=choice(sgd,adm)"],
        "go with --cfg": ["--resolve"],
    }
    first, second = commands(2, *([*TRAIN, *words] for words in mistakes.values()))
    for way, (status, _, err), other in zip(mistakes, first, second, strict=True):
        assert (status, other) == (2, (2, "", ""))
        assert way in err and err.count("\n") == 1
    assert not list(Path().iterdir())


def test_a_mistake_within_a_sweeps_run_ends_the_sweep_on_all_ranks():
    line = [*TRAIN, "-m", "data.label=clicked,nothing,clicked", "run_dir=s"]
    [(status, out, err)], [other] = commands(2, line)
    assert (status, other) == (2, (2, "", ""))
    assert "nothing" in err and err.startswith("Error: ")
    assert "valid auc" in out and not Path("s/2").exists()
