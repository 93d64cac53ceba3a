import math

import numpy as np
import pytest
import torch

from recsys import optim
from recsys.errors import SettingError
from recsys.optim import EnsembleRowwiseAdagrad as Ensemble
from recsys.optim import Schedule
from recsys.optim.backlog import EVENTS_PER_SWEEP, Timeline
from tests.support.oracle import RULES

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("lr", [-0.1, math.nan, math.inf])
def test_every_rule_checks_its_rate(name, lr):
    with pytest.raises(SettingError, match=f"lr={lr}"):
        RULES[name](lr=lr)


@pytest.mark.parametrize(
    ("kind", "key", "value", "others"),
    [
        (optim.Adagrad, "eps", 0.0, {}),
        (optim.Adam, "beta2", 1.0, {}),
        (optim.Adam, "weight_decay_mode", "l1", {}),
        (optim.SGD, "reach", "some", {}),
        (optim.RowwiseAdagrad, "weight_decay_mode", "l1", {}),
        (optim.RowwiseAdagrad, "max_norm", 0.0, {}),
        (optim.Ftrl, "l1", -1.0, {}),
        (optim.LarsSGD, "momentum", 1.5, {}),
        (Ensemble, "step_mode", 3, {}),
        (Ensemble, "step_mode", True, {}),
        (Ensemble, "step_swap", 0, {}),
        (Ensemble, "step_start", 0, {"ema_reset": "periodic"}),
        (Ensemble, "step_ema_coef", -0.5, {"step_mode": "ema"}),
        (Schedule, "warmup_steps", -1, {}),
        (Schedule, "gamma", 0.1, {"kind": "cosine"}),
        (Schedule, "patience", 0, {"kind": "plateau"}),
        (Schedule, "patience", 2, {"kind": "step"}),
    ],
)
def test_a_bad_value_is_named(kind, key, value, others):
    with pytest.raises(SettingError) as caught:
        kind(**{key: value}, **others)
    assert (caught.value.key, caught.value.value) == (key, value)


@pytest.mark.parametrize("name", RULES)
def test_reaching_all_rows_for_nothing_is_warned_of(name):
    rule, w = RULES[name](lr=0.1, reach="all"), torch.ones(1, 4)
    state = {key: torch.ones(1, 1 if kind == "row" else 4) for key, kind in rule.states.items()}
    rule.update(w, torch.zeros(1, 4), state, 0.1, 2)
    assert bool(rule.warnings(100)) == torch.equal(w, torch.ones(1, 4))
    assert optim.RowwiseAdagrad(weight_decay=0.1, reach="all").warnings(100) == []


def test_step_modes_go_by_name_or_number():
    for number, name in enumerate(["scaling", "nesterov", "ema"]):
        assert Ensemble(step_mode=number) == Ensemble(step_mode=name)
        assert Ensemble(step_mode=name).warnings(10) == []


@pytest.mark.parametrize(
    ("rule", "phrase"),
    [
        (Ensemble(step_ema=200, step_swap=200), "never changes the weights"),
        (Ensemble(step_mode="scaling", step_ema=4, step_swap=6), "swaps zeros"),
        (Ensemble(ema_init="zeros", step_ema=4, step_swap=2), "swaps zeros"),
        (Ensemble(step_mode="nesterov", step_ema_coef=0.5), "negative coefficient"),
    ],
)
def test_the_ensemble_warns(rule, phrase):
    (warning,) = rule.warnings(100)
    assert phrase in warning


def test_a_restarted_timeline_has_the_same_backlog_past_a_sweep():
    rule = Ensemble(step_mode="nesterov", step_ema=1, step_swap=2)
    running = Timeline(rule)
    for step in range(EVENTS_PER_SWEEP - 2, EVENTS_PER_SWEEP + 9):
        assert running.during(step).full == (step == EVENTS_PER_SWEEP)
    restarted = Timeline(rule).after(step)
    assert restarted.stamp == 8
    assert np.array_equal(restarted.matrices, running.after(step).matrices)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            Schedule("step", every=3, gamma=0.1),
            lambda o: torch.optim.lr_scheduler.StepLR(o, 3, 0.1),
        ),
        (
            Schedule("cosine", final=0.2),
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10, 0.2),
        ),
        (
            Schedule("polynomial", decay_steps=6),
            lambda o: torch.optim.lr_scheduler.PolynomialLR(o, 6, 2),
        ),
    ],
)
def test_schedule_matches_torch(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = theirs(optimizer)
    for step in range(1, 11):
        assert ours.factor(step, 10) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("patience", [1, 2])
def test_plateau_matches_torch(patience):
    ours = Schedule("plateau", gamma=0.5, final=0.1, patience=patience)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, "max", factor=0.5, patience=patience - 1, threshold=0, min_lr=0.1
    )
    scores = list(enumerate([1, 3, 3, 2, 4, 1, 5, 4, 4, 4, 4, 4], 1))
    for step, score in scores:
        theirs.step(score)
        assert ours.factor(step + 1, 99, scores[:step]) == optimizer.param_groups[0]["lr"]


def test_a_stall_during_the_warm_up_is_no_plateau():
    schedule, scores = Schedule("plateau", warmup_steps=2), [(1, 0.9), (2, 0.8), (3, 0.7)]
    assert (schedule.factor(3, 9, scores[:2]), schedule.factor(4, 9, scores)) == (1, 0.5)


def test_the_decay_follows_the_warm_up():
    schedule = Schedule("polynomial", warmup_steps=4, power=1.0)
    assert [schedule.factor(step, 8) for step in range(1, 9)] == [
        0.25,
        0.5,
        0.75,
        1,
        1,
        0.75,
        0.5,
        0.25,
    ]
