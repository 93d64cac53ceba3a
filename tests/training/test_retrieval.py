"""Recall, NDCG and `recommend`, against plain loops over the scores of an export."""

import contextlib
import io
import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import recsys
from recsys.app import scoring
from recsys.data import Dataset, DataSettings, Feature, Join, prepare
from recsys.models import Inputs, RetrievalModel, TwoTower, retrieval, top_items
from recsys.models.base import build_model
from recsys.models.layers import Embeddings
from recsys.training.objectives import make_objective
from tests.support.jobs import commands
from tests.support.ranks import run_ranks

KS = [5, 1, 37, 10**12]


def rows(random, count, users, items):
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in random.integers(*users, count)],
            "item": [f"i{n}" for n in random.integers(*items, count)],
            "liked": (random.random(count) < 0.8).astype(int),
            "w": random.choice([0, 1, 7], count),
        }
    )


def _train(overrides):
    summary = recsys.train([*overrides, "run_dir=run"])
    scoring.export("run", "export")
    return summary


def _in(folder, work, *args):
    with contextlib.chdir(folder):
        return work(*args)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Items from i30 on have no training rows, so those of one genre tie for every user."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    parts = {
        "train": rows(random, 300, (0, 25), (0, 30)),
        "valid": rows(random, 60, (0, 25), (0, 50)),
        "test": rows(random, 150, (10, 30), (0, 70)),
        "later": rows(random, 120, (15, 35), (0, 80)),
    }
    for name in ("test", "later"):
        parts[name] = pd.concat([parts[name], parts[name][:40], parts["train"][:30]])
    items = pd.DataFrame({"item": [f"i{n}" for n in range(60)], "genre": list("abc") * 20})
    for name, frame in {**parts, "items": items}.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    data = "data=file data.path=train.csv data.valid_path=valid.csv data.test_path=test.csv"
    roles = "data.user=user data.item=item data.label=liked data.weight=w data.min_count=1"
    model = f"model=two_tower model.top_k={str(KS).replace(' ', '')} trainer.max_steps=3"
    overrides = f"{data} {roles} data.joins=[{{path:items.csv,key:item}}] {model}".split()
    [summary] = run_ranks(1, _in, folder, _train, overrides)
    log = pd.concat([parts[name] for name in ("train", "valid", "test")])
    counts = parts["train"].item.value_counts()
    catalog = sorted({*log.item, *items.item}, key=lambda item: (-counts.get(item, 0), item))
    grid = pd.DataFrame(product(sorted(set(log.user)), catalog), columns=["user", "item"])
    grid["score"] = recsys.Scorer.load(folder / "export").score(grid)
    assert grid.duplicated(["user", "score"]).mean() > 0.3
    return folder, parts, grid, summary


def plain_lists(grid, past):
    """Each user's unseen items, best first. The sort is stable, and the grid in catalog order."""
    seen = set(zip(past.user, past.item, strict=True))
    lists = {}
    for user, item, _ in sorted(grid.itertuples(index=False), key=lambda row: -row.score):
        if (user, item) not in seen:
            lists.setdefault(user, []).append(item)
    return lists


def plain_metrics(grid, past, held_out):
    popular = plain_figures(grid.assign(score=0), past, held_out)
    baseline = {f"popularity_{name}": value for name, value in popular.items() if "@" in name}
    return plain_figures(grid, past, held_out) | baseline


def plain_figures(grid, past, held_out):
    lists, liked = plain_lists(grid, past), held_out[held_out.liked == 1]
    by_user = []
    for user, its in liked[liked.user.isin(lists)].groupby("user"):
        if wanted := set(its.item) - set(past.item[past.user == user]):
            figures = {}
            for k in KS:
                places = [n for n, item in enumerate(lists[user][:k]) if item in wanted]
                ideal = sum(1 / math.log2(n + 2) for n in range(min(k, len(wanted))))
                figures[f"recall@{k}"] = len(places) / len(wanted)
                figures[f"ndcg@{k}"] = sum(1 / math.log2(n + 2) for n in places) / ideal
            by_user.append(figures)
    metrics = {**pd.DataFrame(by_user).mean(), "users": len(by_user), "rows": len(held_out)}
    strangers = (~liked.user.isin(lists)).sum()
    return metrics | ({"rows_of_unknown_users": strangers} if strangers else {})


def _measure(source, scores_at_once, output):
    retrieval.SCORES_AT_ONCE = top_items.SCORES_AT_ONCE = scores_at_once
    retrieval._ROWS_ON_A_RANK = 8  # So that every rank has items.
    for k in (4, 10**12):
        scoring.recommend(source, output / f"{k}.csv", top_k=k)
    return {name: scoring.evaluate(source, f"{name}.csv") for name in ("test", "later")}


