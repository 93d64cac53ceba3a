"""A user's rule gives on each backend what its own Python gives."""

import os
import subprocess
import sys

import pytest
import torch

from recsys import optim
from recsys.embedding import Uniform
from recsys.embedding.backends.choice import choose_backend
from recsys.embedding.bags import Bags
from recsys.errors import UserError
from recsys.kernels.rules.for_numba import row_kernel
from tests.support import own_rules
from tests.support.lookups import (
    KERNEL_BACKENDS,
    assert_near,
    make_lookup,
    train,
    weights_of,
    whole_table,
)

pytestmark = pytest.mark.quick


def _beside_portable(where, rule, steps):
    sides = where, ("portable", "cpu")
    lookups = [make_lookup(side, [(9, 10), (9, 16)], optimizer=rule) for side in sides]
    for lookup in lookups:
        train(lookup, steps)
    for name in ("weight", *rule.states):
        for ours, expected in zip(*(weights_of(lookup, name) for lookup in lookups), strict=True):
            assert_near(ours, expected.double())


@pytest.mark.parametrize("where", KERNEL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("name", own_rules.EXPRESSIONS)
def test_each_operation_computes_what_torch_does(where, name):
    expression, device = own_rules.EXPRESSIONS[name], where[1]
    shapes = [(6, 3), (6, 21), (6, 16)]
    lookup = make_lookup(
        where, shapes, optimizer=own_rules.rule_of(expression), init=Uniform(-2, 2)
    )
    grad = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    expected = list(map(expression, weights_of(lookup), grad.split([3, 21, 16], dim=1)))
    ids, lengths = torch.arange(6).repeat(3), torch.ones(3, 6).long()
    lookup(Bags.from_lengths(ids.to(device), lengths.to(device))).backward(grad.to(device))
    for weights, wanted in zip(weights_of(lookup), expected, strict=True):
        assert_near(weights, wanted.double())


@pytest.mark.parametrize("where", KERNEL_BACKENDS, ids="-".join)
def test_any_number_of_states(where):
    _beside_portable(where, own_rules.ManyStates(lr=0.1), steps=4)


@pytest.mark.parametrize("where", KERNEL_BACKENDS, ids="-".join)
def test_a_states_old_values_outlast_a_reduction_of_its_new_ones(where):
    _beside_portable(where, own_rules.LooksBack(lr=0.1), steps=3)


@pytest.mark.parametrize("where", KERNEL_BACKENDS, ids="-".join)
def test_a_branch_that_tracing_missed_is_still_taken(where):
    with pytest.warns(UserWarning, match="something else on some steps"):
        _beside_portable(where, own_rules.TurnsLate(lr=0.1), steps=7)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("rule", "reason"), own_rules.UNTRACEABLE.items())
def test_auto_leaves_an_untraceable_rule_to_portable_and_says_why(device, rule, reason):
    backend, why = choose_backend(whole_table("t", 9, 8, device, optimizer=rule()))
    assert backend == "portable" and reason in why


def test_naming_a_kernel_for_an_untraceable_rule_is_refused():
    with pytest.raises(UserError, match="backend=cpu can't be used: warms_up branches on the step"):
        make_lookup(("cpu", "cpu"), [(9, 8)], optimizer=own_rules.WarmsUp())


def test_nothing_is_compiled_again_for_another_rate_step_setting_or_unusual_width():
    train(make_lookup(("cpu", "cpu"), [(9, 8)], optimizer=optim.Adam()), 1)
    compiled = row_kernel.cache_info().misses
    lookup = make_lookup(("cpu", "cpu"), [(9, 5)], optimizer=optim.Adam(beta1=0.3, eps=0.5))
    for lr in (1.0, 0.0, 1e-9):
        lookup.shards[0].hyper["lr"] = lr
        train(lookup, 2)
    assert row_kernel.cache_info().misses == compiled


_COMPILE = """
from recsys.kernels.rules.for_numba import row_kernel
from recsys.optim.tracing import trace
from tests.support.own_rules import rule_of
for expression in (lambda w, g: w - 2 * g, {}):
    row_kernel(trace(rule_of(expression), 8))
"""


def test_kernels_are_cached_on_disk_by_the_rules_content(tmp_path):
    def launch(second_rule):
        settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
        command = [sys.executable, "-c", _COMPILE.format(second_rule)]
        said = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        return said.stdout.count("data loaded"), said.stdout.count("data saved")

    assert launch("lambda w, g: w * g") == (0, 2)
    assert launch("lambda w, g: w / g") == (1, 1)
