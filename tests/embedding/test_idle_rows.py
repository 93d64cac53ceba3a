"""Rules with an `idle`, and the moving average, beside a sweep of the whole table at each step."""

from dataclasses import dataclass, replace

import pytest
import torch

from recsys import optim
from recsys.embedding import Dtypes, TableOptions, Uniform, shard
from recsys.errors import UserError
from tests.support.lookups import (
    FULL_BACKENDS,
    assert_near,
    make_lookup,
    oracle_output,
    random_bags,
    weights_of,
)


@dataclass(frozen=True)
class Fading(optim.Rule):
    """It reads both clocks, and has a state as wide as the row."""

    states = {"m": "full"}  # noqa: RUF012

    def update(self, w, g, state, lr, step):
        state["m"].lerp_(g, 0.3)
        w -= lr * g * (1 + state["m"].abs())
        w -= lr * 0.1

    def idle(self, w, state, steps, lr):
        state["m"] *= 0.7**steps
        w -= lr * 0.1


@dataclass(frozen=True)
class Spinning(optim.Rule):
    """Its lookup reduces over the row."""

    def update(self, w, g, state, lr, step):
        w -= lr * g
        w += (w.mean(1, keepdim=True) - w) * 0.2

    def idle(self, w, state, steps, lr):
        w += (w.mean(1, keepdim=True) - w) * (1 - 0.8**steps)


RULES = {
    "rmsprop": optim.RowwiseRmsprop(lr=0.05, beta=0.8, eps=0.1, weight_decay=0.4),
    "half_life": optim.RowwiseAdagrad(half_life=2),
    "ensemble": optim.EnsembleRowwiseAdagrad(step_ema=2, step_swap=3, half_life=2),
    "own": Fading(lr=0.1),
    "reducing": Spinning(lr=0.1),
}
everywhere = pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)


def _lookup(where, rule, pooled=True, **options):
    return make_lookup(where, [(40, 12)], pooled=pooled, optimizer=rule, **options)


def _step(lookups, generator, factor=1.0, batch_size=3):
    """The same step for all, whose outputs must agree."""
    bags, outputs = random_bags(lookups[0], generator, batch_size), []
    for lookup in lookups:
        lookup.shards[0].hyper["lr"] = lookup.shards[0].rule.lr * factor
        outputs.append(lookup(bags))
    grad = torch.randn(outputs[0].shape, generator=generator).to(outputs[0].device)
    for out in outputs:
        out.backward(grad)
    return [out.detach().cpu().double() for out in outputs]


@everywhere
@pytest.mark.parametrize("name", RULES)
def test_a_rule_equals_its_own_reach_all_under_any_schedule(where, name, monkeypatch):
    monkeypatch.setattr(shard, "STEPS_PER_REWIND", 5)
    rule, generator = RULES[name], torch.Generator().manual_seed(0)
    lazy, swept = _lookup(where, rule), _lookup(("portable", where[1]), replace(rule, reach="all"))
    for factor in (0.1, 1, 2, 0, 0.5, 1, 1, 0.01, 3, 1, 0.3, 1):
        assert_near(*_step([lazy, swept], generator, factor, 30 if factor == 2 else 3))
        others = random_bags(lazy, generator)
        assert_near(lazy(others, training=False), swept(others, training=False).cpu().double())
    for array in ("weight", *rule.states):
        assert_near(weights_of(lazy, array)[0], weights_of(swept, array)[0].double())


@everywhere
@pytest.mark.parametrize("rule", [optim.Adam(lr=0.1), RULES["rmsprop"]], ids=lambda it: it.name)
@pytest.mark.parametrize("pooled", [True, False])
def test_evaluation_sees_the_average_of_every_steps_table(where, rule, pooled, monkeypatch):
    monkeypatch.setattr(shard, "STEPS_PER_REWIND", 5)
    averaged, plain = _lookup(where, rule, pooled, average=0.8), _lookup(where, rule, pooled)
    assert_near(weights_of(averaged)[0], weights_of(plain)[0].double())
    generator, total = torch.Generator().manual_seed(0), 0
    for step in range(1, 13):
        assert_near(*_step([averaged, plain], generator))
        total = 0.8 * total + 0.2 * weights_of(plain)[0].double()
        expected, others = total / (1 - 0.8**step), random_bags(plain, generator)
        assert_near(averaged(others, training=False), oracle_output(plain, [expected], others))
    assert_near(weights_of(averaged)[0], expected)


@everywhere
def test_bf16_rows_decay_as_fp32_ones_do(where):
    options = {"init": Uniform(0.5, 1.0)}
    narrow = _lookup(where, RULES["rmsprop"], dtype=Dtypes("bf16", "bf16"), **options)
    wide, generator = _lookup(where, RULES["rmsprop"], **options), torch.Generator().manual_seed(0)
    for _ in range(8):
        torch.testing.assert_close(*_step([narrow, wide], generator), rtol=0.03, atol=0.02)
    assert weights_of(wide)[0].abs().mean() < 0.4


def test_an_idle_that_is_wrong_for_no_steps_or_cannot_be_traced_is_refused():
    class Always(Fading):
        def idle(self, w, state, steps, lr):
            w *= 0.5

    class Looping(Fading):
        def idle(self, w, state, steps, lr):
            for _ in range(int(steps.max())):
                w *= 0.5

    with pytest.raises(UserError, match="idle for 0 steps"):
        TableOptions(Always())
    with pytest.raises(UserError, match=r"its idle\(\) .* reach=all"):
        TableOptions(Looping())
    assert TableOptions(Looping(reach="all")).rule == Looping(reach="all")
