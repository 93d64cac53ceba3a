"""The exchanges of ids and gradients, on CPUs and on the pretend GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torchrec import KeyedJaggedTensor

from recsys import ShardedTables, UserError, distributed, optim
from recsys.embedding.backends import trial
from recsys.sharding import Cluster, apply_plan, make_plan
from tests.sharding.sharded_model import (
    BATCH,
    SEED,
    STEPS,
    Model,
    build,
    local_batch,
    reference,
    train,
    weights_of,
)
from tests.sharding.test_sharded_training import SHARDINGS, assert_same_model, options_for
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.ranks import run_ranks


def _vectors_of_uneven_batches():
    model, _ = build(options_for("table_wise", "sgd", "portable"))
    table = ShardedTables(model).gather("mean")
    ids = torch.arange(1 + 2 * distributed.rank()) + distributed.rank()
    lengths = torch.ones(4 * len(ids), dtype=torch.int32)
    batch = KeyedJaggedTensor(list("abcd"), torch.cat([ids, ids, ids, ids % 2]), lengths=lengths)
    return torch.equal(model.module.bags(batch)["c"], table[ids])


def test_whole_tables_serve_ranks_whose_batches_differ_in_size():
    assert run_ranks(3, _vectors_of_uneven_batches) == [True] * 3


def _train_on_two_nodes(options):
    model, _ = build(options, "cuda", weighted=True)
    train(model, range(1, STEPS + 1))
    return weights_of(model)


@pytest.mark.simulated
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_gpus_on_two_nodes_match_the_reference(sharding):
    options = options_for(sharding, "adagrad", "portable")
    found = run_on_pretend_gpus(4, _train_on_two_nodes, options, local_world_size=2)
    assert_same_model(found[0], reference(options, weighted=True))


def _train_where_one_gpu_fails_its_trials(options):
    if distributed.rank() == 1:
        trial.compare = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    model, _ = build(options, "cuda")
    train(model, range(1, STEPS + 1))
    return weights_of(model)


@pytest.mark.simulated
def test_replicas_pass_a_backend_over_together():
    options = options_for("data_parallel", "ftrl", "auto")
    found = run_on_pretend_gpus(2, _train_where_one_gpu_fails_its_trials, options, deadline=60)
    assert_same_model(found[0], reference(options))


def _look_up_bad_ids(sharding):
    model, _ = build(options_for(sharding, "sgd", "portable"), "cuda")
    tables, before = ShardedTables(model), weights_of(model)
    for bad in (-1, 11, 2**40):
        ids = local_batch(1, model.device)[0]
        ids["c"].values()[0] = bad
        for use in (model, tables.prefetch):
            with pytest.raises(UserError, match=f"id {bad} is out of range for table mean"):
                use(ids)
    after = weights_of(model)
    train(model, [1])
    return all(torch.equal(before[name], after[name]) for name in before), tables.step


@pytest.mark.simulated
@pytest.mark.parametrize(("ranks", "sharding"), [(1, "table_wise"), (2, "row_wise")])
def test_a_gpu_refuses_an_id_out_of_range_and_can_go_on(ranks, sharding):
    assert run_on_pretend_gpus(ranks, _look_up_bad_ids, sharding) == [(True, 1)] * ranks


def _changes_of_a_step(sharding):
    """By `comm_dtype` and the loss's scale, which the rate undoes."""
    device, changes = torch.device("cuda", distributed.rank()), {}
    for dtype, scale in (("fp32", 1), ("bf16", 1e-9), ("fp16", 1e-9), ("fp16", 1), ("fp16", 1e9)):
        options = options_for(sharding, "sgd", "portable")
        options = {
            name: replace(its, optimizer=optim.SGD(1 / scale)) for name, its in options.items()
        }
        plain = Model()
        plan = make_plan(plain, options, cluster=Cluster.current(device), batch_size=BATCH)
        model = apply_plan(plain, plan, device=device, seed=SEED, comm_dtype=dtype)
        before = weights_of(model)
        ids, labels, _ = local_batch(1, device)
        ((model(ids) - labels).square().mean() * scale).backward()
        change = {name: weights - before[name] for name, weights in weights_of(model).items()}
        changes[dtype, scale] = change | {"head": plain.head.grad.cpu() / scale}
    return changes


@pytest.mark.simulated
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_gradients_of_any_size_survive_16_bits(sharding):
    changes = run_on_pretend_gpus(2, _changes_of_a_step, sharding)[0]
    exact = changes.pop(("fp32", 1))
    for (dtype, scale), change in changes.items():
        for name, wanted in exact.items():
            error = (change[name] - wanted).norm() / wanted.norm()
            assert error < (0.02 if dtype == "bf16" else 0.003), (dtype, scale, name)
        assert not torch.equal(change["head"], exact["head"])
