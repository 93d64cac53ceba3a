"""Drawn candidates, their softmax, and the windows that sequence models train on."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import cross_entropy

from recsys.batch import SoftmaxTargets
from recsys.data import Feature
from recsys.data.encoder.events.live import LiveItems
from recsys.data.encoder.events.timeline import EVENT
from recsys.data.encoder.id_index import IdIndex
from recsys.data.encoder.rows import Rows
from recsys.data.loading.candidates import Candidates, live_candidates
from recsys.data.loading.windows import WindowLoader, Windows
from recsys.errors import UserError
from recsys.models import Inputs, SASRec
from recsys.training.objectives.retrieval import Retrieval
from recsys.training.objectives.softmax import softmax_loss
from tests.support.logs import prepared, write

ROLES = {"user": "user", "item": "item", "time": "t", "infer": False}


def test_the_loss_and_its_gradients_are_those_of_cross_entropy():
    torch.manual_seed(0)
    users, items = (torch.randn(n, 5).double().requires_grad_() for n in (150, 20_000))
    log_q, weights = -torch.rand(20_000).double(), torch.rand(150).double()
    targets = torch.randint(20_000, (150,))
    found = 3 * softmax_loss(users, items, SoftmaxTargets(log_q, targets, weights, 150))
    logits = users @ items.T - log_q.expand(150, -1).scatter(1, targets[:, None], 0.0)
    wanted = 3 * cross_entropy(logits, targets, reduction="none") @ weights
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(it, (users, items)) for it in (found, wanted)))


def test_autocast_rounds_only_the_products():
    torch.manual_seed(0)
    users, items = (torch.randn(n, 8).requires_grad_() for n in (100, 300))
    choices = SoftmaxTargets(-torch.rand(300), torch.randint(300, (100,)), torch.rand(100), 100)
    exact = softmax_loss(users, items, choices)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = softmax_loss(users, items, choices)
    assert rounded.dtype == torch.float32 and 0 < abs(rounded / exact - 1) < 2e-3
    for one, two in zip(
        *(torch.autograd.grad(it, (users, items)) for it in (exact, rounded)), strict=True
    ):
        assert (one - two).norm() < 0.02 * one.norm()


def test_log_q_is_the_chance_to_be_a_candidate(tmp_path):
    rng = np.random.default_rng(0)
    log = {"user": range(400), "item": rng.zipf(1.5, 400) % 20, "t": range(400)}
    dataset = prepared(write(tmp_path / "log.csv", log), label=None, **ROLES)
    rows = dataset.loader("train", 1).data
    candidates = Candidates(dataset.encoder, rows, None, 6)
    sums = np.zeros(candidates.count)
    for key in range(2000):
        items = rng.choice(rows.records["user_item"][:, 1], 8)
        chosen, choices = candidates.draw(key, items, np.ones(8), slice(None), np.arange(8))
        assert (chosen[choices.targets] == items).all()
        sums[chosen] += (-choices.log_q).exp().numpy() / 2000
    np.testing.assert_allclose(sums, 1, atol=0.12)


def test_a_large_catalog_is_described_step_by_step_as_a_kept_one_is(tmp_path, monkeypatch):
    items = np.arange(90) % 30
    log = {"user": range(90), "item": items, "t": range(90), "price": items / 7}
    log["tags"] = ["|".join("abc"[: it % 4]) for it in items]
    features = {"tags": Feature("list"), "price": Feature("number")}
    dataset = prepared(write(tmp_path / "log.csv", log), label=None, features=features, **ROLES)
    rows = dataset.loader("train", 1).data
    kept = Candidates(dataset.encoder, rows, None, 6)
    monkeypatch.setattr("recsys.data.loading.candidates._MOST_BYTES_KEPT", 100)
    large = Candidates(dataset.encoder, rows, None, 6)
    assert large._kept is None is not kept._kept
    for some in ([7, 3, 29], [5, 30], [30], []):
        ours, theirs = (Rows.joined([it.rows_of(np.array(some, int))]) for it in (large, kept))
        assert np.array_equal(ours.records, theirs.records) and ours.absent == theirs.absent
        assert np.array_equal(ours.values, theirs.values)


def test_live_candidates_estimate_a_sum_over_the_live_items_and_the_targets():
    events = np.zeros(60, EVENT)
    events["item"] = events["time"] = np.arange(60)
    live = LiveItems(events, 10, IdIndex(pa.array([f"i{n}" for n in range(60)])))
    targets, times, sums = np.array([22, 59, 3]), np.array([25, 25, 45]), np.zeros(60)
    for key in range(1500):
        chosen, log_q = live_candidates(live, key, 20, targets, times)
        sums[chosen] += np.exp(-log_q) / 1500
    wanted = np.isin(np.arange(60), [*range(10, 25), *range(30, 45), *targets])
    np.testing.assert_allclose(sums, wanted, rtol=0.15)


@pytest.mark.parametrize(
    ("settings", "oldest_first", "is_live"),
    [
        ({"split": "time"}, False, True),
        ({"split": "user_time"}, False, False),
        ({"split": "user_time"}, True, True),
        ({"split": "leave_one_out"}, True, False),
    ],
)
def test_windows_go_oldest_first_among_live_items(settings, oldest_first, is_live, tmp_path):
    steps = np.random.default_rng(0).permutation(1200)
    log = {"user": steps % 17, "item": steps // 10, "t": steps}
    path = write(tmp_path / "log.csv", log)
    dataset = prepared(path, label=None, sequence="past", **ROLES, **settings)
    objective = Retrieval(SASRec(Inputs(dataset.features), negatives=300), dataset.encoder)
    plain = dataset.loader("train", 20)
    if oldest_first:
        plain = replace(plain, oldest_first=True, time_order=dataset.time_order())
    ids = np.array(dataset.encoder.catalog("item").ids.to_pylist(), int)
    batches = list(objective.training_loader(dataset, plain))
    assert sum(it.choices.total for it in batches) == dataset.rows("train")
    candidates = [ids[it.items.numpy()[: len(it.choices.log_q)]] for it in batches]
    targets = [its[it.choices.targets.numpy()] for its, it in zip(candidates, batches, strict=True)]
    assert (
        all(it.max() <= its.max() for it, its in zip(candidates, targets, strict=True)) == is_live
    )
    if oldest_first:
        assert (np.diff([it.max() for it in targets]) >= 0).all()
        assert max(map(np.ptp, targets)) < 30


def epoch_of(dataset, label, ranks):
    """Each target, with the items that it is predicted from and its share of the step's weight."""
    ids, found = dataset.encoder.catalog("item").ids.to_pylist(), []
    rows = dataset.loader("train", 1).data
    parts = {
        "windows": Windows.of(dataset, rows.records, label),
        "candidates": Candidates(dataset.encoder, rows, label, "all"),
    }
    for rank in range(ranks):
        for batch in WindowLoader(rows, 100, 0, rank, ranks, True, **parts):
            places, positions = batch.past.places.flatten(), batch.past.positions.flatten()
            examples = (batch.past.last, batch.choices.targets, batch.choices.weights)
            for last, item, share in zip(*examples, strict=True):
                seen = places[last - positions[last] : last + 1] if last >= 0 else []
                found.append(("".join(ids[it] for it in seen), ids[item], round(float(share), 3)))
    return Counter(found)


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_each_row_is_a_target_once_after_the_events_before_it(ranks, tmp_path):
    log = {"user": [*"uuuuuuuvvw"], "item": [*"gabcdefbac"], "t": [9, 1, 2, 2, 2, 3, 4, 1, 2, 1]}
    sequence = {"sequence": "past", "features": {"past": Feature("history", max_length=3)}}
    dataset = prepared(write(tmp_path / "log.csv", log), label=None, **ROLES, **sequence)
    pairs = ["d e", "de f", "def g", "a b", "ab c", "abc d", " a", " b", "b a", " c"]
    assert epoch_of(dataset, None, ranks) == Counter((*it.split(" "), 0.1) for it in pairs)