@pytest.mark.parametrize(
    ("ranks", "source", "scores_at_once"), [(1, "export", 2**22), (2, "run", 64 * 7)]
)
def test_metrics_and_lists_equal_plain_loops(shop, tmp_path, ranks, source, scores_at_once):
    folder, parts, grid, summary = shop
    train, earlier = parts["train"], pd.concat([parts["train"], parts["valid"]])
    assert summary["valid"] == pytest.approx(plain_metrics(grid, train, parts["valid"]))
    assert summary["test"] == pytest.approx(plain_metrics(grid, earlier, parts["test"]))
    for found in run_ranks(ranks, _in, folder, _measure, source, scores_at_once, tmp_path):
        for name, metrics in found.items():
            assert metrics == pytest.approx(plain_metrics(grid, earlier, parts[name]))
        assert found["later"]["rows_of_unknown_users"] > 0
        assert found["later"][f"recall@{KS[-1]}"] < 1 == found["test"][f"recall@{KS[-1]}"]
    lists = plain_lists(grid, pd.concat([earlier, parts["test"]]))
    for k in (4, 10**12):
        top = pd.read_csv(tmp_path / f"{k}.csv")
        assert top.groupby("user").item.agg(list).to_dict() == {u: v[:k] for u, v in lists.items()}
        both = top.merge(grid, on=["user", "item"])
        np.testing.assert_allclose(both.score_x, both.score_y, atol=1e-5)


@pytest.mark.parametrize("step", [1, 3, 7, 64])
@pytest.mark.parametrize("k", [1, 4, 40])
def test_ties_fall_to_the_earlier_item_in_blocks_of_any_size(monkeypatch, step, k):
    monkeypatch.setattr(top_items, "SCORES_AT_ONCE", 9 * step)
    random = torch.Generator().manual_seed(0)
    users, items = (torch.randint(-1, 2, (n, 2), generator=random).float() for n in (9, 40))
    seen = torch.rand(9, 40, generator=random) < 0.3
    scores, order = (
        (users @ items.T).masked_fill(seen, -torch.inf).sort(stable=True, descending=True)
    )
    found = top_items.top_items(users, items, seen.nonzero().T, k)
    assert torch.equal(found[0], scores[:, :k])
    assert torch.equal(found[1], order.masked_fill(scores.isinf(), -1)[:, :k])


@pytest.mark.parametrize("step", [97, 250, 1000])
def test_copies_of_a_vector_tie_though_float32_sums_round_by_position(monkeypatch, step):
    monkeypatch.setattr(top_items, "SCORES_AT_ONCE", 64 * step)
    random = torch.Generator().manual_seed(0)
    users, distinct = (torch.randn(n, 64, generator=random) for n in (33, 400))
    copies = torch.randint(400, (503,), generator=random)
    seen = torch.rand(33, 503, generator=random) < 0.2
    scores = (users.double() @ distinct.double().T).float()[:, copies].masked_fill(seen, -torch.inf)
    scores, order = scores.sort(stable=True, descending=True)
    found = top_items.top_items(users, distinct[copies], seen.nonzero().T, 5)
    assert torch.equal(found[0], scores[:, :5])
    assert torch.equal(found[1], order[:, :5])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("log"), np.random.default_rng(0)
    log = rows(random, 400, (0, 100), (0, 30))[["user", "item"]]
    log = log.assign(genre="g" + log.item.str[-1], price=random.random(400), earlier="i1|i2")
    log.to_csv(folder / "log.csv", index=False)
    log[:3].assign(item="i29").to_csv(folder / "valid.csv", index=False)
    items = {"item": [f"i{n}" for n in range(30)], "brand": list("ab") * 15}
    pd.DataFrame(items).assign(size=random.random(30)).to_csv(folder / "items.csv", index=False)
    settings = DataSettings(
        str(folder / "log.csv"),
        str(folder / "valid.csv"),
        user="user",
        item="item",
        joins=(Join(str(folder / "items.csv"), "item"),),
        features={"earlier": Feature("history", column="earlier")},
    )
    return Dataset(prepare(settings, progress=False))


