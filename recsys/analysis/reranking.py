"""`recsys evaluate --ranker`: a retriever's lists, as a server's ranker would order them."""

from dataclasses import dataclass

import numpy as np

from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.fields import Values
from recsys.errors import require
from recsys.inference.load import Trained
from recsys.recommender.past import Past
from recsys.recommender.recommender import FINAL
from recsys.recommender.scores import Query
from recsys.serving.served import Served
from recsys.serving.server.blend import blend_of


@dataclass
class Reranked:
    """Each request gives the ranker its user and its time. Other columns are the latest known."""

    retriever: Trained
    ranker: Served
    candidates: int
    source: str
    """The ranker's folder, as the user named it."""

    def __post_init__(self) -> None:
        ours, theirs = (it.encoder.transforms.schema for it in (self.retriever, self.ranker))
        folder, ranks = self.source, not self.ranker.retrieves
        problem = "needs a retrieval model before it, and must itself predict labels for items."
        usable = (
            self.retriever.model.trained_on == "interactions" and ranks and "item" in theirs.roles
        )
        require(usable, "--ranker", folder, problem)
        problem = (
            "its histories or counters would hold the very events that are to be found. Train "
            "the retriever with data.split=time, so that each request has a time."
        )
        require(ours.replays or not theirs.reads_the_past, "--ranker", folder, problem)
        own, its = (it.roles.get("user") for it in (ours, theirs))
        problem = (
            f"its requests name a {its!r}, and the retriever's a {own!r}. Train both with the "
            "same data.user and data.session."
        )
        require(its in (own, None), "--ranker", folder, problem)
        require(self.candidates >= 1, "--candidates", self.candidates, "must be 1 or more.")
        self._weights = blend_of(self.ranker, None, "--ranker")

    def lists(self, past: Past, query: Query, offered: np.ndarray, k: int) -> dict[str, np.ndarray]:
        fitted, schema = self.retriever.encoder.transforms, self.ranker.encoder.transforms.schema
        if first := self.retriever.recommender:
            items = first.best(past, query, offered, max(k, self.candidates))[0]
        else:
            assert query.trained is not None
            items = query.trained.best(offered, max(k, self.candidates))
        users, known = (fitted.state.catalogs[it].index for it in ("user", "item"))
        given = Values()
        if "user" in schema.roles:
            given[schema.role("user")] = users.ids_at([query.user]) if query.user >= 0 else [""]
        if "time" in schema.roles:
            time = query.cutoff + fitted.schema.label_delay
            given[schema.role("time")] = [time if query.cutoff < FOR_EVER else past.newest(time)]
        scores = self.ranker.rank(known.ids_at(items.tolist()), {}, given).scores
        return {FINAL: items[np.argsort(-(scores @ self._weights), kind="stable")[:k]]}
