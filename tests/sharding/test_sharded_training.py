"""Every allowed pair of sharding type and rule, against one process in float64."""

import functools
from collections import Counter
from dataclasses import replace
from typing import get_args

import pytest
import torch

from recsys import optim
from recsys.embedding import (
    Constant,
    Dtypes,
    KaimingNormal,
    Normal,
    Placement,
    TableOptions,
    Uniform,
    XavierUniform,
)
from recsys.embedding.backends.choice import missing_backends
from recsys.embedding.options import SPLITS_COLUMNS, Sharding
from recsys.sharding import ShardedTables
from tests.sharding.sharded_model import (
    SEQUENCES,
    STEPS,
    TABLES,
    build,
    first_weights,
    local_batch,
    reference,
    train,
    weights_of,
)
from tests.support.oracle import RULES
from tests.support.ranks import run_on_gpus, run_ranks

SHARDINGS = [name for name in get_args(Sharding) if name != "auto"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# A larger eps keeps adaptive rules from magnifying float32's rounding of tiny gradients.
SETTINGS = {
    "ensemble_rowwise_adagrad": {
        "step_mode": "nesterov",
        "step_ema": 3,
        "step_swap": 3,
        "eps": 1e-3,
    },
    "sgd": {},
    "lars_sgd": {},
    "ftrl": {"beta": 0.01, "l1": 0.01},
}


def options_for(sharding, rule_name, backend="auto"):
    rule = RULES[rule_name](lr=0.03, **SETTINGS.get(rule_name, {"eps": 1e-3}))
    options = TableOptions(rule, Uniform(), sharding=sharding, backend=backend)
    for_sequences = {
        "table_row_wise": "row_wise",
        "table_column_wise": "column_wise",
        "grid": "column_wise",
    }
    sequences = replace(options, sharding=for_sequences.get(sharding, sharding))
    return {name: sequences if name in SEQUENCES else options for name in TABLES}


def allowed_rules(sharding):
    return [
        name for name, rule in RULES.items() if rule.elementwise or sharding not in SPLITS_COLUMNS
    ]


@functools.cache
def expected(rule_name, weighted):
    return reference(options_for("table_wise", rule_name), weighted)


def _train_all(cases, device, directory="."):
    results = []
    for options, weighted in cases:
        model, plan = build(options, device, weighted, directory)
        first = weights_of(model)
        train(model, range(1, STEPS + 1))
        tables = ShardedTables(model)
        replicas = [piece.tensor.cpu() for piece in tables.pieces() if piece.replicated]
        assert tables.step == STEPS
        results.append((first, weights_of(model), plan.shards, replicas))
    return results


def on_ranks(world_size, work, *args, device="cpu", node_size=None):
    launch = run_on_gpus if device == "cuda" else run_ranks
    return launch(world_size, work, *args, local_world_size=node_size)


def assert_same_model(actual, wanted, label=""):
    for name, weights in wanted.items():
        torch.testing.assert_close(
            actual[name].double(),
            weights.double(),
            rtol=1e-3,
            atol=2e-5,
            msg=lambda m, name=name: f"{label} {name}: {m}",
        )


def check_against_reference(sharding, rules, world_size, device, node_size=None):
    cases = [(options_for(sharding, name), i % 2 == 1) for i, name in enumerate(rules)]
    by_rank = on_ranks(world_size, _train_all, cases, device, device=device, node_size=node_size)
    for i, (name, (options, weighted)) in enumerate(zip(rules, cases, strict=True)):
        first, last, shards, replicas = by_rank[0][i]
        assert all(torch.equal(first[t], w) for t, w in first_weights(options).items())
        assert_same_model(last, expected(name, weighted), name)
        assert {shard.sharding for shard in shards if shard.table == "wide"} == {sharding}
        if sharding in SPLITS_COLUMNS:
            columns = Counter(table for table, _ in {(s.table, s.col_start) for s in shards})
            assert all(columns[table] >= 2 for table in TABLES if table != "linear")
        assert bool(replicas) == (sharding == "data_parallel")
        for results in by_rank[1:]:
            assert all(map(torch.equal, replicas, results[i][3]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_every_rule_matches_the_reference(sharding, world_size, device):
    rules = allowed_rules(sharding)
    if device == "cuda":  # Each rule compiles for each width. tests/embedding has all of them.
        rules = [it for it in rules if it in ("adagrad", "adam", "ensemble_rowwise_adagrad")]
    check_against_reference(sharding, rules, world_size, device)


@pytest.mark.parametrize("sharding", ["table_row_wise", "table_column_wise", "grid"])
def test_shardings_by_node_match_the_reference_on_two_nodes(sharding):
    check_against_reference(sharding, ["adam", "adagrad"], 4, "cpu", node_size=2)


MIXED = {
    "wide": TableOptions(
        optim.Adam(eps=1e-3),
        XavierUniform(),
        Placement(states={"m": "disk"}),
        sharding="column_wise",
    ),
    "mean": TableOptions(
        optim.EnsembleRowwiseAdagrad(step_mode=0, step_ema=2, step_swap=4),
        Normal(std=0.1),
        Placement("disk", "host"),
        sharding="row_wise",
    ),
    "linear": TableOptions(
        optim.Ftrl(beta=0.01),
        Constant(0.1),
        Placement("host", "host"),
        sharding="data_parallel",
        backend="portable",
    ),
    "tiny": TableOptions(
        optim.RowwiseAdagrad(), KaimingNormal(), sharding="data_parallel", backend="fbgemm"
    ),
    "seq": TableOptions(
        optim.EnsembleRowwiseAdagrad(step_ema=3, step_swap=3),
        Uniform(),
        sharding="row_wise",
        backend="fbgemm",
    ),
    "few": TableOptions(init=Uniform(), frozen=True, sharding="table_wise"),
}


def mixed(device="cpu"):
    """`MIXED`, with `auto` for the backends that this machine lacks."""
    missing = missing_backends(device)
    return {
        name: replace(its, backend="auto") if its.backend in missing else its
        for name, its in MIXED.items()
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_tables_with_options_of_their_own_give_one_model(world_size, device, tmp_path):
    options = mixed(device)
    results = on_ranks(world_size, _train_all, [(options, True)], device, tmp_path, device=device)
    assert_same_model(results[0][0][1], reference(options, weighted=True))
    assert not list(tmp_path.iterdir())


def test_stochastic_rounding_follows_the_global_row_and_column():
    def bf16(sharding):
        options = TableOptions(optim.SGD(lr=0.01), dtype=Dtypes("bf16"), sharding=sharding)
        return options, False

    alone = run_ranks(1, _train_all, [bf16("table_wise")], "cpu")[0][0][1]
    for _, split, _, _ in run_ranks(2, _train_all, [bf16("row_wise"), bf16("column_wise")], "cpu")[
        0
    ]:
        # Other noise would change about a third of the values; float rounding flips very few.
        assert (split["wide"] == alone["wide"]).float().mean() > 0.97


def _train_with_and_without_interruptions():
    results = []
    for interrupt in (False, True):
        model, _ = build(mixed(), weighted=True)
        tables = ShardedTables(model)

        def between(step, model=model, tables=tables):
            tables.prefetch(local_batch(step + 50)[0])
            with torch.no_grad():
                model.eval()(local_batch(step + 100)[0])
            model.train().state_dict()
            model.fused_optimizer.state_dict()
            tables.measure_next_step()

        train(model, range(1, STEPS + 1), between if interrupt else lambda _: None)
        results.append(weights_of(model))
    return results


def test_evaluating_saving_and_measuring_change_nothing():
    plain, interrupted = run_ranks(2, _train_with_and_without_interruptions)[0]
    assert all(torch.equal(plain[name], interrupted[name]) for name in plain)
