import contextlib
import io

import pytest
import torch

from recsys.app import train
from recsys.app.advice import advice, advice_on_speed
from recsys.config import compose
from recsys.features import Features, Task
from tests.support.ranks import run_ranks

CLICKS = Features(tables=(), ids=(), numbers=("x",), tasks=(Task("y"),))


def _printed_by_training(settings):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(settings)
    return printed.getvalue()


def test_a_run_with_the_defaults_names_the_recipe(tmp_path):
    [said] = run_ranks(1, _printed_by_training, ["trainer.max_steps=1", f"run_dir={tmp_path}/run"])
    assert said.count("experiment=auto") == 1


@pytest.mark.parametrize(
    ("arguments", "rows", "named"),
    [
        ("trainer.epochs=3 seed=4", 40_000, True),
        ("", 2_000, False),
        ("", 50_000_000, True),
        ("experiment=small_log", 40_000, False),
        ("model=deepfm", 40_000, False),
        ("optimizer.lr=0.02", 40_000, False),
    ],
)
def test_it_is_named_only_where_it_fits_and_nothing_else_was_chosen(arguments, rows, named):
    assert (advice(compose(arguments.split()), CLICKS, rows) is not None) == named


@pytest.mark.parametrize(
    ("arguments", "device", "has_bf16", "named"),
    [
        ("", "cpu", True, True),
        ("", "cpu", False, False),
        ("", "cuda", True, False),
        ("trainer.precision=bf16", "cpu", True, False),
        ("trainer.batch_size=64", "cpu", True, False),
    ],
)
def test_bf16_is_named_where_it_would_pay(arguments, device, has_bf16, named, monkeypatch):
    monkeypatch.setattr("recsys.kernels.processor.BF16", has_bf16)
    model = torch.nn.Linear(512, 512)
    said = advice_on_speed(compose(arguments.split()), model, torch.device(device))
    assert ("trainer.precision=bf16" in (said or "")) == named
