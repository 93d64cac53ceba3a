"""Which rules get a program, and that finding out leaves a rule as it was."""

import pytest
import torch

from recsys import optim
from recsys.kernels.rules.program import Program
from recsys.optim.tracing import recording, trace
from tests.support import own_rules
from tests.support.oracle import RULES

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", RULES)
def test_a_built_in_rule_has_one_program_for_any_rate_step_and_width(name):
    rule = RULES[name]()
    program = trace(rule, 16)
    assert isinstance(program, Program)
    assert recording(rule, 10, 0.7, 12345)[0] == program


def test_settings_are_numbers_that_the_program_is_given():
    rules = optim.Adam(beta1=0.5, eps=0.1), optim.Adam(beta1=0.8, eps=1e-3)
    (one, numbers), (other, other_numbers) = (recording(rule, 8, 0.1, 3) for rule in rules)
    assert one.digest == other.digest and numbers != other_numbers


@pytest.mark.parametrize(("rule", "reason"), own_rules.UNTRACEABLE.items())
def test_a_rule_with_no_faithful_program_says_why(rule, reason):
    assert reason in trace(rule(), 8)


def test_tracing_changes_no_state_and_draws_no_random_number():
    rule, calls, generator = (
        own_rules.Remembers(lr=0.3),
        next(own_rules._CALLS),
        torch.get_rng_state(),
    )
    for each in (rule, own_rules.CountsCalls(lr=0.3), own_rules.Noisy(lr=0.3)):
        trace(each, 8)
    assert rule.rates == [] and next(own_rules._CALLS) == calls + 1
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_rule_that_treats_real_tensors_differently_gets_no_program():
    rule = own_rules.rule_of(lambda w, g: g * (2 if isinstance(g, torch.Tensor) else 3))
    assert "other results on tensors" in trace(rule, 8)
