"""The retrievers that take no gradient steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from recsys.data.cells.times import SECOND
from recsys.data.encoder.events.timeline import Timeline
from recsys.recommender.past import Past
from recsys.recommender.scores import DenseScores, Query, Scores, SparseScores

_MOST_SOURCES, _PAIRS_READ = 24, 12_000
"""The history items that co-visitation starts from, and about the events that it reads."""
_MOST_HISTORY = 1000
"""Of a user's events, the last that count."""


@dataclass(frozen=True)
class Retriever:
    """Scores items from the events before a request. Its fields are its settings."""

    choices: ClassVar[dict[str, Sequence[float]]] = {}
    """The values of each setting that validation chooses among."""

    def fitted(self, events: Timeline, trial: bool = False) -> Self:
        """With whatever it solves for on these positive events. A `trial` may be rough."""
        return self

    def scores(self, past: Past, query: Query) -> Scores:
        raise NotImplementedError


@dataclass(frozen=True)
class Trending(Retriever):
    """An item's events, each halved every `half_life` seconds."""

    half_life: float = 1e12
    choices: ClassVar = {"half_life": (1e12, *(3600 * 4.0**it for it in range(6, -3, -1)))}

    def scores(self, past: Past, query: Query) -> Scores:
        return DenseScores(past.decayed(query.cutoff, self.half_life * SECOND), least=0)


@dataclass(frozen=True)
class Repeats(Retriever):
    """The user's own items, each event weighing `recency` times the one after it."""

    recency: float = 0.99
    choices: ClassVar = {"recency": (0.5, 0.9, 0.99, 0.999)}

    def scores(self, past: Past, query: Query) -> Scores:
        history = query.history(_MOST_HISTORY)
        return SparseScores.summed(history, self.recency ** np.arange(len(history)) + 1e-9)


@dataclass(frozen=True)
class Covisitation(Retriever):
    """What other users had near the user's last items.

        C[b, a]  = the sum of decay^(d - 1) over the times that `a` came d events after `b`,
                   within the window, and `backward` times that where it came before
        score(a) = the sum over the history's items b of weight(b) * ln(1 + C[b, a])

    The weights fall by `recency` from the newest item back. `C` is never stored: it is counted for
    each request, from the latest events of each `b`.
    """

    window: float = 20
    decay: float = 0.9
    backward: float = 0.5
    recency: float = 0.75
    user_events: float = 100
    """Of a typical event's user. With few, windows are short, and more of them are read."""
    choices: ClassVar = {
        "recency": (0.3, 0.6, 0.75, 0.95),
        "decay": (0.5, 0.7, 0.9, 1.0),
        "backward": (0.0, 0.5, 1.0),
        "window": (5, 20, 50),
    }

    def fitted(self, events: Timeline, trial: bool = False) -> Self:
        return replace(self, user_events=_user_events(events))

    def scores(self, past: Past, query: Query) -> Scores:
        history, window = query.history(_MOST_SOURCES), int(self.window)
        weights = self.recency ** np.arange(len(history))
        weights = 0.8 * weights / max(weights.sum(), 1) + 0.2 / max(len(history), 1)
        most = np.ceil(weights * _PAIRS_READ / min(2 * window, self.user_events))
        sources, steps, items = past.neighbours(history, most.astype(int), query.cutoff, window)
        by_step = self.decay ** np.abs(np.abs(np.arange(-window, window + 1)) - 1)
        by_step[:window] *= self.backward
        # One sort of packed values is several times as fast as finding their order.
        packed = np.sort(items << 24 | sources << 16 | steps + window)
        pairs, sums = _sums(packed >> 16, by_step[packed & 0xFFFF])
        items, scores = _sums(pairs >> 8, weights[pairs & 0xFF] * np.log1p(sums))
        return SparseScores(items[scores > 0], scores[scores > 0])


def _user_events(events: Timeline) -> float:
    """How many a typical event's user has."""
    lengths = np.diff(events.offsets)
    return float(np.median(np.append(lengths.repeat(lengths), 1)))


