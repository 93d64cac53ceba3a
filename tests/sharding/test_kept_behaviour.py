"""`recsys.shard` keeps what a module does, or refuses it by name."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)

import recsys
from recsys import ShardedTables, TableOptions, UserError, optim
from tests.support.ranks import run_ranks

SGD = TableOptions(optim.SGD(lr=1.0))


class Network(nn.Module):
    def __init__(self, use=None, pooled=False, names="ab", device="meta"):
        super().__init__()
        kinds = [
            (EmbeddingCollection, EmbeddingConfig),
            (EmbeddingBagCollection, EmbeddingBagConfig),
        ]
        collection, config = kinds[pooled]
        tables = [config(6, 8, name, feature_names=[name]) for name in names]
        self.tables = collection(tables, device=torch.device(device))
        self.gate = nn.Parameter(torch.ones(()))
        self.use = use or (lambda tables, found: found["a"].values())

    def forward(self, ids):
        return self.use(self.tables, self.tables(ids)).square().sum() * self.gate


def some_ids():
    values, lengths = torch.tensor([1, 2, 5, 0, 4]), torch.tensor([2, 1, 1, 1])
    return KeyedJaggedTensor(["a", "b"], values, lengths=lengths)


def _one_key_changed_after_another_is_used(tables, found):
    used = found["a"].values().sin().sum()
    return found["b"].values().mul_(2) + used


def _a_key_replaced(tables, found):
    found["a"] = found["b"]
    return found["a"].values()


def _changed_by_key(tables, found):
    vectors = found["a"]
    vectors *= 2
    return found.values()


def _by_configs(tables, found):
    scale = len(tables.embedding_configs()) + len(tables.embedding_names_by_table())
    return found["a"].values().to(tables.device) * (scale + tables.need_indices())


USES = [
    (False, "a", lambda tables, found: found["a"].values().mul_(2)),
    (False, "ab", _one_key_changed_after_another_is_used),
    (False, "ab", _a_key_replaced),
    (False, "ab", _by_configs),
    (False, "ab", lambda tables, found: found["a"].values() * tables.embedding_dim() ** 0.5),
    (False, "ab", lambda tables, found: torch.cat([found[key].values() for key in found])),
    (False, "ab", lambda tables, found: {**found}["b"].values() * len(found) * ("a" in found)),
    (True, "a", lambda tables, found: found.values().relu_()),
    (True, "ab", lambda tables, found: found.values().mul_(2 + tables.is_weighted())),
    (True, "ab", lambda tables, found: found["b"][:, 1:] * len(tables.embedding_bag_configs())),
    (True, "ab", _changed_by_key),
]


def _same_steps(key, values):
    for value in values:
        for place, (pooled, names, use) in enumerate(USES):
            torch.manual_seed(0)
            plain = Network(use, pooled, names, "cpu")
            options = TableOptions(optim.SGD(lr=1.0), **{key: value})
            model = recsys.shard(Network(use, pooled, names), options)
            model.load_state_dict(plain.state_dict())
            losses = [it(some_ids()) for it in (plain, model)]
            torch.testing.assert_close(*losses, msg=f"{value}, use {place}")
            sum(losses).backward()
            torch.optim.SGD(plain.parameters(), lr=1.0).step()
            for name, weight in zip(names, plain.tables.parameters(), strict=True):
                found = ShardedTables(model).gather(name)
                torch.testing.assert_close(found, weight.detach(), msg=f"{value}, use {place}")
    return True


@pytest.mark.parametrize(
    ("ranks", "key", "values"),
    [
        (1, "backend", ["auto", "portable"]),
        (2, "sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"]),
    ],
)
def test_a_forward_takes_the_same_step_as_before(ranks, key, values):
    assert all(run_ranks(ranks, _same_steps, key, values))


def _table(model, name="a"):
    return model.tables.embeddings[name]


def _ignore(*_):
    return None


CHANGES = {
    "extra is on the meta": lambda m: setattr(
        m, "extra", nn.Parameter(torch.ones(2, device="meta"))
    ),
    "mask is on the meta": lambda m: m.register_buffer("mask", torch.ones(2, device="meta")),
    "scale is on the meta": lambda m: setattr(m, "scale", torch.ones(2, device="meta")),
    "head.weight is on the meta": lambda m: setattr(m, "head", nn.Linear(2, 2, device="meta")),
    "again refers to tables": lambda m: setattr(m, "again", m.tables),
    "tower.0 refers to tables": lambda m: setattr(m, "tower", nn.Sequential(m.tables)),
    "listed.0. refers to tables": lambda m: setattr(m, "listed", [m.tables]),
    "call refers to tables": lambda m: setattr(m, "call", m.tables.forward),
    "one refers to tables": lambda m: setattr(m, "one", _table(m)),
    "tied refers to tables": lambda m: setattr(m, "tied", _table(m).weight),
    "tables has forward hooks": lambda m: m.tables.register_forward_hook(_ignore),
    "tables has forward pre hooks": lambda m: m.tables.register_forward_pre_hook(_ignore),
    "a has backward hooks": lambda m: _table(m).register_full_backward_hook(_ignore),
    "a has hooks on its weight": lambda m: _table(m).weight.register_hook(_ignore),
    "tables has its own forward": lambda m: setattr(m.tables, "forward", _ignore),
    "a has padding_idx set": lambda m: setattr(_table(m), "padding_idx", 0),
    "a has max_norm set": lambda m: setattr(_table(m), "max_norm", 1.0),
    "b has the parameter weight": lambda m: setattr(_table(m, "b"), "weight", _table(m).weight),
    "has the buffer counts": lambda m: m.tables.register_buffer("counts", torch.ones(2)),
    "norm has the class Dropout": lambda m: setattr(m.tables, "norm", nn.Dropout()),
    "a has the class Param": lambda m: parametrize.register_parametrization(
        _table(m), "weight", nn.Tanh()
    ),
    "table a: its weight was written to": lambda m: nn.init.zeros_(_table(m).weight),
    "table a: its weight was written to or cast": lambda m: m.double(),
    "is a Own": lambda m: setattr(m.tables, "__class__", type("Own", (EmbeddingCollection,), {})),
}


def _refusals():
    for message, change in CHANGES.items():
        change(model := Network())
        with pytest.raises(UserError, match=message):
            recsys.shard(model, SGD)
    tables = recsys.shard(Network(), SGD).module.tables
    for name in ("embeddings", "parameters", "reset_parameters"):
        with pytest.raises(UserError, match=name):
            getattr(tables, name)()
    return not hasattr(tables, "embeddings") and not hasattr(tables, "nothing")


def test_what_would_be_dropped_is_refused_by_name():
    assert all(run_ranks(1, _refusals))


def _freezing():
    model = recsys.shard(Network(), SGD)
    before = ShardedTables(model).gather("a")
    for part in (model, model.module, model.module.tables):
        part.requires_grad_(False)
        with pytest.raises(UserError, match="table a: requires_grad was changed"):
            model(some_ids())
        with torch.no_grad():
            model(some_ids())
        part.requires_grad_(True)
    assert ShardedTables(model).gather("a").equal(before)
    model(some_ids()).backward()
    trained = ShardedTables(model).gather("a")
    assert not trained.equal(before)

    plain = Network()
    plain.tables.requires_grad_(False)
    frozen = recsys.shard(plain, SGD)
    frozen.load_state_dict(model.state_dict())
    frozen(some_ids()).backward()
    return ShardedTables(frozen).gather("a").equal(trained)


@pytest.mark.parametrize("ranks", [1, 2])
def test_freezing_after_sharding_is_refused_with_advice_that_works(ranks):
    assert all(run_ranks(ranks, _freezing))


def _in_eval_mode():
    model = recsys.shard(Network(), SGD)
    before = ShardedTables(model).gather("a")
    model.eval()(some_ids())
    model.train()(some_ids()).backward()
    trained = not ShardedTables(model).gather("a").equal(before)
    recsys.shard(Network(), TableOptions(frozen=True)).eval()(some_ids()).backward()
    with pytest.raises(UserError, match="ran in eval mode"):
        model.eval()(some_ids()).backward()
    return trained


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_in_eval_mode_is_refused_unless_the_tables_are_frozen(ranks):
    assert all(run_ranks(ranks, _in_eval_mode))
