"""Every rule of the config group, on every backend, against float64 and outside oracles."""

import re
from dataclasses import dataclass

import pytest
import torch

from recsys import optim
from recsys.embedding import Constant, Uniform
from recsys.embedding.backends.backend import Site
from recsys.embedding.bags import Bags
from recsys.embedding.lookup import Lookup
from recsys.errors import UserError
from tests.support.lookups import (
    ALL_BACKENDS,
    FULL_BACKENDS,
    ON_GPU,
    assert_near,
    make_lookup,
    oracle_output,
    random_bags,
    train,
    train_beside_oracle,
    weights_of,
    whole_table,
)
from tests.support.oracle import RULES

pytestmark = pytest.mark.quick
VARIANTS = {name: rule(lr=0.1) for name, rule in RULES.items()} | {
    "l2": optim.RowwiseAdagrad(weight_decay=0.3),
    "decoupled_max_norm": optim.RowwiseAdagrad(
        lr=0.2, weight_decay=0.3, weight_decay_mode="decoupled", max_norm=0.9
    ),
    "busy_ensemble": optim.EnsembleRowwiseAdagrad(step_mode="nesterov", step_ema=2, step_swap=3),
    "ensemble_decay": optim.EnsembleRowwiseAdagrad(step_ema=2, step_swap=2, weight_decay=0.2),
    "adam_decay": optim.Adam(weight_decay=0.2, beta1=0.5, beta2=0.8, eps=0.1),
    "adam_l2_all": optim.Adam(weight_decay=0.2, weight_decay_mode="l2", eps=0.1, reach="all"),
    "ensemble_all": optim.EnsembleRowwiseAdagrad(step_ema=2, step_swap=3, reach="all"),
    "decay_all": optim.RowwiseAdagrad(weight_decay=0.3, reach="all"),
    "rowwise_lamb_decay": optim.PartialRowwiseLamb(weight_decay=0.2, eps=0.1),
    "lazy_penalty": optim.RowwiseRmsprop(lr=0.05, beta=0.8, eps=0.1, weight_decay=0.4),
    "half_life": optim.RowwiseAdagrad(half_life=2),
    "ensemble_half_life": optim.EnsembleRowwiseAdagrad(step_ema=2, step_swap=2, half_life=2),
    "lars_decay": optim.LarsSGD(weight_decay=0.5, momentum=0.5, eta=0.1),
    "ftrl_penalties": optim.Ftrl(lr=0.2, beta=1.0, l1=0.8, l2=0.5),
}


WIDTHS = (1, 10, 16, 52, 128, 188)
FBGEMM_ON_A_CPU = {"sgd", "adagrad", "rowwise_adagrad", "ensemble_rowwise_adagrad", "busy_ensemble"}
FBGEMM_ON_A_CPU |= {"ensemble_all"}
FBGEMM_SERVES = {
    "cpu": FBGEMM_ON_A_CPU,
    "cuda": {it for it in VARIANTS if not re.search("ftrl|l2_all|rmsprop|lazy|half_life", it)},
}


def widths_to_serve(where, variant):
    """Our own backends serve everything."""
    backend, device = where
    if backend != "fbgemm":
        return WIDTHS
    return (16, 52, 128, 188) if variant in FBGEMM_SERVES[device] else ()


