"""A request, and one retriever's scores for it."""

from typing import NamedTuple, Protocol

import numpy as np


class Scores(Protocol):
    """Of all items, by their positions in the catalog. Of equal ones, the earlier is better."""

    def best(self, offered: np.ndarray, k: int) -> np.ndarray:
        """Up to `k` of the items that a mask offers, best first."""

    def of(self, items: np.ndarray) -> np.ndarray: ...


class Query(NamedTuple):
    """What a recommender knows of one request."""

    events: np.ndarray
    """The user's `EVENT`s so far, oldest first."""
    cutoff: int
    """Others' events count if they are strictly before it."""
    trained: Scores | None = None
    """Those of the trained retriever."""
    ids: np.ndarray = np.zeros(0, np.int64)
    numbers: np.ndarray = np.zeros(0, np.float32)
    """Both are of its context."""
    user: int = -1
    """The position in the catalog."""

    def history(self, most: int) -> np.ndarray:
        """The items of its last positive events, newest first."""
        return self.events["item"][self.events["positive"]][: -most - 1 : -1].astype(np.int64)


class DenseScores(NamedTuple):
    """A score for every item. Only those above `least` are retrieved."""

    values: np.ndarray
    least: float = -np.inf

    def best(self, offered: np.ndarray, k: int) -> np.ndarray:
        values = np.where(offered[: len(self.values)], self.values, -np.inf)
        # The k-th best of a part is a quick bound on that of the whole.
        part = values[: max(16 * k, len(values) // 16)]
        bound = np.partition(part, -k)[-k] if k < len(part) else self.least
        near = np.flatnonzero(values >= bound if bound > self.least else values > self.least)
        return near[_top(values[near], k)]

    def of(self, items: np.ndarray) -> np.ndarray:
        return np.where(
            (items >= 0) & (items < len(self.values)), self.values.take(items, mode="clip"), 0
        )


class SparseScores(NamedTuple):
    """Positive scores for ascending `items`. All others score 0."""

    items: np.ndarray
    values: np.ndarray

    @classmethod
    def summed(cls, items: np.ndarray, values: np.ndarray) -> "SparseScores":
        """From items in any order, with repeats."""
        distinct, places = np.unique(items, return_inverse=True)
        return cls(distinct, np.bincount(places, values, len(distinct)))

    def best(self, offered: np.ndarray, k: int) -> np.ndarray:
        open_ = np.flatnonzero(offered[self.items])
        return self.items[open_[_top(self.values[open_], k)]]

    def of(self, items: np.ndarray) -> np.ndarray:
        if not len(self.items):
            return np.zeros(len(items))
        places = self.items.searchsorted(items)
        is_scored = self.items.take(places, mode="clip") == items
        return self.values.take(places, mode="clip") * is_scored


def _top(values: np.ndarray, k: int) -> np.ndarray:
    """Compared as float32, so that the order in which they were summed breaks no tie."""
    values = values.astype(np.float32)
    near = np.flatnonzero(values >= (np.partition(values, -k)[-k] if k < len(values) else -np.inf))
    return near[np.argsort(-values[near], kind="stable")[:k]]
