"""Drawn candidates, their softmax, and the windows that sequence models train on."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from recsys.batch import SoftmaxTargets
from recsys.data import Feature
from recsys.data.loading.candidates import Candidates
from recsys.data.loading.windows import WindowLoader, Windows
from recsys.errors import UserError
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
        chosen, choices = candidates.draw(key, items, np.ones(8), slice(None))
        assert (chosen[choices.targets] == items).all()
        sums[chosen] += (-choices.log_q).exp().numpy() / 2000
    np.testing.assert_allclose(sums, 1, atol=0.12)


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
