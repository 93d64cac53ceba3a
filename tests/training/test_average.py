"""Whole runs with `trainer.average`, and with rules that catch idle rows up."""

import numpy as np
import pytest
import torch

import recsys
from recsys.app.scoring import evaluate, export
from recsys.app.training import open_trainer
from recsys.training.average import DenseAverage
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, checkpoint_at, config_of, run, tensors_of, write_log

EACH_STEP = ["checkpoint.every=1", "checkpoint.keep=99", "trainer.max_steps=6"]
PENALTY = ["optimizer=rowwise_rmsprop", "optimizer.lr=0.02", "optimizer.weight_decay=0.2"]
PENALTY += ["optimizer.eps=0.05"]


@pytest.fixture
def settings(tmp_path):
    return [*write_log(tmp_path / "log.csv"), "trainer.batch_size=6", "dense_optimizer.lr=0.02"]


def _scores(folder):
    export(folder, folder / "export")
    rows = [{"user": f"id{n}", "item": f"id{n * 5 % 14}", "x": n / 9} for n in range(14)]
    return recsys.Scorer.load(folder / "export").score(rows)


def test_the_export_is_the_average_of_a_plain_runs_steps(settings, tmp_path):
    run(settings, tmp_path / "plain", *EACH_STEP)
    run(settings, tmp_path / "averaged", *EACH_STEP, "trainer.average=0.5")
    steps = [tensors_of(checkpoint_at(tmp_path / "plain", it)) for it in range(1, 7)]
    shares = 0.5 ** torch.arange(6, 0, -1) / (1 - 0.5**6)
    with open_trainer(
        config_of(settings, tmp_path / "warm", f"init_from={tmp_path}/averaged")
    ) as warm:
        found = {f"dense.{name}": it for name, it in warm.step.tables.dense_state().items()}
        for shard in warm.step.tables.shards:
            found[f"tables.{shard.table}.weight"] = shard.read(0, shard.rows)
        for key, tensor in found.items():
            expected = sum(share * it[key] for share, it in zip(shares, steps, strict=True))
            torch.testing.assert_close(tensor, expected, rtol=1e-4, atol=1e-6)
    own = tensors_of(checkpoint_at(tmp_path / "averaged"))
    assert all(torch.equal(own[key], steps[-1][key]) for key in found), "training is unchanged"
    assert np.abs(_scores(tmp_path / "averaged") - _scores(tmp_path / "plain")).max() > 1e-3


def test_batch_norms_first_variance_is_no_part_of_the_average(settings, tmp_path):
    small = ["init=normal", "init.std=0.001", "model.norm=batch", "data.numbers=[]"]
    run(settings, tmp_path, *EACH_STEP, *small, "data.ignore=[x]", "trainer.average=0.9")
    stored = tensors_of(checkpoint_at(tmp_path))
    (key,) = (it for it in stored if it.startswith("average.") and it.endswith("running_var"))
    assert stored[key].max() < 0.05 < 0.5 < stored[key.replace("average.", "dense.")].min()


def test_a_stopped_run_continues_bit_for_bit(settings, tmp_path):
    more = [*PENALTY, "trainer.average=true", "dense_optimizer=muon", "trainer.epochs=2"]
    calm = run(settings, tmp_path / "calm", *more)
    assert run(settings, tmp_path / "stopped", *more, signal_at=15).code == 143
    assert run(settings, tmp_path / "stopped", *more)["valid"] == calm["valid"]
    assert_same_end(tmp_path / "calm", tmp_path / "stopped")
    refused = run(settings, tmp_path / "calm", *more, "trainer.average=0.5")
    assert "trainer.average: was" in str(refused)


PLANS = [
    ("sharding=row_wise", "placement=disk"),
    ("sharding=data_parallel", "placement=device"),
    ("sharding=table_wise", "placement=host_state"),
]


def _each_plan(settings, folder, signal_at):
    for number, plan in enumerate(PLANS):
        run(settings, folder / str(number), *plan, signal_at=signal_at)


@pytest.mark.parametrize("rule", [PENALTY, ["optimizer.half_life=2"]], ids=["penalty", "half_life"])
def test_idle_rows_equal_reach_all_on_any_plan_and_across_a_stop(settings, tmp_path, rule):
    settings += [*rule, "schedule=cosine", "schedule.warmup_steps=3", "trainer.max_steps=10"]
    run(settings, tmp_path / "swept", "optimizer.reach=all")
    run_ranks(2, _each_plan, settings, tmp_path, 4)
    _each_plan(settings, tmp_path, None)
    expected = _scores(tmp_path / "swept")
    for number in range(len(PLANS)):
        np.testing.assert_allclose(_scores(tmp_path / str(number)), expected, atol=2e-5)


@pytest.mark.parametrize("value", ["1.0", "-0.5", "ema"])
def test_a_bad_decay_is_refused(settings, tmp_path, value):
    assert "trainer.average" in str(run(settings, tmp_path / "run", f"trainer.average={value}"))


def test_a_stream_tests_and_publishes_the_average(settings, tmp_path):
    write_log(log := tmp_path / "later.csv", seed=1)
    more = ["data.stream=true", f"data.test_path={log}", f"export.path={tmp_path}/served"]
    more += ["trainer.average=0.9", "trainer.max_steps=12"]
    summary = recsys.train([*settings, *more, f"run_dir={tmp_path}/run"])
    for source in ("run", "served"):
        found = evaluate(tmp_path / source, log)
        assert found["logloss"] == pytest.approx(summary["test"]["logloss"], abs=1e-5)


def test_a_mask_is_left_out_of_the_average():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    average = DenseAverage(model, model.state_dict(), 0.9)
    average.add()
    assert set(average.snapshot()[0]) == {"average.weight", "average.bias"}


def test_a_new_stream_has_a_half_life_and_one_that_has_begun_keeps_its_rule(settings, tmp_path):
    def half_life(name, *more):
        assert run([*settings, "data.stream=true"], tmp_path / name, *more)["steps"]
        return checkpoint_at(tmp_path / name).identity["tables.user.optimizer.half_life"]

    assert half_life("new", "trainer.max_steps=1") == half_life("new") == 500
    assert half_life("old", "trainer.max_steps=1", "optimizer.half_life=null") is None
    assert half_life("old") is None
    named = config_of(settings, tmp_path, "data.stream=true", "tables.user.backend=fbgemm")
    assert named.optimizer.half_life is None
