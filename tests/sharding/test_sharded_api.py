"""Our sharder inside someone else's TorchRec model and loop."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import recsys
from recsys import ShardedTables, TableOptions, UserError, distributed, optim
from recsys.embedding import Constant, Placement
from tests.sharding.sharded_model import TABLES, build, train, weights_of
from tests.sharding.test_sharded_training import MIXED, assert_same_model
from tests.support.ranks import run_ranks


class Tiny(nn.Module):
    def __init__(self, rows=6):
        super().__init__()
        tables = [EmbeddingBagConfig(rows, 4, name, feature_names=[name]) for name in ("a", "b")]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, ids):
        loss = self.bags(ids).values().sum() + self.bias
        return loss, loss.detach()


def ids_of(a, b, keys=("a", "b")):
    return KeyedJaggedTensor(list(keys), torch.tensor([a, b]), lengths=torch.tensor([1, 1]))


def both_optimizers(model):
    dense = KeyedOptimizerWrapper(
        dict(model.named_parameters()), lambda p: torch.optim.SGD(p, lr=1.0)
    )
    return CombinedOptimizer([model.fused_optimizer, dense])


def _scheduled():
    zeros = Constant(0)
    model = recsys.shard(
        Tiny(),
        TableOptions(optim.SGD(lr=1.0), zeros),
        {"b": TableOptions(optim.SGD(lr=8.0), zeros)},
    )
    optimizer = both_optimizers(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        optimizer.zero_grad()
        model(ids_of(step, step))[0].backward()
        optimizer.step()
        scheduler.step()
    tables = ShardedTables(model)
    return [tables.gather(name)[:3, 0].tolist() for name in "ab"], model.module.bias.item()


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_torch_scheduler_reaches_each_table_on_the_right_step(world_size):
    assert run_ranks(world_size, _scheduled)[0] == ([[-1, -0.5, -0.25], [-8, -4, -2]], -1.75)


def _stock_planner_and_pipeline():
    plain = Tiny()
    sharders = recsys.plan(plain, TableOptions(optim.SGD(lr=1.0), Constant(0))).sharders()
    model = DistributedModelParallel(plain, sharders=sharders)
    pipeline = TrainPipelineSparseDist(model, both_optimizers(model), torch.device("cpu"))
    batches = iter([ids_of(step, distributed.rank()) for step in range(4)])
    for _ in range(4):
        pipeline.progress(batches)
    return [ShardedTables(model).gather(name)[:, 0].tolist() for name in "ab"]


def test_torchrecs_own_planner_and_pipeline_drive_our_collections():
    assert run_ranks(2, _stock_planner_and_pipeline)[0] == [
        [-1, -1, -1, -1, 0, 0],
        [-2, -2, 0, 0, 0, 0],
    ]


def _state(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def _save_midway(folder):
    model, _ = build(MIXED, weighted=True, directory=folder)
    train(model, range(1, 8))
    dcp.save(_state(model), checkpoint_id=folder / "saved")
    train(model, range(8, 13))
    return weights_of(model)


def _load_and_finish(folder):
    model, _ = build(MIXED, weighted=True, directory=folder)
    state = _state(model)
    dcp.load(state, checkpoint_id=folder / "saved")
    assert not any(model.load_state_dict(state["model"]))
    model.fused_optimizer.load_state_dict(state["optimizer"])
    train(model, range(8, 13))
    return weights_of(model)


def test_state_dicts_carry_a_run_to_another_world_size(tmp_path):
    uninterrupted = run_ranks(2, _save_midway, tmp_path)[0]
    assert_same_model(run_ranks(3, _load_and_finish, tmp_path)[0], uninterrupted)


def _load_plain_weights():
    model = recsys.shard(
        Tiny(),
        TableOptions(
            optim.EnsembleRowwiseAdagrad(lr=0, step_ema=1, step_swap=1), sharding="row_wise"
        ),
    )
    values = torch.arange(24.0).view(6, 4)
    state = {f"bags.embedding_bags.{name}.weight": values for name in "ab"} | {
        "bias": torch.ones(())
    }
    model.load_state_dict(copy.copy(state))
    model(ids_of(0, 0))[0].backward()
    assert torch.equal(ShardedTables(model).gather("a"), values)
    state["bags.embedding_bags.c.weight"] = state.pop("bags.embedding_bags.a.weight")
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*a\.weight.*Unexpected.*c\.weight"):
        model.load_state_dict(state)
    return True


def test_an_unsharded_state_dict_loads_and_seeds_the_slow_weights():
    assert all(run_ranks(2, _load_plain_weights))


def _statistics():
    found = []
    for sharding in ("table_wise", "row_wise", "column_wise", "data_parallel"):
        model = recsys.shard(Tiny(), TableOptions(optim.SGD(lr=1.0), sharding=sharding))
        tables = ShardedTables(model)
        batch = ids_of(5 * distributed.rank(), 1)
        tables.prefetch(batch)
        tables.measure_next_step()
        model(batch)[0].backward()
        found.append(
            {
                name: [row["touched_rows"], round(row["update_norm"] ** 2, 4)]
                for name, row in tables.statistics().items()
            }
        )
    return found


def test_statistics_count_each_row_once_on_any_plan():
    assert run_ranks(2, _statistics) == [[{"a": [2, 2], "b": [1, 4]}] * 4] * 2


def _mistakes(folder):
    model = recsys.shard(Tiny(5), TableOptions(sharding="row_wise"))
    huge = TableOptions(placement=Placement("disk", "disk", directory=str(folder)))
    roomy = recsys.Cluster(2, disk_gb=1e9)
    attempts = [
        lambda: model(ids_of(0, 5)),
        lambda: model(ids_of(-1, 0)),
        lambda: model(ids_of(0, 0, keys=("a", "bb"))),
        lambda: recsys.shard(Tiny(10**13)),
        lambda: recsys.sharding.apply_plan(
            Tiny(10**13),
            recsys.plan(
                Tiny(10**13),
                TableOptions(placement=huge.placement, backend="portable"),
                cluster=roomy,
            ),
            device=torch.device("cpu"),
        ),
    ]
    messages = []
    for attempt in attempts:
        with pytest.raises(UserError) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_mistakes_are_named_on_every_rank(tmp_path):
    phrases = [
        "id 5 is out of range for table b",
        "id -1 is out of range for table a",
        "no feature 'b'",
        "don't fit",
        "placed on disk need",
    ]
    for messages in run_ranks(2, _mistakes, tmp_path):
        for phrase, message in zip(phrases, messages, strict=True):
            assert phrase in message


def _allocated():
    model, plan = build(MIXED, weighted=True)
    held = sum(piece.tensor.nbytes for piece in ShardedTables(model).pieces())
    return (
        held,
        sum(sum(s.bytes.values()) for s in plan.shards if s.rank == distributed.rank()),
        {s.table for s in plan.shards},
    )


def test_each_rank_allocates_what_the_plan_says():
    for held, planned, names in run_ranks(3, _allocated):
        assert held == planned > 0
        assert names == set(TABLES)
