"""12 steps equal 7, a restart and 5. One run has a table for every rule and step mode."""

import shutil
from itertools import chain
from unittest import mock

import pytest
import torch

from recsys import distributed
from recsys.config import options
from recsys.training.objectives.ranking import Ranking
from tests.support.ranks import run_ranks
from tests.support.runs import (
    TRAIN_ROWS,
    assert_same_end,
    checkpoint_at,
    lines_of,
    run,
    tensors_of,
    write_log,
)

ENSEMBLE = "ensemble_rowwise_adagrad"
MODES = ("scaling", "nesterov", "ema")
RULES = [rule for rule in options("optimizer") if rule not in ("custom", ENSEMBLE)]
TABLES = [*RULES, *MODES]
STATEFUL = ("model.norm=batch", "schedule=cosine", "schedule.warmup_steps=3", "trainer.log_every=3")


def _settings(log):
    settings = [*write_log(log, ids=TABLES), *STATEFUL, "trainer.max_steps=12"]
    settings += [f"tables.{rule}.optimizer={rule}" for rule in RULES]
    for mode in MODES:
        rule = f"tables.{mode}.optimizer"
        settings += [f"{rule}={ENSEMBLE}", f"{rule}.step_mode={mode}"]
        settings += [f"{rule}.step_ema=2", f"{rule}.step_swap=4"]
    return settings


def _run_and_note_rows(*arguments, **keywords):
    seen, loss = [], Ranking.loss

    def noting(self, module, batch):
        seen.append(batch.numbers[batch.mask, 0].tolist())
        return loss(self, module, batch)

    with mock.patch.object(Ranking, "loss", noting):
        end = run(*arguments, **keywords)
    return end, [list(chain(*step)) for step in zip(*distributed.gather_objects(seen), strict=True)]


