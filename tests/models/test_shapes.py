"""Every model on unusual features, and what each refuses, without sharding."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from recsys import models
from recsys.batch import Batch
from recsys.config import build_option, options
from recsys.data.encoder.blocks import InBlocks
from recsys.errors import SettingError, UserError
from recsys.features import Features, IdFeature, Table, Task
from recsys.models import Inputs
from recsys.models.base import build_model
from recsys.models.spec import model_from_spec, model_spec
from recsys.serving.eager import use_stored_tables
from recsys.sharding import table_shapes
from tests.life_cycle.axes import COUNTING

pytestmark = pytest.mark.quick
MODELS = [name for name in options("model") if name not in ("custom", *COUNTING)]
FEATURES = Features(
    tables=(Table("user", 9), Table("items", 7, "mean"), Table("type", 3)),
    ids=(
        IdFeature("user", "user", describes="user"),
        IdFeature("items", "items", describes="item"),
        IdFeature("past", "items", 2.0, 3, history_of="items"),
        IdFeature("type", "type"),
    ),
    numbers=("x", "y"),
    tasks=(Task("click", label_mean=0.1),),
    user="user",
    item="items",
    sequence="past",
)
KINDS = {
    "plain": FEATURES,
    "no numbers": replace(FEATURES, numbers=()),
    "weighted": replace(FEATURES, weighted=True),
    "no ids": replace(FEATURES, tables=(), ids=(), user=None, item=None, sequence=None),
}


def example(features, history=(0, 3, 1, 2, 0)):
    """Four rows and one of padding."""
    mask = torch.tensor([True] * 4 + [False])
    lengths = [torch.tensor(history) if f.history_of else mask.long() for f in features.ids]
    lengths = torch.cat([torch.zeros(0, dtype=torch.int64), *lengths])
    values = torch.arange(int(lengths.sum())) % 3
    weights = 1 + values / 2 if features.weighted else None
    ids = KeyedJaggedTensor([f.name for f in features.ids], values, weights, lengths)
    numbers = torch.arange(5.0)[:, None].expand(-1, len(features.numbers))
    batch = Batch(ids, numbers, torch.zeros(5, 1), mask.float(), mask, 4, 4.0)
    counts = np.array(history)
    events, last = np.arange(counts.sum()), np.where(counts > 0, counts.cumsum() - 1, -1)
    return replace(batch, past=InBlocks.of(counts, events % 4, events, last).as_tensors(batch))


def runnable(factory, features, widths=None):
    model = build_model(factory, Inputs(features, 8, (widths or {}).get), seed=0)
    random = torch.Generator().manual_seed(0)
    tables = {
        name: torch.randn(shape, generator=random, requires_grad=True)
        for name, shape in table_shapes(model).items()
    }
    use_stored_tables(model, {name: weight.__getitem__ for name, weight in tables.items()})
    return model, tables


def outputs_of(model, batch):
    """With what the model adds to the loss, if anything."""
    found = model(batch)
    return sum(found) if isinstance(found, tuple) else found


@pytest.mark.parametrize("history", [(0, 3, 1, 2, 0), (0,) * 5])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_every_weight_takes_part_whatever_the_features(name, kind, history):
    """A weight with no gradient on one rank would leave the others waiting for it."""
    features, factory = KINDS[kind], build_option("model", name)
    if kind == "no ids" and name in ("din", "two_tower", "sasrec", "hstu"):
        with pytest.raises(UserError, match="model=din" if name == "din" else "A retrieval model"):
            runnable(factory, features)
        return
    model, tables = runnable(factory, features, {"user": 1, "items": 10})
    outputs = outputs_of(model, example(features, history))
    assert len(outputs) == 5 and outputs.isfinite().all()
    outputs.sum().backward()
    for key, weight in [*model.named_parameters(), *tables.items()]:
        assert weight.grad is not None and weight.grad.isfinite().all(), key


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_under_autocast(name):
    model, _ = runnable(build_option("model", name), FEATURES, {"user": 4})
    full = outputs_of(model, example(FEATURES))
    with torch.autocast("cpu", torch.bfloat16):
        half = outputs_of(model, example(FEATURES))
    half.sum().backward()
    torch.testing.assert_close(half.float(), full, atol=0.2, rtol=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_its_spec_rebuilds_it(name):
    model = build_model(build_option("model", name), Inputs(FEATURES, 8, {"user": 3}.get), seed=1)
    again = model_from_spec(model_spec(model), FEATURES)
    assert model_spec(again) == model_spec(model)
    assert table_shapes(again) == table_shapes(model)


def test_first_order_terms_are_tables_of_width_one():
    shapes = table_shapes(models.DeepFM(Inputs(FEATURES, 8)))
    assert (shapes["items"], shapes["items_linear"]) == ((7, 8), (7, 1))


def test_dense_weights_follow_the_seed_alone():
    def weights(seed):
        torch.rand(seed + 1)
        return build_model(models.DCNv2, Inputs(FEATURES), seed).head.linear.weight

    assert torch.equal(weights(1), weights(1)) and not torch.equal(weights(1), weights(2))


def test_the_users_tower_is_blind_to_the_item():
    model, tables = runnable(partial(models.TwoTower, user_side=["x"]), FEATURES)
    model(example(FEATURES, history=(0,) * 5))[:, 0].sum().backward()
    assert tables["user"].grad.any() and not tables["items"].grad.any()
    assert "leaves out type, y." in model.warnings()[0]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("dlrm", "top", []),
        ("dlrm", "bottom", [8, 0]),
        ("dcn_v2", "dropout", 1.0),
        ("dcn_v2", "dropout", float("nan")),
        ("dcn_v2", "rank", 0),
        ("dcn_v2", "cross_layers", 0),
        ("final_mlp", "heads", 5),
        ("final_mlp", "first_context", ["usr"]),
        ("final_net", "first", [8, 5]),
        ("final_net", "first", []),
        ("mmoe", "experts", 0),
        ("two_tower", "temperature", 0.0),
        ("two_tower", "top_k", []),
        ("two_tower", "norm", "batch"),
        ("two_tower", "user_side", ["items"]),
    ],
)
def test_a_bad_setting_is_named(name, key, value):
    with pytest.raises(SettingError, match=f"{key}="):
        build_option("model", name, **{key: value})(Inputs(FEATURES))


@pytest.mark.parametrize(
    ("cls", "changes", "message"),
    [
        (models.DLRM, {"tasks": ()}, "data.label"),
        (models.FM, {"tasks": (Task("a"), Task("b"))}, "model=mmoe"),
        (models.FM, {"tables": (*FEATURES.tables, Table("user_linear", 2))}, "user_linear"),
    ],
)
def test_unsuitable_data_is_explained(cls, changes, message):
    with pytest.raises(UserError, match=message):
        cls(Inputs(replace(FEATURES, **changes)))
