"""What a retrieval model's training step needs of a stream's event state."""

from typing import Literal

import numpy as np

from recsys.data.arrays import offsets_of
from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.events.timeline import EVENT, Timeline, horizon_of, joined
from recsys.data.encoder.transforms import Transforms
from recsys.data.loading.candidates import Candidates, target_weights
from recsys.data.loading.windows import Windows
from recsys.data.stream.events import Described

RECENT_EVENTS = 2**16


class RecentEvents:
    """Finds a state's latest positive events. Each of its timelines is sorted by time once."""

    def __init__(self) -> None:
        self._sorted: dict[int, tuple[Timeline, np.ndarray, np.ndarray]] = {}

    def until(self, state: EventState, time: int) -> np.ndarray:
        """About `RECENT_EVENTS` of `EVENT`s, in no order, however the state has divided them."""
        self._sorted = {id(it): self._sorted.get(id(it)) or _by_time(it) for it in state.timelines}
        logs = [(it, at[: at.searchsorted(time, "right")]) for _, it, at in self._sorted.values()]
        latest = np.concatenate([at[-RECENT_EVENTS - 1 :] for _, at in logs])
        since = horizon_of(latest, RECENT_EVENTS)
        return joined([it[at.searchsorted(since) : len(at)] for it, at in logs])


def _by_time(timeline: Timeline) -> tuple[Timeline, np.ndarray, np.ndarray]:
    events = timeline.events.compress(timeline.events["positive"])
    events = events.take(np.argsort(events["time"]))
    return timeline, events, events["time"].copy()


class StreamCandidates(Candidates):
    """For one step. It describes only the items that the step needs."""

    def __init__(
        self, fitted: Transforms, counts: np.ndarray, label: int | None, draws: int | Literal["all"]
    ) -> None:
        """`counts` are each item's recent events."""
        self._fitted, self.count, self.label = fitted, len(counts), label
        self._live = self._times = self._kept = None
        self._negatives, self._shares = draws or 1, counts.clip(1) / counts.clip(1).sum()


def windows_of(fitted: Transforms, batch: Described, label: int | None) -> Windows:
    """One for each row: its history as a request has it, and then the row as the only target."""
    schema, records = fitted.schema, batch.rows.records
    spec, (users, items) = schema.features[str(schema.sequence)], records["user_item"].T
    cutoffs = batch.times - schema.label_delay
    lengths, past = fitted.state.histories(
        users.astype(np.int64), cutoffs, spec.max_length or 1, spec.positives_only
    )
    own = np.zeros(len(records), EVENT)
    own["time"], own["item"] = batch.times, items
    events, bounds = np.insert(past, lengths.cumsum(), own), offsets_of(lengths + 1)
    weights, targets = np.zeros(len(events), np.float32), bounds[1:] - 1
    weights[targets] = target_weights(records, label)
    rows = np.arange(len(records)).repeat(lengths + 1)
    return Windows(events, weights, rows, bounds[:-1], targets, bounds[1:])