def _straight_and_stopped(settings, root):
    return (
        _run_and_note_rows(settings, root / "straight"),
        _run_and_note_rows(settings, root / "stopped", signal_at=7),
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folders' root, and for each run its summary and the rows of each step."""
    root = tmp_path_factory.mktemp("runs")
    settings = _settings(root / "log.csv")
    straight, (end, before) = run_ranks(2, _straight_and_stopped, settings, root)[0]
    assert end.code == 143 and checkpoint_at(root / "stopped").step == 7
    results = {"straight": straight}
    plans = {
        2: (),
        1: ("placement.state=disk", "backend=portable"),
        3: (
            "sharding=row_wise",
            "tables.adam.sharding=column_wise",
            "tables.ema.sharding=data_parallel",
        ),
    }
    for ranks, plan in plans.items():
        folder = shutil.copytree(root / "stopped", root / str(ranks))
        summary, after = run_ranks(ranks, _run_and_note_rows, settings, folder, *plan)[0]
        results[ranks] = summary, before + after
    return root, results


@pytest.mark.parametrize("ranks", [2, 1, 3])
@pytest.mark.parametrize("prefix", [*(f"tables.{name}." for name in TABLES), "dense"])
def test_twelve_steps_equal_seven_a_restart_and_five(runs, ranks, prefix):
    root, _ = runs
    expected, found, at_seven = (
        {k: v for k, v in tensors_of(checkpoint_at(root / name)).items() if k.startswith(prefix)}
        for name in ("straight", str(ranks), "stopped")
    )
    assert any(not torch.equal(expected[key], at_seven[key]) for key in expected)
    tolerance = {"rtol": 0, "atol": 0} if ranks == 2 else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("ranks", [2, 1, 3])
def test_each_row_is_seen_once_an_epoch(runs, ranks):
    _, results = runs
    steps = results[ranks][1]
    assert steps == results["straight"][1] and len(steps) == 12
    for epoch in (steps[:5], steps[5:10]):
        rows = [row for step in epoch for row in step]
        assert len(rows) == len(set(rows)) == TRAIN_ROWS


def test_the_metrics_and_summary_are_those_of_the_unbroken_run(runs):
    root, results = runs
    assert lines_of(root / "2") == lines_of(root / "straight")
    for key in ("steps", "best_step", "valid", "test"):
        assert results[2][0][key] == results["straight"][0][key]
    for ranks in (1, 3):
        shapes = [
            [(line["step"], list(line)) for line in lines_of(root / name)]
            for name in (str(ranks), "straight")
        ]
        assert shapes[0] == shapes[1]


def _with_and_without_a_restart(settings, root):
    def noisy(*arguments, loss=Ranking.loss):
        return loss(*arguments) * torch.rand(())

    with mock.patch.object(Ranking, "loss", noisy):
        run(settings, root / "straight")
        run(settings, root / "broken", signal_at=7)
        torch.manual_seed(1)
        run(settings, root / "broken")


def test_three_ranks_bf16_storage_and_torchs_generator_continue_bit_for_bit(tmp_path):
    """With three ranks the order of a gradient's sum matters, and bf16 rounds at random."""
    settings = [*write_log(tmp_path / "log.csv"), *STATEFUL, "trainer.max_steps=12", "dtype=bf16"]
    run_ranks(3, _with_and_without_a_restart, settings, tmp_path)
    assert_same_end(tmp_path / "broken", tmp_path / "straight")


def _extended(settings, root):
    straight = run(settings, root / "straight", "trainer.epochs=3")
    ends = [run(settings, root / "longer", f"trainer.{n}") for n in ("max_steps=7", "epochs=3")]
    return straight, *ends, run(settings, root / "longer", "trainer.epochs=3")


def test_a_finished_run_extends(tmp_path):
    settings = write_log(tmp_path / "log.csv")
    straight, short, longer, again = run_ranks(1, _extended, settings, tmp_path)[0]
    assert (short["steps"], longer["steps"]) == (7, 15) and again == longer
    assert all(longer[key] == straight[key] for key in ("best_step", "valid", "test"))
    assert_same_end(tmp_path / "longer", tmp_path / "straight")
    assert [line["step"] for line in lines_of(tmp_path / "longer")] == [5, 5, 7, 7, 10, 10, 15, 15]


CHANGES = {
    "tables.user.dim=4": "tables.user.dim: was 8, now 4",
    "optimizer=adam": "tables.user.optimizer: was RowwiseAdagrad, now Adam",
    "tables.item.optimizer.lr=0.123": "tables.item.optimizer.lr: was",
    "dense_optimizer=sgd": "dense_optimizer._target_: was torch.optim.Adam",
    "data.min_count=3": "data.min_count: was 1, now 3",
    "trainer.batch_size=8": "trainer.batch_size: was 16, now 8",
    "tables.item.init=normal": "tables.item.init: was Uniform, now Normal",
    "seed=1": "seed: was 0, now 1",
    "model.dropout=0.1": "dropout: was 0.2, now 0.1",
    "dtype=bf16": "tables.user.dtype.weight: was float32, now bfloat16",
}


def _try_changes(settings, folder, log):
    def files():
        paths = [path for path in folder.rglob("*") if path.is_file() and path.name[0] != "."]
        return {path: path.read_bytes() for path in paths}

    run(settings, folder, "trainer.max_steps=2")
    before = files()
    refusals = {change: str(run(settings, folder, change)) for change in CHANGES}
    write_log(log, seed=1)
    return refusals, str(run(settings, folder)), files() == before


def test_a_change_is_refused_by_name_and_touches_nothing(tmp_path):
    log = tmp_path / "log.csv"
    refusals, other_data, untouched = run_ranks(
        1, _try_changes, write_log(log), tmp_path / "run", log
    )[0]
    for change, expected in CHANGES.items():
        assert expected in refusals[change]
    assert "optimizer.beta1" not in refusals["optimizer=adam"]
    assert "data.path: was" in other_data and untouched
