"""Training batches of whole stretches of users' events, with a target at every position."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from recsys.data.arrays import offsets_of, ranges
from recsys.data.cells.times import SECOND
from recsys.data.encoder.blocks import InBlocks
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.loading.candidates import LoaderWithCandidates, target_weights
from recsys.data.loading.dataset import Dataset
from recsys.data.shuffle import fractions
from recsys.errors import UserError
from recsys.seeding import derive_key

if TYPE_CHECKING:
    from recsys.batch import Batch

UNTIMED_SHARE = 0.1
"""Of the windows, those that training shows without times, as a request's history may come."""
UNDATED_SHARE = 1 / 3
"""And those that it shows without the times of their targets, as a request may come."""
_SPANS = 8
"""Oldest first, the targets fall into so many spans of time, and no window crosses their ends."""


@dataclass(frozen=True)
class Windows:
    """Each user's training events, cut from the end into stretches of `max_length` targets.

    Window `w` reads `events[inputs[w] : stops[w] - 1]`, and predicts those from `starts[w]` up to
    `stops[w]` that have a weight. So every training row is a target once.
    """

    events: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    """The training row of each event that has a weight."""
    inputs: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(
        cls, dataset: Dataset, records: np.ndarray, label: int | None, oldest_first: bool = False
    ) -> Windows:
        fitted = dataset.encoder.transforms
        assert fitted.state.events is not None and fitted.schema.sequence is not None
        spec = fitted.schema.features[fitted.schema.sequence]
        log, most = fitted.state.events.of_splits(["train"]), spec.max_length or 1
        rows = event_rows(log, records, dataset.training_times())
        if spec.positives_only:
            log, rows = log.positives, rows[log.events["positive"]]
        weights = target_weights(records, label)[rows] * (rows >= 0)
        if not len(targets := np.flatnonzero(weights)):
            raise UserError("No training row that could be a target has both a user and an item.")
        users = np.searchsorted(log.offsets, targets, "right") - 1
        from_end = (log.offsets[users + 1] - 1 - targets) // most
        if oldest_first:
            # A window that spanned the log would bring its oldest targets to the newest steps.
            times = log.events["time"][targets]
            from_end = from_end * _SPANS - np.sort(times).searchsorted(times) * _SPANS // len(times)
        firsts = _run_starts(users, from_end)
        stops = targets[np.append(firsts[1:], len(targets)) - 1] + 1
        inputs = np.maximum(log.offsets[users[firsts]], stops - 1 - most)
        order = np.argsort(log.events["time"][stops - 1], kind="stable") if oldest_first else ...
        return cls(log.events, weights, rows, inputs[order], targets[firsts][order], stops[order])

    def __len__(self) -> int:
        return len(self.starts)

    def holding(self, targets: int) -> int:
        """How many windows have that many targets, on average."""
        return max(1, round(targets * len(self) / np.count_nonzero(self.weights)))


def event_rows(log: Timeline, records: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Each training event's row.

    It is -1 for the events that a warm start only remembers, which stand first among equal times.
    """
    rows = np.flatnonzero((records["user_item"] >= 0).all(axis=1))
    rows = rows[np.lexsort((times[rows], records["user_item"][rows, 0]))]
    users, times = records["user_item"][rows, 0], times[rows]
    firsts = _run_starts(users, times)
    lengths = np.diff(firsts, append=len(rows))
    ends = log.end_before(users[firsts], times[firsts] + 1)
    found = np.full(len(log.events), -1)
    found[ranges(ends - lengths, lengths)] = rows
    return found


def _run_starts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where either differs from its value before."""
    changes = np.ones(len(first), bool)
    changes[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return np.flatnonzero(changes)


@dataclass(frozen=True, kw_only=True)
class WindowLoader(LoaderWithCandidates):
    """Takes windows in place of rows, and `batch_size` counts those.

    A global batch has a row for each candidate, and then for each other item that a window reads.
    """

    windows: Windows
    with_rows: bool = False
    """Whether the targets' own rows follow those, for a model that reads their context."""

    @property
    def rows(self) -> int:
        return len(self.windows)

    def batch(self, step: int) -> Batch:
        windows, events = self.windows, self.windows.events
        which, key = self._rows_of(step), derive_key(self.seed, "step", step)
        inputs, starts, stops = windows.inputs[which], windows.starts[which], windows.stops[which]
        lengths = stops - 1 - inputs
        offsets, read = offsets_of(lengths), events[ranges(inputs, lengths)]
        owners = np.repeat(np.arange(len(which)), stops - starts)
        targets = ranges(starts, stops - starts)
        owners, targets = (it[windows.weights[targets] > 0] for it in (owners, targets))
        seen = targets - inputs[owners]
        # Ranks get whole windows, and about as many events each.
        ends = offsets_of(lengths + 1)
        shares = np.array([self.rank, self.rank + 1]) * ends[-1] / self.world_size
        first, stop = np.searchsorted(ends, shares)
        mine = slice(*np.searchsorted(owners, [first, stop]))
        my_events = slice(offsets[first], offsets[stop])

        wanted, own = events["item"][targets], windows.rows[targets]
        chosen, choices = self.candidates.draw(key, wanted, windows.weights[targets], mine, own)
        forgotten = fractions(derive_key(key, "unknown"), len(read)) < self.unknown_rate
        items = np.where(forgotten, self.candidates.count, read["item"])
        rows = np.append(chosen, np.setdiff1d(items, chosen))
        order = np.argsort(rows, kind="stable")
        untimed = fractions(derive_key(key, "untimed"), len(which)) < UNTIMED_SHARE
        undated = fractions(derive_key(key, "undated"), len(which)) < UNDATED_SHARE
        now = np.where(undated, np.nan, events["time"][stops - 1] / SECOND)
        blocks = InBlocks.of(
            lengths[first:stop],
            order[np.searchsorted(rows, items[my_events], sorter=order)],
            np.where(np.repeat(untimed, lengths), np.nan, read["time"] / SECOND)[my_events],
            np.where(seen > 0, offsets[owners] - offsets[first] + seen - 1, -1)[mine],
            now.repeat(lengths)[my_events],
        )
        context = self.data.only(own if self.with_rows else own[:0])
        batch = self._joined(step, rows, context, replace(choices, first_row=int(mine.start)))
        return replace(batch, past=blocks.as_tensors(offset=int(offsets[first])))
