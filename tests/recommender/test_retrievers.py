"""The retrievers that count or solve, against their formulas written out."""

import weakref
from collections import Counter

import numpy as np
import pytest

from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.events.timeline import EVENT, FOR_EVER, Timeline
from recsys.errors import UserError
from recsys.recommender import past as past_module
from recsys.recommender.past import Past
from recsys.recommender.recommender import Recommender
from recsys.recommender.retrievers import Covisitation, Ease, Repeats, Trending
from recsys.recommender.scores import DenseScores, Query, SparseScores

pytestmark = pytest.mark.quick
ITEMS, COUNT, HOUR = 15, 300, 3600 * 10**6
RANDOM = np.random.default_rng(0)
USERS, EVENTS = RANDOM.integers(20, size=COUNT), np.zeros(COUNT, EVENT)
EVENTS["time"], EVENTS["item"] = np.arange(COUNT) // 2 * HOUR, RANDOM.integers(ITEMS, size=COUNT)
EVENTS["positive"] = RANDOM.random(COUNT) < 0.8
STORED = Timeline.of(USERS, EVENTS).numbered(20)


@pytest.fixture(params=[[], [170, 260, 299]], ids=["stored", "live"])
def past(request, monkeypatch):
    monkeypatch.setattr(past_module, "_SUMS_EVERY", 32)
    first, *later = (
        Timeline.of(USERS[it], EVENTS[it]) for it in np.split(np.arange(COUNT), request.param)
    )
    return Past(EventState({"item": range(ITEMS)}, first.numbered(20), recent=tuple(later)), True)


def query_of(user, cutoff):
    return Query(EVENTS[(user == USERS) & (EVENTS["time"] < cutoff)], cutoff)


def known_at(cutoff):
    return EVENTS["positive"] & (EVENTS["time"] < cutoff)


def all_scores(retriever, past, query):
    return retriever.scores(past, query).of(np.arange(ITEMS))


@pytest.mark.parametrize("cutoff", [0, 100 * HOUR, FOR_EVER])
def test_trending_and_the_rankers_counts_know_only_earlier_events(past, cutoff):
    known = EVENTS[known_at(cutoff)]
    weights = 0.5 ** ((known["time"].max(initial=0) - known["time"]) / (5 * HOUR))
    found = all_scores(Trending(5 * 3600), past, query_of(0, cutoff))
    np.testing.assert_allclose(found, np.bincount(known["item"], weights, ITEMS))
    (counts,), (firsts, lasts) = past.counts(np.arange(ITEMS), [cutoff])
    for item in range(ITEMS):
        times = known["time"][known["item"] == item]
        assert counts[item] == len(times)
        np.testing.assert_equal(
            [firsts[item], lasts[item]], times[[0, -1]] if len(times) else [np.nan] * 2
        )
    shown = np.bincount(EVENTS["item"][EVENTS["time"] < cutoff], minlength=ITEMS)
    assert past.impressions(np.arange(ITEMS), cutoff).tolist() == shown.tolist()


@pytest.mark.parametrize("cutoff", [0, 100 * HOUR, FOR_EVER])
def test_covisitation_counts_pairs_of_one_users_earlier_events(past, cutoff):
    pairs = Counter()
    for user in range(20):
        items = EVENTS["item"][known_at(cutoff) & (user == USERS)]
        for (i, source), (j, item) in ((a, b) for a in enumerate(items) for b in enumerate(items)):
            pairs[source, item] += (
                (0 < abs(j - i) <= 3) * 0.7 ** (abs(j - i) - 1) * (1 if j > i else 0.4)
            )
    history = (query := query_of(3, cutoff)).history(24)
    weights = 0.6 ** np.arange(len(history))
    weights = 0.8 * weights / max(weights.sum(), 1) + 0.2 / max(len(history), 1)
    wanted = [weights @ np.log1p([pairs[it, item] for it in history]) for item in range(ITEMS)]
    np.testing.assert_allclose(all_scores(Covisitation(3, 0.7, 0.4, 0.6), past, query), wanted)


def test_ease_is_its_closed_form_and_reads_only_the_commonest_items(past):
    had = np.zeros((20, ITEMS))
    had[USERS[EVENTS["positive"]], EVENTS["item"][EVENTS["positive"]]] = 1
    counts, query = had.sum(0), query_of(3, FOR_EVER)
    inverse = np.linalg.inv(had.T * had.sum(1) ** -0.3 @ had + np.diag(2 + counts * 0.25))
    weights = (np.eye(ITEMS) - inverse / inverse.diagonal()) * (counts[:, None] / counts) ** 0.2
    found = all_scores(Ease(2, 0.2, 0.3, 0.2).fitted(STORED.positives), past, query)
    np.testing.assert_allclose(found, (had[3] @ weights).clip(0), atol=1e-5)
    few = Ease(most_items=4).fitted(STORED.positives)
    assert sorted(counts[few.solved["items"]]) == sorted(counts)[-4:]
    assert set(np.flatnonzero(all_scores(few, past, query))) <= set(few.solved["items"])


def test_repeats_are_the_users_own_items(past):
    query = query_of(3, FOR_EVER)
    wanted = np.bincount(query.history(99), minlength=ITEMS)
    np.testing.assert_allclose(all_scores(Repeats(1), past, query), wanted, atol=1e-6)


@pytest.mark.parametrize("k", [1, 7, 900])
def test_the_best_offered_items_come_first_and_ties_go_to_the_earlier(k):
    values, offered = RANDOM.integers(5, size=500).astype(float), RANDOM.random(500) < 0.5
    wanted = [it for it in np.argsort(-values, kind="stable") if offered[it] and values[it]][:k]
    sparse = SparseScores(np.flatnonzero(values), values[values > 0])
    assert (
        DenseScores(values, 0).best(offered, k).tolist()
        == sparse.best(offered, k).tolist()
        == wanted
    )


def test_a_stored_recommender_lists_alike_and_damage_is_named(past, tmp_path):
    ease, offered = Ease().fitted(STORED.positives), np.arange(ITEMS) != 0
    (file := tmp_path / "r.npz").write_bytes(
        content := Recommender({"ease": ease}, ["ease"]).to_bytes()
    )
    stored, query = Recommender.read(file), query_of(3, FOR_EVER)
    items, scores = stored.best(past, query, offered, 99)
    assert sorted(items) == list(range(1, ITEMS))
    np.testing.assert_allclose(scores, all_scores(ease, past, query)[items], atol=1e-6)
    assert stored.best(past, query_of(-1, FOR_EVER), offered, 3)[0].tolist() == [1, 2, 3]
    file.write_bytes(content[:600] + b"?" + content[601:])
    with pytest.raises(UserError, match="damaged"):
        Recommender.read(file)


def test_an_index_that_is_replaced_is_freed_without_the_garbage_collector():
    past = Past(EventState({"item": range(ITEMS)}, STORED), False)
    index = weakref.ref(past.positive[0])
    del past
    assert index() is None