@pytest.mark.parametrize(("positives_only", "before"), [(False, "abc"), (True, "ac")])
def test_labels_weights_and_remembered_events_decide_the_targets(positives_only, before, tmp_path):
    history = Feature("history", positives_only=positives_only)
    settings = {**ROLES, "weight": "w", "sequence": "past", "features": {"past": history}}

    def prepare(name, items, times, labels, weights, **more):
        log = {"user": ["u"] * len(items), "item": [*items], "t": times, "y": labels, "w": weights}
        return prepared(write(tmp_path / name, log), **settings, **more)

    first = prepare("1.csv", "abc", [1, 2, 3], [1, 0, 1], [1, 1, 1])
    later = prepare("2.csv", "fde", [4, 3, 3], [0, 1, 1], [5, 1, 3], previous=first.encoder)
    assert epoch_of(later, 0, 1) == {(before, "d", 0.25): 1, (f"{before}d", "e", 0.75): 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user": None}, "needs data.user, data.item and data.time"),
        ({"time": None}, "needs the column that orders the rows"),
        ({"sequence": "item"}, "is a column or another feature"),
    ],
)
def test_a_sequence_that_cannot_be_built_is_refused(settings, message, tmp_path):
    log = write(tmp_path / "log.csv", {"user": [*"uv"], "item": [*"ab"], "t": [1, 2]})
    with pytest.raises(UserError, match=message):
        prepared(log, label=None, **(ROLES | {"sequence": "past"} | settings))