class Constant(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value, self.users = value, []

    def forward(self, batch):
        self.users += batch.users[batch.users >= 0].tolist()
        return torch.full((len(batch.mask), 2, 3), self.value)


def test_only_users_with_held_out_rows_are_ranked(dataset):
    objective, module = (
        make_objective(TwoTower(Inputs(dataset.features)), dataset.encoder),
        Constant(1.0),
    )
    [batch] = dataset.loader("valid", 3)
    objective.evaluate(module, [batch])
    assert module.users == sorted(set(batch.users.tolist()))
    with pytest.raises(recsys.UserError, match="vectors are not finite"):
        objective.evaluate(Constant(math.nan), [batch])


def warning_of(factory, encoder):
    with contextlib.redirect_stderr(io.StringIO()) as text:
        make_objective(build_model(factory, Inputs(encoder.features), 0), encoder)
    return text.getvalue().partition(" leave ")[2].partition(" empty")[0]


def own_model(*names):
    def factory(inputs):
        model = RetrievalModel(inputs)
        model.tables = Embeddings(inputs, [f for f in inputs.features.ids if f.name in names])
        return model

    return factory


def test_a_warning_names_just_the_features_that_ranking_leaves_empty(dataset):
    encoder = dataset.encoder
    released = encoder.with_state(replace(encoder.transforms.state, latest={}))
    crossed = partial(TwoTower, item_side=["genre"], user_side=["price", "size"])
    assert warning_of(crossed, encoder) == "size (model.user_side)"
    assert warning_of(own_model("user", "item", "genre"), encoder) == ""
    history = "earlier (a history column)"
    assert warning_of(partial(TwoTower, item_side=["brand", "size"]), released) == history
    assert warning_of(crossed, released) == (
        f"{history}, price (model.user_side), size (model.user_side), genre (model.item_side)"
    )
    assert warning_of(own_model("user", "item", "brand"), released) == ""
    assert warning_of(own_model("user", "item", "genre"), released) == "genre"


def _moved_by_size(folder, features):
    dataset = Dataset(folder)
    [batch] = dataset.loader("valid", 3)
    size = dataset.features.numbers.index("size")
    model = recsys.shard(TwoTower(Inputs(features)), recsys.TableOptions(frozen=True))
    before = model(batch)
    batch.numbers[:, size] += 1
    return ((model(batch) - before).abs().amax(dim=(0, 2)) > 0).tolist()


def test_the_towers_read_joined_numbers_unless_the_encoder_says_not_to(dataset):
    assert run_ranks(1, _moved_by_size, dataset.folder, dataset.features) == [[False, True]]
    without = replace(dataset.features, side_numbers=False)
    assert run_ranks(1, _moved_by_size, dataset.folder, without) == [[False, False]]


def changing_log(random, count, start, users, items):
    log = rows(random, count, users, items).drop(columns="w")
    number = log.item.str[1:].astype(int)
    return log.assign(
        t=start + np.arange(count),
        genre="g" + (number % 4).astype(str),
        price=number + random.random(count),
        mood=random.choice(["calm", "busy"], count),
        earlier=[f"i{a}|i{b}" for a, b in random.integers(0, 30, (count, 2))],
    )


def grid_of(known, log, folder):
    """Every user with every item, described by the `known` rows and scored as rows are."""
    users = known.groupby("user")[["mood", "earlier"]].last().reindex(sorted(set(log.user)))
    by_item = [frame.groupby("item")[["genre", "price"]] for frame in (known, log)]
    items = by_item[0].last().combine_first(by_item[1].first())
    counts = pd.read_csv(folder / "train.csv").item.value_counts()
    items = items.loc[sorted(items.index, key=lambda item: (-counts.get(item, 0), item))]
    grid = users.reset_index().merge(items.reset_index(), how="cross")
    return grid[["user", "item"]].assign(score=recsys.Scorer.load(folder / "export").score(grid))


def test_columns_of_the_log_count_by_their_latest_known_values(tmp_path):
    random = np.random.default_rng(0)
    parts = {
        "train": changing_log(random, 300, 0, (0, 25), (0, 30)),
        "valid": changing_log(random, 60, 300, (0, 28), (0, 40)),
        "test": changing_log(random, 150, 400, (10, 30), (0, 50)),
    }
    for name, frame in parts.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    overrides = [
        *("data=file", "data.path=train.csv", "data.valid_path=valid.csv", "data.label=liked"),
        *("data.test_path=test.csv", "data.user=user", "data.item=item", "data.ignore=[t]"),
        *("data.features={earlier:{kind:history}}", "data.numbers=[price]", "model=two_tower"),
        *("model.item_side=[genre,price]", "model.user_side=[mood]", "trainer.max_steps=3"),
        f"model.top_k={str(KS).replace(' ', '')}",
    ]
    [summary] = run_ranks(1, _in, tmp_path, _train, overrides)
    log = pd.concat(parts.values())
    for part, start in (("valid", 300), ("test", 400)):
        known = log[log.t < start]
        wanted = plain_metrics(grid_of(known, log, tmp_path), known, parts[part])
        assert summary[part] == pytest.approx(wanted)
    output = tmp_path / "top.csv"
    [[(status, _, err)]] = commands(1, ["recommend", tmp_path / "export", "--output", output])
    assert (status, err) == (0, "")
    top, grid = pd.read_csv(output), grid_of(log, log, tmp_path)
    lists = {user: items[:10] for user, items in plain_lists(grid, log).items()}
    assert top.groupby("user").item.agg(list).to_dict() == lists
    both = top.merge(grid, on=["user", "item"])
    np.testing.assert_allclose(both.score_x, both.score_y, atol=1e-5)