def _sums(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By sorted keys."""
    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])
    return keys[firsts], np.add.reduceat(values, firsts)


@dataclass(frozen=True)
class Ease(Retriever):
    """A linear map from a user's items to all items, solved in closed form.

    Steck, "Embarrassingly Shallow Autoencoders for Sparse Data" (2019), normalised as by Park et
    al. (2025). `X` is users by items, `n` the items' counts and `m` the users':

        P       = inverse(X' diag(m^-user_power) X + diag(l2 + n * dropout / (1 - dropout)))
        B[i, j] = -P[i, j] / P[j, j] * (n[i] / n[j])^item_power,  with B[i, i] = 0

    A history's items weigh `recency` times the one after them.
    """

    l2: float = 15
    dropout: float = 0.4
    user_power: float = 0.3
    item_power: float = 0.2
    recency: float = 1.0
    most_items: float = 12_000
    solved: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    """The commonest `items`, ascending, and the `columns` and `weights` of each one's row of B."""
    choices: ClassVar = {
        "recency": (0.7, 0.9, 0.98, 1.0),
        "dropout": (0.1, 0.4, 0.7),
        "user_power": (0.0, 0.3, 0.6),
        "l2": (3, 15, 100),
        "item_power": (0.0, 0.2, 0.4),
    }

    def fitted(self, events: Timeline, trial: bool = False) -> Self:
        from scipy import linalg, sparse

        users, items = np.arange(len(events.offsets) - 1), events.events["item"]
        lengths, last = events.last_before(users, np.full(len(users), 2**63 - 1), _MOST_HISTORY)
        shape = len(users), int(items.max(initial=0)) + 1
        had = sparse.csr_array(
            (np.ones(len(last), bool), (users.repeat(lengths), last["item"])), shape
        )
        counts, most = had.sum(axis=0), int(min(self.most_items, 3000 if trial else np.inf))
        kept = np.sort(
            np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts) or 1)]
        )
        had, counts = had[:, kept].astype(np.float32), counts[kept].clip(1)
        scaled = had.multiply(had.sum(axis=1).clip(1)[:, None] ** -self.user_power).tocsr()
        gram = np.zeros((len(kept), len(kept)), np.float32)
        for start in range(0, len(kept), 1024):
            gram[start : start + 1024] = (had[:, start : start + 1024].T @ scaled).toarray()
        gram[np.diag_indices_from(gram)] += self.l2 + counts * self.dropout / (1 - self.dropout)
        inverse = linalg.inv(gram.T, overwrite_a=True, check_finite=False, assume_a="pos").T
        powers = (counts**self.item_power).astype(np.float32)
        # Small weights are dropped. They add up only over long histories.
        width = min(int(np.clip(4 * _user_events(events), 256, 1024)), len(kept))
        by_column = -1 / (inverse.diagonal() * powers)
        columns, weights = (np.empty((len(kept), width), it) for it in (np.uint16, np.float32))
        for item, row in enumerate(inverse):
            row = row * by_column * powers[item]
            row[item] = 0
            columns[item] = np.argpartition(np.abs(row), -width)[-width:]
            weights[item] = row[columns[item]]
        return replace(self, solved={"items": kept, "columns": columns, "weights": weights})

    def scores(self, past: Past, query: Query) -> Scores:
        items = self.solved["items"]
        history, ages = np.unique(query.history(_MOST_HISTORY), return_index=True)
        is_kept = items.take(rows := items.searchsorted(history), mode="clip") == history
        is_kept &= self.recency**ages > 1e-3
        rows, factors = rows[is_kept], self.recency ** ages[is_kept, None]
        columns, weights = self.solved["columns"][rows], self.solved["weights"][rows] * factors
        scores = np.bincount(columns.ravel(), weights.ravel(), len(items))
        return SparseScores(items[scored := np.flatnonzero(scores > 0)], scores[scored])


RETRIEVERS: dict[str, type[Retriever]] = {
    "trending": Trending,
    "covisitation": Covisitation,
    "ease": Ease,
    "repeats": Repeats,
}
