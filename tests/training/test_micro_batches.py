"""`trainer.micro_batches` gives the result of one pass."""

import pytest
import torch

from recsys.app.training import open_trainer
from recsys.errors import UserError
from recsys.models import DCNv2
from tests.life_cycle.axes import PLAIN, settings_of, write_files
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_end,
    checkpoint_at,
    config_of,
    lines_of,
    run,
    tensors_of,
    write_log,
)

CASES = {
    "dropout and weighted lists": ({"feature": "list"}, ["model.dropout=0.3"]),
    "two collections and all rows": ({"model": "deepfm", "optimizer": "adam", "reach": "all"}, []),
    "sequences": ({"model": "din", "sharding": "row_wise"}, ["model.activation=relu"]),
    "missing labels and growing": (
        {"model": "mmoe", "label": "some missing", "vocabulary": "lru"},
        [],
    ),
    "ensemble": ({"optimizer": "ensemble_rowwise_adagrad", "sharding": "data_parallel"}, []),
}


class Reordering(DCNv2):
    def forward(self, batch):
        batch.ids = batch.ids.permute(list(range(len(batch.ids.keys()))))
        return super().forward(batch)


def _with_and_without(folder):
    for name, (case, more) in CASES.items():
        settings = [*settings_of(PLAIN | case, folder), *more, "trainer.clip_grad_norm=0.1"]
        settings += ["trainer.batch_size=50", "trainer.max_steps=4", "trainer.log_every=1"]
        for parts in (1, 4):
            summary = run(settings, folder / name / str(parts), f"trainer.micro_batches={parts}")
            assert isinstance(summary, dict), summary


def test_weights_state_and_metrics_are_those_of_one_pass(tmp_path):
    write_files(tmp_path)
    run_ranks(2, _with_and_without, tmp_path)
    for name in CASES:
        one, four = (tmp_path / name / parts for parts in "14")
        assert checkpoint_at(one).values == checkpoint_at(four).values
        torch.testing.assert_close(*(tensors_of(checkpoint_at(it)) for it in (one, four)))
        for ours, theirs in zip(lines_of(four), lines_of(one), strict=True):
            part = "train" if "train" in ours else "valid"
            assert ours[part] == pytest.approx(theirs[part], rel=1e-4), name


def _stopped_and_not(settings, folder):
    run(settings, folder / "stopped", signal_at=2)
    return [run(settings, folder / name) for name in ("stopped", "straight")]


def test_a_run_in_passes_continues_exactly(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "trainer.micro_batches=3", "trainer.max_steps=5"]
    run_ranks(3, _stopped_and_not, settings, tmp_path)
    assert_same_end(tmp_path / "stopped", tmp_path / "straight")


def _limits(settings, folder):
    return [
        run(settings, folder / str(number), *more.split())
        for number, more in enumerate(
            [
                "model.norm=batch",
                f"model._target_={__name__}.Reordering",
                "trainer.micro_batches=17",
            ]
        )
    ]


def test_what_needs_the_whole_batch_is_refused(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "trainer.micro_batches=4", "trainer.max_steps=1"]
    [ends] = run_ranks(1, _limits, settings, tmp_path)
    for end, reason in zip(ends, ["model.norm=none", "batch.ids", "exceed"], strict=True):
        assert isinstance(end, UserError) and reason in str(end)


def _rows_seen(settings, folder):
    seen = []
    with open_trainer(config_of(settings, folder)) as trainer:
        model = trainer.step.model.module
        model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0].mask)))
        trainer.fit()
    return seen


def test_the_model_never_sees_more_than_a_part_not_even_to_evaluate(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "trainer.micro_batches=4", "trainer.max_steps=1"]
    [seen] = run_ranks(1, _rows_seen, settings, tmp_path / "run")
    assert max(seen) == 4 and len(seen) == 4 + 3 + 3
