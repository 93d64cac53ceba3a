"""The retrieval objective, on a stand-in for a model whose vectors are known."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from recsys import distributed
from recsys.data import Dataset, DataSettings, prepare
from recsys.errors import UserError
from recsys.features import Task
from recsys.models import Inputs, TwoTower, top_items
from recsys.training.objectives import make_objective
from recsys.training.objectives.ranking import Ranking
from tests.support.ranks import run_ranks

ROWS = {"train": 101, "valid": 40, "test": 61}


class Known(nn.Module):
    """A free vector for each table row."""

    def __init__(self):
        super().__init__()
        random = torch.Generator().manual_seed(0)
        self.vectors = nn.Parameter(torch.randn(2, 40, 3, generator=random))

    def forward(self, batch):
        towers = []
        for vectors, name in zip(self.vectors, ("user", "item"), strict=True):
            ids = batch.ids[name]
            rows = torch.repeat_interleave(ids.lengths().long())
            towers.append(torch.zeros(len(batch.mask), 3).index_add(0, rows, vectors[ids.values()]))
        return torch.stack(towers, dim=1)


@pytest.fixture(scope="module", params=[None, "liked"])
def log(request, tmp_path_factory):
    folder, random, parts = tmp_path_factory.mktemp("log"), np.random.default_rng(0), {}
    for part, rows in ROWS.items():
        parts[part] = {
            "user": [f"u{u}" for u in random.integers(0, 13, rows)],
            "item": [f"i{i}" for i in random.integers(0, 14, rows)],
            "liked": random.integers(0, 2, rows) if request.param else np.ones(rows, int),
        }
        pq.write_table(pa.table(parts[part]), folder / f"{part}.parquet")
    paths = [str(folder / f"{part}.parquet") for part in ROWS]
    roles = {"user": "user", "item": "item", "label": request.param, "ids": ("user", "item")}
    settings = DataSettings(*paths, **roles, infer=False, min_count=1, unknown_rate=0)
    return prepare(settings, progress=False), parts


def loss_gradient_and_metrics(folder):
    top_items.SCORES_AT_ONCE = 13 * 5  # Several blocks of items.
    dataset, module = Dataset(folder), Known()
    model = TwoTower(Inputs(dataset.features), top_k=[3, 20])
    objective = make_objective(model, dataset.encoder)
    ranks = {"rank": distributed.rank(), "world_size": distributed.world_size(), "shuffle": False}
    loss = objective.loss(module, dataset.loader("train", 140, **ranks).batch(0))
    loss.backward()
    found = {
        p: objective.evaluate(module, dataset.loader(p, 16, **ranks), p) for p in ("valid", "test")
    }
    return loss.detach(), module.vectors.grad, found


def vectors_of(module, folder, side, raw):
    rows = Dataset(folder).encoder.vocabulary(side).rows_of(pa.array(raw))
    return module.vectors[int(side == "item")][rows].double()


def plain_loss(module, folder, train):
    users, items = (vectors_of(module, folder, side, train[side]) for side in ("user", "item"))
    counts = torch.tensor([train["item"].count(item) for item in train["item"]])
    logits = users @ items.T - (counts / len(counts)).log()
    losses = []
    for row in np.flatnonzero(train["liked"]):
        rivals = [i for i, item in enumerate(train["item"]) if item != train["item"][row]]
        losses.append(logits[row, [row, *rivals]].logsumexp(0) - logits[row, row])
    return torch.stack(losses).mean()


def plain_recall(module, folder, parts, part, k):
    def pairs(part):
        return list(zip(*parts[part].values(), strict=True))

    past = pairs("train") + (pairs("valid") if part == "test" else [])
    items, recalls = sorted(set(parts["train"]["item"])), []
    for user in sorted({user for user, _, liked in pairs(part) if liked}):
        fresh = [item for item in items if (user, item) not in {pair[:2] for pair in past}]
        wanted = {item for who, item, liked in pairs(part) if who == user and liked} & set(fresh)
        if not wanted:
            continue
        query = vectors_of(module, folder, "user", [user])[0]
        order = (vectors_of(module, folder, "item", fresh) @ query).argsort(descending=True)
        recalls.append(len(wanted & {fresh[i] for i in order[:k]}) / len(wanted))
    return np.mean(recalls)


@pytest.mark.parametrize("world_size", [1, 3])
def test_loss_gradient_and_recall_equal_plain_loops(log, world_size):
    folder, parts = log
    losses, grads, found = zip(
        *run_ranks(world_size, loss_gradient_and_metrics, folder), strict=True
    )
    module = Known()
    wanted = plain_loss(module, folder, parts["train"])
    wanted.backward()
    assert float(sum(losses)) / world_size == pytest.approx(wanted.item(), rel=1e-5)
    torch.testing.assert_close(sum(grads) / world_size, module.vectors.grad)
    for part in ("valid", "test"):
        assert all(its[part] == found[0][part] for its in found)
        assert (found[0][part].watched, found[0][part].metrics["rows"]) == ("recall@3", ROWS[part])
        for k in (3, 20):
            recall = plain_recall(module, folder, parts, part, k)
            assert found[0][part].metrics[f"recall@{k}"] == pytest.approx(recall)


def test_an_output_of_the_wrong_shape_is_explained(log):
    batch = Dataset(log[0]).loader("train", 8).batch(0)
    with pytest.raises(UserError, match=r"here \[8, 1\], not \[8\]"):
        Ranking((Task("click"),)).loss(lambda batch: batch.weights, batch)


def test_the_first_step_does_not_wait_for_torchmetrics_and_pyplot():
    code = (
        "import sys, recsys.app; sys.exit(bool({'torchmetrics', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
