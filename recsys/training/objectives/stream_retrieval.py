"""A retrieval model on a stream: ranking each batch's events, and then training on them."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from recsys import distributed
from recsys.data.cells.times import SECOND
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.describing import as_asked
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.extending import extended
from recsys.data.encoder.rows import Rows
from recsys.data.loading.candidates import LoaderWithCandidates, target_weights
from recsys.data.loading.loader import Loader
from recsys.data.loading.windows import WindowLoader
from recsys.data.stream.candidates import RecentEvents, StreamCandidates, windows_of
from recsys.data.stream.events import Described, StreamEvents
from recsys.inference.evaluation import Evaluation
from recsys.metrics.places import Events, places_by_model, places_by_popularity, repeated
from recsys.metrics.progressive import WINDOWS
from recsys.models.retrieval import ItemShard
from recsys.training.objectives.replay import Replay
from recsys.training.objectives.retrieval import Retrieval

_EVENTS_RANKED, _ITEMS_A_STEP = 256, 4096
"""Ranking costs as much as the catalog is large, so a large one is ranked in fewer steps."""


class StreamRetrieval:
    """The event state has taken each batch that it is given. All ranks must call."""

    def __init__(self, objective: Retrieval, events: StreamEvents) -> None:
        self._objective, self.events, self._recent = objective, events, RecentEvents()

    def places(
        self, module: nn.Module, batch: Described, step: int, device: torch.device
    ) -> np.ndarray:
        """[events, 1 + windows]: where the model and each baseline put some of a batch's items."""
        fitted, records = replace(self.events.encoder.transforms), batch.rows.records
        count, nothing = len(fitted.state.catalogs["item"]), np.zeros((0, 1 + len(WINDOWS)), int)
        if step % (1 + count // _ITEMS_A_STEP):
            return nothing
        users, items = records["user_item"].T.astype(np.int64)
        events = Events(users, items, batch.times - fitted.schema.label_delay)
        chosen = np.flatnonzero(target_weights(records, self._objective.label))
        chosen = chosen[:: -(-len(chosen) // _EVENTS_RANKED) or 1]
        if not fitted.schema.repeats:
            chosen = chosen[~repeated(fitted, events.only(chosen))]
        if not len(chosen):
            return nothing
        # An item that this batch brings can be offered only after its first event.
        arrivals, is_new = np.full(count - batch.known_items, FOR_EVER), items >= batch.known_items
        np.minimum.at(arrivals, items[is_new] - batch.known_items, batch.times[is_new])
        fitted.late_items = np.arange(batch.known_items, count), arrivals
        events, rows = events.only(chosen), batch.rows.only(chosen)
        place = distributed.rank(), distributed.world_size()
        asked = as_asked(fitted, rows, batch.times[chosen]).in_order(len(chosen), *place)
        shard = ItemShard.of(module, Catalog("item", fitted), device)
        ours = places_by_model(module, asked, shard, fitted, events)
        recent = self._recent.until(fitted.state, batch.times.max())
        windows = (it * SECOND for it in WINDOWS)
        return np.column_stack([ours, *places_by_popularity(fitted, events, windows, log=recent)])

    def evaluate(self, module: nn.Module, path: str) -> Evaluation:
        """Replay a file after the stream's events, as `recsys evaluate` does."""
        encoder = distributed.together(lambda: extended(self.events.stored(), path, True))
        replay = Replay(encoder, self._objective.top_k, self._objective.label)
        rows = Rows.joined([it.rows for it in encoder.read(path, labels=True)])
        rows, counts = replay.sample(rows, "test")
        return replay.evaluation(replay.places(module, rows, "test"), rows, counts)

    def training_loader(self, batch: Described, plain: Loader) -> Loader:
        """As `Retrieval`'s, with an item's share of the recent events for that of all rows."""
        objective, fitted, state = (
            self._objective,
            self.events.encoder.transforms,
            self.events.state,
        )
        model, recent = objective.model, self._recent.until(state, batch.times.max())
        counts = np.bincount(recent["item"], minlength=len(state.catalogs["item"]))
        if not model.draws_candidates:
            objective.log_q = torch.from_numpy(np.log(counts.clip(1), dtype=np.float32))
            return plain
        candidates = StreamCandidates(fitted, counts, objective.label, model.negatives)
        if not model.reads_sequence:
            return LoaderWithCandidates(**vars(plain), candidates=candidates)
        windows = windows_of(fitted, batch, objective.label)
        return WindowLoader(
            **vars(plain), windows=windows, candidates=candidates, with_rows=model.reads_context
        )
