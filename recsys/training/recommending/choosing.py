"""Choosing on validation: each retriever's settings, and the stages that help."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from recsys import distributed
from recsys.data.cells.times import SECOND
from recsys.data.encoder.events.timeline import Timeline
from recsys.recommender.recommender import FINAL, TRAINED, Recommender
from recsys.recommender.retrievers import RETRIEVERS, Ease, Retriever
from recsys.training.objectives.requests import Requests
from recsys.training.recommending.ranking import Examples, train_ranker

_TRIAL_REQUESTS, _RANKER_REQUESTS = 3000, 20_000
_WINDOWS = (1 / 2048, 1 / 256, 1 / 32, 1 / 4)
"""Over which the ranker counts recent events, in spans of the training split."""


def solved(retrievers: Mapping[str, Retriever], events: Timeline) -> dict[str, Retriever]:
    """Each fitted to the positive ones of these events. All ranks must call."""
    positives = events.positives
    return distributed.on_rank_zero(
        lambda: {n: it.fitted(positives) for n, it in retrievers.items()}
    )


def tuned(
    name: str, fixed: Mapping[str, float], events: Timeline, valid: Requests | None, k: int
) -> Retriever:
    """With each setting in turn at its best value, but for the `fixed`. All ranks must call."""
    chosen = RETRIEVERS[name](**fixed)
    if valid is None or not len(valid):
        return chosen
    trial = valid.sample(_TRIAL_REQUESTS)
    trial = replace(trial, vectors=trial.vectors[:, :0])

    @cache
    def fitted(retriever: Retriever) -> Retriever:
        return distributed.on_rank_zero(lambda: retriever.fitted(events.positives, trial=True))

    @cache
    def score(retriever: Retriever) -> float:
        if isinstance(retriever, Ease):  # Its `recency` takes no solving.
            ready: Retriever = replace(
                fitted(replace(retriever, recency=1)), recency=retriever.recency
            )  # type: ignore[call-arg]
        else:
            ready = fitted(retriever)
        return _ndcg(Recommender({name: ready}, [name]), trial, k)

    for key, values in chosen.choices.items():
        if key not in fixed:
            chosen = max([chosen, *(replace(chosen, **{key: it}) for it in values)], key=score)
    return chosen


def _ndcg(recommender: Recommender, requests: Requests, k: int) -> float:
    places = requests.places(requests.lists(recommender, k)[FINAL])
    return float(requests.metrics(places, [k])[f"ndcg@{k}"].mean())


def windows_of(requests: Requests, events: Timeline) -> list[float]:
    """The seconds over which a ranker counts recent events."""
    if not (requests.fitted.schema.replays and len(events)):
        return []
    first, last = np.quantile(events.events["time"], [0.01, 0.999]) / SECOND
    return [max(float(last - first), 1e-3) * it for it in _WINDOWS]


def with_best_stages(
    whole: Recommender, earlier: Recommender, withheld: Requests, valid: Requests, k: int, seed: int
) -> Recommender:
    """`whole`, with a ranker or else its best stage, and with no retriever that doesn't help.

    The ranker trains on the `withheld` requests, whose candidates come from the `earlier`
    retrievers that haven't seen them. All ranks must call.
    """
    valid = valid.sample(_RANKER_REQUESTS)
    train = Examples.of(earlier, withheld.sample(_RANKER_REQUESTS), k)
    held = Examples.of(whole, valid, k)
    lists = valid.lists(replace(whole, stages=[TRAINED]), k)
    lists[TRAINED] = lists[FINAL]  # With no other retriever, it has no list of its own.
    alone = {
        it: valid.metrics(valid.places(lists[it]), [k])[f"ndcg@{k}"].mean() for it in whole.stages
    }

    def with_ranker(stages: Sequence[str]) -> tuple[float, Recommender]:
        places = [whole.stages.index(it) for it in stages]
        if not (train and held and stages and len((some := train.only(places)).gains)):
            return 0.0, whole
        ranker, score = train_ranker(some, held.only(places), k, seed)
        return score, replace(whole, stages=stages, ranker=ranker)

    def choose() -> Recommender:
        score, chosen = with_ranker(whole.stages)
        for name in sorted(whole.stages, key=alone.__getitem__):
            if (fewer := with_ranker([it for it in chosen.stages if it != name]))[0] >= score > 0:
                score, chosen = fewer
        single = max(whole.stages, key=alone.__getitem__)
        chosen = chosen if score > alone[single] else replace(whole, stages=[single])
        return replace(chosen, retrievers={})

    return replace(distributed.on_rank_zero(choose), retrievers=whole.retrievers)
