from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recsys
from recsys import Cluster, TableOptions, UserError, optim
from recsys.embedding import Constant, Normal, Placement, Uniform
from tests.support import own_rules

pytestmark = pytest.mark.quick
GIB = 2**30


def model_of(rows, width=128, device="meta", **config):
    tables = [EmbeddingBagConfig(n, width, name, **config) for name, n in rows.items()]
    return nn.ModuleDict({"bags": EmbeddingBagCollection(tables, device=torch.device(device))})


def bytes_by_rank(plan, place):
    totals = Counter()
    for shard in plan.shards:
        totals[shard.rank] += shard.bytes.get(place, 0)
    return totals


BIG = {"big": 100_000_000, "small": 1000}


def test_a_table_too_large_for_one_gpu_is_split_with_its_state_counted():
    plan = recsys.plan(model_of(BIG), TableOptions(optim.Adam()), cluster=Cluster(4, device="cuda"))
    totals = bytes_by_rank(plan, "device")
    assert sum(totals.values()) == sum(BIG.values()) * 128 * 4 * 3
    assert max(totals.values()) < 80 * GIB


def test_equal_tables_lie_in_rank_order_and_stay_balanced():
    rows = {"a": 5000, "b": 5000, "odd": 7000, "c": 5000, "d": 5000, "e": 5000}
    plan = recsys.plan(model_of(rows, width=16), cluster=Cluster(3, device="cpu"))
    ranks = [shard.rank for shard in plan.shards if shard.table != "odd"]
    assert ranks == sorted(ranks)
    assert Counter(shard.rank for shard in plan.shards) == {0: 2, 1: 2, 2: 2}


def test_an_impossible_plan_names_the_table_the_shortfall_and_what_fits():
    cluster = Cluster(2, device="cuda")
    with pytest.raises(UserError) as caught:
        recsys.plan(model_of(BIG), TableOptions(optim.Adam()), cluster=cluster)
    for part in (
        "143.1 GiB of GPU memory",
        "7.1 GiB too little",
        "largest is big",
        "placement.state=host",
        "4 ranks",
    ):
        assert part in str(caught.value)
    plan = recsys.plan(
        model_of(BIG),
        TableOptions(optim.Adam(), placement=Placement(state="host")),
        cluster=cluster,
    )
    assert sum(bytes_by_rank(plan, "host").values()) == sum(BIG.values()) * 128 * 4 * 2
    assert "takes triton, because FBGEMM can't reach the place host" in plan.render()


@pytest.mark.parametrize(("rule", "told"), [(own_rules.Rebinds, True), (own_rules.Signum, False)])
def test_the_plan_says_if_a_rule_never_changes_the_weights(rule, told):
    plan = recsys.plan(model_of({"t": 9}), TableOptions(rule()), cluster=Cluster(1, device="cpu"))
    assert ("leaves the weights as they are" in plan.render()) == told


def test_a_forced_sharding_that_cannot_fit_is_blamed():
    with pytest.raises(
        UserError, match=r"(?s)sharding=table_wise, table big needs 143\.1 GiB.*fit: sharding=auto"
    ):
        recsys.plan(
            model_of(BIG),
            TableOptions(optim.Adam(), sharding="table_wise"),
            cluster=Cluster(8, device="cuda"),
        )


def test_column_shards_never_meet_a_rule_that_reduces_over_a_row():
    for rule in (optim.RowwiseAdagrad(), optim.Lamb(), optim.LarsSGD()):
        plan = recsys.plan(model_of(BIG, 512), TableOptions(rule), cluster=Cluster(16, 8, "cuda"))
        assert {shard.cols for shard in plan.shards} == {512}
        with pytest.raises(UserError, match="reduces over a whole row"):
            TableOptions(rule, sharding="column_wise")


