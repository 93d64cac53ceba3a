"""An export's recommender, kept up to date with its event state."""

from typing import NamedTuple

import numpy as np

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.rows import Rows
from recsys.recommender.past import Past
from recsys.recommender.recommender import Recommender
from recsys.recommender.rows import as_events, context_of
from recsys.recommender.scores import Query
from recsys.serving.search import CurrentVectors


class Searched(NamedTuple):
    """The trained retriever's scores for one request, through any index."""

    items: CurrentVectors
    user: np.ndarray
    left_out: np.ndarray
    allowed: np.ndarray | None

    def best(self, offered: np.ndarray, k: int) -> np.ndarray:
        return self.items.best(self.user, k, self.left_out, self.allowed)[0]

    def of(self, items: np.ndarray) -> np.ndarray:
        return self.items.take(items) @ self.user


class Listing:
    """Any thread may call."""

    def __init__(self, recommender: Recommender, encoder: Encoder) -> None:
        self.recommender, self._encoder, self._fitted = recommender, encoder, encoder.transforms
        state, self._labelled = self._fitted.state, bool(self._fitted.schema.labels)
        assert state.events is not None
        encoder.files.verify_arrays(state.events.offsets, state.events.events)
        self._past = Past(state, self._labelled)

    def past(self) -> Past:
        self._past = past = Past(self._fitted.state, self._labelled, self._past)
        return past

    def best(
        self,
        row: Rows,
        events: np.ndarray,
        given: np.ndarray | None,
        time: int | None,
        searched: Searched,
        k: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best items and their scores for a user with these `events`, or a `given` history."""
        past, schema, (ids, numbers) = (
            self.past(),
            self._fitted.schema,
            context_of(self._encoder, row),
        )
        cutoff = FOR_EVER
        if schema.replays:
            cutoff = past.present() if time is None else time - schema.label_delay
        events = events if given is None else as_events(given, past.newest(cutoff))
        offered = np.full(past.items, searched.allowed is None)
        if searched.allowed is not None:
            offered[: len(searched.allowed)] = searched.allowed
        offered[searched.left_out] = False
        query = Query(events, cutoff, searched, ids[0], numbers[0])
        return self.recommender.best(past, query, offered, k)
