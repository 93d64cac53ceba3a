"""The inputs that describe a request's candidates, and the small network that orders them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recsys.data.cells.times import SECOND
from recsys.recommender.past import Past
from recsys.recommender.scores import Query, Scores

OF_A_RETRIEVER = 5
CONTEXT_ROWS = 1024
"""The ids of a request's context are hashed into so many vectors."""


def retriever_inputs(scores: Scores, best: np.ndarray, items: np.ndarray, most: int) -> np.ndarray:
    """[`OF_A_RETRIEVER`, items]: their scores, also beside the `best` one's, and their places."""
    values, places = scores.of(np.append(items, best[:1])), np.full(len(items), 2.0 * most)
    top = values[-1] if len(best) else 0.0
    values, scale = values[: len(items)], 1 / (abs(top) + 1e-6)
    if len(best):
        order = np.argsort(best)
        found = order.take(best.searchsorted(items, sorter=order), mode="clip")
        places = np.where(best[found] == items, found, places)
    squashed = np.arcsinh([values, values - top, 30 * scale * values])
    return np.array([*squashed, ((values - top) * scale).clip(-3, 3), np.log1p(places)])


def counter_inputs(
    past: Past, query: Query, items: np.ndarray, windows: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """[inputs, items] counts and ages, and the request's own inputs.

    `windows` are the seconds over which recent events are counted. A log with no clock has none.
    """
    events, now = query.events, past.newest(query.cutoff)
    times = [query.cutoff, *(now - round(it * SECOND) for it in windows)]
    counts, ends = past.counts(items, times)
    counts[1:] = counts[0] - counts[1:]
    own, lasts, repeats = np.unique(events["item"][::-1], return_index=True, return_counts=True)
    at = own.searchsorted(items)
    is_own = np.append(own, -2)[at] == items
    of_items = [*counts, past.impressions(items, query.cutoff)]
    of_items += [np.append(it, 0)[at] * is_own for it in (repeats, lasts + 1)]
    of_request: list[Any] = [len(events), np.count_nonzero(events["positive"]), len(own)]
    if windows:
        longest = 4 * max(windows)
        of_items += list(np.fmin((now - ends) / SECOND, longest) / min(windows))
        idle = (now - events["time"][-1]) / SECOND if len(events) else longest
        of_request.append(min(max(idle, 0), longest))
    return np.log1p(of_items), np.append(np.log1p(of_request), query.numbers)


def forward(weights: Mapping[str, Any], items: Any, request: Any, ids: Any) -> Any:
    """[..., candidates] logits, in NumPy or torch, from inputs that are scaled already.

    The request's side is computed once, and each candidate reads it.
    """
    shared = request @ weights["request"] + weights["context"][ids].sum(-2) + weights["bias"]
    hidden = (items @ weights["items"] + shared[..., None, :]).clip(min=0)
    return hidden @ weights["output"] + items @ weights["linear"]


@dataclass(frozen=True)
class Ranker:
    """A network of one hidden layer, with the means and scales of its inputs."""

    weights: Mapping[str, np.ndarray]

    def logits(self, items: np.ndarray, request: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """From [candidates, inputs], and the request's inputs and ids."""
        scaled = (
            ((it - self.weights[f"{name}_mean"]) * self.weights[f"{name}_scale"]).clip(-6, 6)
            for name, it in (("items", items), ("request", request))
        )
        return forward(self.weights, next(scaled), next(scaled), ids)