def test_work_is_balanced_by_ids_per_bag():
    model = model_of(dict.fromkeys("abcd", 1000), 16)
    plan = recsys.plan(
        model, TableOptions(sharding="table_wise"), cluster=Cluster(2), ids_per_bag={"c": 50}
    )
    ranks = {shard.table: shard.rank for shard in plan.shards}
    assert ranks["a"] == ranks["b"] == ranks["d"] != ranks["c"]


def test_the_plan_reads_as_a_table():
    options = TableOptions(
        optim.Adam(), placement=Placement("managed", "disk"), sharding="row_wise"
    )
    assert str(
        recsys.plan(model_of({"user": 2048}, 16), options, cluster=Cluster(2))
    ).splitlines() == [
        "Plan for 2 cpu ranks on 1 node",
        "",
        "table  shape       sharding  optimizer  backend  rank  shard              bytes",
        "user   2,048 x 16  row_wise  adam       cpu      0     [0:1024, 0:16]     64.0 KiB device, 128.0 KiB disk",  # noqa: E501
        "                                                 1     [1024:2048, 0:16]  64.0 KiB device, 128.0 KiB disk",  # noqa: E501
        "",
        "rank 0: 64.0 KiB device, 128.0 KiB disk",
        "rank 1: 64.0 KiB device, 128.0 KiB disk",
        "",
        "user: on a CPU the place managed is plain RAM, counted as device.",
    ]


def test_exact_names_beat_globs_and_later_globs_earlier_ones():
    tables = {
        "user_id": TableOptions(optim.SGD()),
        "*": TableOptions(optim.Adam()),
        "user*": TableOptions(optim.Ftrl()),
    }
    model = model_of(dict.fromkeys(["user_id", "user_age", "item"], 9))
    options = recsys.plan(model, tables=tables, cluster=Cluster()).options
    assert [o.optimizer.name for o in options.values()] == ["sgd", "ftrl", "adam"]
    with pytest.raises(UserError, match=r"no table matches 'itme'\. Did you mean 'item'"):
        recsys.plan(model, tables={"itme": TableOptions()}, cluster=Cluster())


def test_what_a_table_declares_is_honoured():
    def planned(default=None, tables=None, **config):
        return recsys.plan(
            model_of({"t": 100}, **config), default, tables, cluster=Cluster()
        ).options["t"]

    ones = TableOptions(init=Constant(1))
    assert planned(ones).init == Constant(1)
    assert planned(ones, weight_init_min=2, weight_init_max=3).init == Uniform(2, 3)
    assert planned(weight_init_max=3).init == Uniform(-0.1, 3)
    assert planned(tables={"t": ones}, weight_init_max=3).init == Constant(1)
    assert planned(init_fn=partial(nn.init.normal_, std=0.3)).init == Normal(0, 0.3)
    assert planned(data_type=DataType.BF16).dtype.weights == "bf16"
    frozen = model_of({"t": 100}).requires_grad_(False)
    assert recsys.plan(frozen, cluster=Cluster()).shards[0].optimizer == "frozen"


def with_optimizer_in_backward():
    model = model_of({"t": 9})
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    return model


def sequences():
    return nn.ModuleDict(
        {"s": EmbeddingCollection([EmbeddingConfig(9, 8, "t")], torch.device("meta"))}
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: model_of({"t": 9}, init_fn=nn.init.xavier_uniform_),
            "init_fn would see only one shard",
        ),
        (lambda: model_of({"t": 9}, device="cpu"), "holds values"),
        (lambda: model_of({"t": 9}, data_type=DataType.FP16), "FP32 or BF16"),
        (with_optimizer_in_backward, "apply_optimizer_in_backward"),
        (lambda: nn.ModuleList([model_of({"t": 9}), model_of({"t": 9})]), "Two tables are named t"),
        (lambda: nn.Linear(1, 1), "no EmbeddingBagCollection"),
        (lambda: type("Mine", (EmbeddingBagCollection,), {})([]), "instead of subclassing"),
        (sequences, "sequences can't be grid"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        recsys.plan(make(), TableOptions(optim.SGD(), sharding="grid"), cluster=Cluster())
