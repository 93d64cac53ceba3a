"""Measuring retrieval event by event, each from what was known just before it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from recsys import distributed
from recsys.batch import Batch
from recsys.data.cells.times import SECOND
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.describing import as_asked
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms
from recsys.data.loading.sample import Sample
from recsys.data.shuffle import permute
from recsys.durations import seconds_of
from recsys.errors import UserError
from recsys.growing.tables import with_rows
from recsys.inference.evaluation import Evaluation
from recsys.metrics.formulas import event_metrics
from recsys.metrics.places import (
    EVENTS_ON_A_RANK,
    Events,
    places_by_model,
    places_by_popularity,
    repeated,
)
from recsys.models.outputs import evaluating
from recsys.models.retrieval import Items, ItemShard
from recsys.recommender.recommender import FINAL
from recsys.runs.record import BASELINE, RECENT_BASELINE, WINDOW
from recsys.training.objectives.requests import Lister, Requests

MOST_EVENTS = {"valid": 25_000, "test": 100_000}
"""Beyond these, a replay takes a sample."""
_WINDOWS = ("inf", "365d", "90d", "30d", "14d", "7d", "3d", "1d", "6h", "3h", "1h", "15m", "5m")
_TRIAL_EVENTS = 5000


class Replay:
    """Ranks all items for each held-out event, as a request at the event's time would."""

    def __init__(
        self,
        encoder: Encoder,
        top_k: Sequence[int],
        label: int | None,
        lister: Lister | None = None,
        unread: Sequence[str] = (),
    ) -> None:
        self._encoder, self._fitted = encoder, encoder.transforms
        self._top_k, self._label, self._lister, self._unread = top_k, label, lister, unread

    def choose_window(self) -> None:
        """Note in the encoder the window whose most popular items do best on validation."""
        fitted, events = self._fitted, validation_events(self._fitted)
        events = events if fitted.schema.repeats else events.only(~repeated(fitted, events))
        windows = [int(seconds_of("window", it)) for it in _WINDOWS]
        found = places_by_popularity(fitted, events, [it * SECOND for it in windows])
        sums = [[it.sum() for it in event_metrics(its, self._top_k[:1]).values()] for its in found]
        fitted.popularity_window = windows[sums.index(max(sums))]

    def positives(self, rows: Rows) -> np.ndarray:
        """The positions of the rows that are events to find."""
        if self._label is None:
            return np.arange(len(rows))
        return np.flatnonzero(rows.records["labels"][:, self._label] > 0)

    def asked_for(self, rows: Rows, split: str) -> np.ndarray:
        """Of positive rows, the positions of those whose item may be offered again or is new."""
        chosen, fitted = np.arange(len(rows)), self._fitted
        chosen = chosen if fitted.schema.repeats else chosen[~repeated(fitted, self._events(rows))]
        if not len(chosen):
            raise UserError(
                f"In the {split} data, no event has an item that is new to its user. To measure "
                "and offer items that come again, train with data.repeats=true."
            )
        return chosen

    def sample(self, rows: Rows, split: str) -> tuple[Rows, dict[str, float]]:
        """The events of a split that are ranked, and counts of its rows."""
        sample = Sample[Rows](MOST_EVENTS[split], Rows.copy_of)
        for piece in rows.pieces(2**16):
            sample.add(own := piece.only(self.positives(piece)), own)
        events = self.joined(sample.chunks, split)
        return events.only(self.asked_for(events, split)), self.counts(len(rows), sample)

    @staticmethod
    def joined(chunks: list[Rows], split: str) -> Rows:
        if not chunks:
            raise UserError(f"The {split} data has no positive row, so there is no item to find.")
        return Rows.joined(chunks)

    @staticmethod
    def counts(rows: int, sample: Sample) -> dict[str, float]:
        return {"rows": rows} | {"sampled_rows": sample.rows} if sample.note() else {"rows": rows}

    def evaluation(
        self, places: np.ndarray, rows: Rows, counts: dict[str, float], frozen: bool = False
    ) -> Evaluation:
        """The metrics of these places, beside those of recent and of all-time popularity."""
        if self._fitted.popularity_window is None:  # The model comes from a loop of the user's.
            self.choose_window()
        fitted, window = self._frozen() if frozen else self._fitted, self._fitted.popularity_window
        assert fitted.state.events is not None and window is not None
        until = int(fitted.state.events.events["time"].max(initial=0)) + 1 if frozen else FOR_EVER
        windows = window * SECOND, int(seconds_of("window", "inf")) * SECOND
        found = places, *places_by_popularity(fitted, self._events(rows), windows, until)
        metrics = {
            prefix + name: float(values.mean())
            for prefix, its in zip(("", RECENT_BASELINE, BASELINE), found, strict=True)
            for name, values in event_metrics(its, self._top_k).items()
        }
        users, watched = rows.records["user_item"][:, 0], f"recall@{self._top_k[0]}"
        metrics |= {WINDOW: window, "users": len(np.unique(users[users >= 0])), "events": len(rows)}
        return Evaluation(metrics | counts, watched, metrics[watched])

    def places(
        self,
        module: nn.Module,
        rows: Rows,
        split: str,
        frozen: bool = False,
        items: Items | None = None,
        inputs: Callable[[np.ndarray], Rows] | None = None,
        paced: Callable[[Iterable[Batch]], Iterable[Batch]] = iter,
    ) -> np.ndarray:
        """Where the model puts each row's item, from 0. All ranks must call.

        If `frozen`, no event of the test split is known. `items` replaces the catalog, and `inputs`
        what the model reads of the rows at some positions. The batches pass through `paced`.
        """
        if self._lister:
            requests = self.as_requests(module, rows, split, frozen)
            return requests.places(requests.lists(self._lister, max(self._top_k))[FINAL])
        ranks = distributed.world_size()
        fitted, size = self._frozen() if frozen else self._fitted, EVENTS_ON_A_RANK * ranks
        ask = self.requests(rows, split, fitted)

        def batches() -> Iterator[Batch]:
            for some in np.split(np.arange(len(rows)), range(size, len(rows), size)):
                for batch in (inputs or ask)(some).in_order(size, distributed.rank(), ranks):
                    # While it trains, a model with growing tables looks its keys up itself.
                    looks_up = self._encoder.features, fitted.rows_of_keys
                    yield with_rows(batch, *looks_up) if fitted.grown else batch

        with evaluating(module) as device:
            shard = ItemShard.of(module, items or self._items(split), device)
            return places_by_model(module, paced(batches()), shard, fitted, self._events(rows))

    def as_requests(
        self, module: nn.Module, rows: Rows, split: str, frozen: bool = False
    ) -> Requests:
        """The events of `rows`, for a recommender to answer. All ranks must call."""
        fitted = self._frozen() if frozen else self._fitted
        encoder, ask = replace(self._encoder, transforms=fitted), self.requests(rows, split, fitted)
        return Requests.of_events(module, encoder, self._unread, rows, self._items(split), ask)

    def _items(self, split: str) -> Catalog:
        return self._encoder.catalog("item", ("train",) if split == "valid" else ("train", "valid"))

    def requests(
        self, rows: Rows, split: str, fitted: Transforms | None = None
    ) -> Callable[[np.ndarray], Rows]:
        """A function from positions in `rows` to those rows as the model reads them."""
        fitted = fitted or self._fitted
        state = replace(fitted.state, latest=fitted.state.before(split).latest)
        own = replace(fitted, state=state, grown={} if rows.format.keyed else fitted.grown)
        return lambda some: as_asked(own, rows.only(some), rows.records["time"][some, 0])

    def _frozen(self) -> Transforms:
        frozen = replace(self._fitted, state=self._fitted.state.before("test"))
        late, arrivals = self._fitted.late_items
        frozen.late_items = late, np.where(np.isin(late, frozen.late_items[0]), arrivals, FOR_EVER)
        return frozen

    def _events(self, rows: Rows) -> Events:
        users, items = rows.records["user_item"].T.astype(np.int64)
        return Events(users, items, rows.records["time"][:, 0] - self._fitted.schema.label_delay)


def validation_events(fitted: Transforms) -> Events:
    """A sample of the validation split's positive events, or else of training's latest tenth."""
    log = fitted.state.events
    assert log is not None
    times, parts, positive = (log.events[it] for it in ("time", "part", "positive"))
    chosen = np.flatnonzero(positive & (parts == 1))
    if not len(chosen):
        chosen = np.flatnonzero(positive & (parts == 0))
        chosen = chosen[np.argsort(times[chosen], kind="stable")[len(chosen) * 9 // 10 :]]
    if len(chosen) > _TRIAL_EVENTS:
        chosen = chosen[permute(0, np.arange(_TRIAL_EVENTS), len(chosen))]
    users, items = log.offsets.searchsorted(chosen, "right") - 1, log.events["item"][chosen]
    return Events(users, items.astype(np.int64), times[chosen] - fitted.schema.label_delay)