def test_the_config_group_has_eleven_rules_named_like_their_files():
    assert len(RULES) == 11
    assert [rule().name for rule in RULES.values()] == list(RULES)


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("variant", VARIANTS)
def test_rule_matches_float64(where, variant):
    rule = VARIANTS[variant]
    widths = widths_to_serve(where, variant)
    for width in set(WIDTHS) - set(widths):
        with pytest.raises(UserError, match="backend=fbgemm can't be used: FBGEMM"):
            make_lookup(where, [(9, width)], optimizer=rule)
    if not widths:
        return
    shapes = [(0, 16), *((9, width) for width in widths)]
    counts = [1 + i % 2 for i in range(len(shapes))]
    for weighted in (False, True):
        train_beside_oracle(make_lookup(where, shapes, counts, optimizer=rule), weighted=weighted)
    for width in (widths[0], 16):
        train_beside_oracle(
            make_lookup(
                where, [(9, width), (0, width), (5, width)], [2, 1, 1], False, optimizer=rule
            )
        )


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("name", RULES)
def test_rule_copes_with_rows_and_gradients_of_zeros(where, name):
    lookup = make_lookup(where, [(9, 10), (9, 16)], optimizer=RULES[name](lr=0.1), init=Constant(0))
    train_beside_oracle(lookup, steps=3)
    lookup = make_lookup(where, [(9, 10), (9, 16)], optimizer=RULES[name](lr=0.1), init=Constant(0))
    out = lookup(random_bags(lookup, torch.Generator().manual_seed(0)))
    out.backward(torch.zeros_like(out))
    assert not any(weights.any() for weights in weights_of(lookup))


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
@pytest.mark.parametrize(
    ("rule", "theirs"),
    [
        (optim.SGD(lr=0.1), lambda p: torch.optim.SGD(p, lr=0.1)),
        (optim.Adagrad(lr=0.1, eps=1e-3), lambda p: torch.optim.Adagrad(p, lr=0.1, eps=1e-3)),
        (
            optim.Adam(lr=0.1, weight_decay=0.1),
            lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.1),
        ),
    ],
)
def test_rule_matches_torch_when_every_row_is_touched(where, rule, theirs):
    lookup = make_lookup(where, [(5, 16)], optimizer=rule)
    parameter = weights_of(lookup)[0].double().requires_grad_()
    optimizer = theirs([parameter])
    bags = Bags.from_lengths(torch.arange(5).to(where[1]), torch.ones(1, 5).long().to(where[1]))
    for grad in torch.randn(10, 5, 16, generator=torch.Generator().manual_seed(0)):
        lookup(bags).backward(grad.to(where[1]))
        parameter.grad = grad.double()
        optimizer.step()
    assert_near(weights_of(lookup)[0], parameter)


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
def test_adam_with_l2_on_all_rows_is_torchs_on_a_dense_table(where):
    rule = optim.Adam(weight_decay=0.05, weight_decay_mode="l2", reach="all")
    lookup, generator = make_lookup(where, [(40, 10)], optimizer=rule), torch.Generator()
    table = weights_of(lookup)[0].double().requires_grad_()
    optimizer = torch.optim.Adam([table], lr=rule.lr, weight_decay=0.05)
    for size in (3, 0, 1, 5, 3, 3):
        bags = random_bags(lookup, generator, batch_size=size)
        grad = torch.randn(size, 10, generator=generator)
        lookup(bags).backward(grad.to(where[1]))
        optimizer.zero_grad()
        oracle_output(lookup, [table], bags).backward(grad.double())
        optimizer.step()
    assert_near(weights_of(lookup)[0], table)


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("pooled", [True, False])
def test_each_table_has_its_own_reach(where, pooled):
    backend, device = where
    rules = [optim.Adam(weight_decay=0.2, reach=reach) for reach in ("touched", "all", "all")]
    specs = [
        whole_table(f"t{i}", 30, 16, device, backend=backend, optimizer=rule, frozen=i == 2)
        for i, rule in enumerate(rules)
    ]
    train_beside_oracle(Lookup(specs, [1, 2, 1], Site(torch.device(device)), pooled), steps=3)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad"])
def test_cpu_kernel_matches_fbgemm_on_a_larger_batch(name):
    ours, theirs = (
        make_lookup((b, "cpu"), [(5000, 16), (40, 128)], [1, 2], optimizer=RULES[name](lr=0.01))
        for b in ("cpu", "fbgemm")
    )
    for lookup in (ours, theirs):
        train(lookup, 3, batch_size=1000)
    for a, b in zip(weights_of(ours), weights_of(theirs), strict=True):
        assert_near(a, b.double())


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
def test_a_frozen_table_has_no_state_and_never_moves(where):
    lookup = make_lookup(where, [(9, 16)], optimizer=VARIANTS["busy_ensemble"], frozen=True)
    train_beside_oracle(lookup)
    assert list(lookup.shards[0].arrays) == ["weight"]


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("pooled", [True, False])
def test_each_table_uses_the_rate_in_force_at_backward(where, pooled):
    lookup = make_lookup(
        where, [(1, 4), (1, 4)], pooled=pooled, optimizer=optim.SGD(), init=Constant(0)
    )
    out = lookup(
        Bags.from_lengths(torch.zeros(2).long().to(where[1]), torch.ones(2, 1).long().to(where[1]))
    )
    lookup.shards[0].hyper["lr"], lookup.shards[1].hyper["lr"] = 0.5, 2.0
    out.sum().backward()
    assert [w.unique().tolist() for w in weights_of(lookup)] == [[-0.5], [-2.0]]


@dataclass(frozen=True)
class CountingSign(optim.Adagrad):
    states = {"uses": "row"}  # noqa: RUF012

    def update(self, w, g, state, lr, step):
        state["uses"] += 1
        w -= lr * g.sign() / state["uses"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_a_users_rule_runs_even_if_it_inherits_a_kernel(device):
    lookup = make_lookup(
        ("auto", device), [(3, 4)], optimizer=CountingSign(lr=1.0), init=Uniform(0, 0)
    )
    for _ in range(2):
        lookup(
            Bags.from_lengths(torch.tensor([2, 2]).to(device), torch.tensor([[2]]).to(device))
        ).sum().backward()
    assert weights_of(lookup)[0][:, 0].tolist() == [0, 0, -1.5]
    assert weights_of(lookup, "uses")[0][:, 0].tolist() == [0, 0, 2]
