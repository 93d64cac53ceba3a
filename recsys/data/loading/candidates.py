"""The items that a step's examples choose among: their own, and others drawn from the catalog."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa

from recsys.data.encoder.describing import described
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.live import LiveItems, live_period
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms
from recsys.data.loading.loader import Loader
from recsys.data.shuffle import fractions
from recsys.errors import UserError
from recsys.seeding import derive_key

if TYPE_CHECKING:
    from recsys.batch import Batch, SoftmaxTargets

_MOMENTS = 16
"""Of a step's times, those at which live items are drawn."""
_MOST_BYTES_KEPT = 2**26
"""Of the items' rows. A larger catalog's are made for each step, from the mapped encoder."""


def target_weights(records: np.ndarray, label: int | None) -> np.ndarray:
    """Each row's sample weight; 0 where it has no item, or the task `label` isn't positive."""
    wanted = records["user_item"][:, 1] >= 0
    if label is not None:
        wanted &= records["labels"][:, label] > 0
    return records["weight"] * wanted


def unknown_item(fitted: Transforms) -> Rows:
    stranger, item = described(fitted, "item", pa.array([""])), fitted.schema.feature_of("item")
    if (form := stranger.format).keyed:
        # As a key, the empty id would be admitted, and row 0 would learn nothing.
        singles = [key for key, bag in zip(form.keys, form.is_bag, strict=True) if not bag]
        stranger.records["ids"][:, [key == item for key in singles]] = 0
    return stranger


def live_candidates(
    live: LiveItems, key: int, negatives: int, targets: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The targets and draws from the items that were live at their times, and each one's log-Q.

    An item's share of the targets changes with the time. So the chance is that given the step's
    targets: 1 for those, and for another item that of being drawn.
    """
    moments = np.sort(times)[(np.arange(_MOMENTS) * 2 + 1) * len(times) // (2 * _MOMENTS)]
    turns = np.arange(negatives) % _MOMENTS
    drawn = live.at(moments[turns], fractions(key, negatives))
    chosen = np.union1d(targets, drawn[drawn >= 0])
    chances = live.holds(moments[:, None], chosen) / live.counts(moments)[:, None].clip(1)
    missed = ((1 - chances) ** np.bincount(turns, minlength=_MOMENTS)[:, None]).prod(axis=0)
    return chosen, np.log1p(-np.where(np.isin(chosen, targets), 0, missed))


class Candidates:
    """Mixed negatives (Yang et al., 2020), each item once.

    An item is a candidate if an example of the step has it, or one of `negatives` uniform draws
    does. Dividing its term by the chance of that estimates the sum of a softmax over all items.
    """

    def __init__(
        self,
        encoder: Encoder,
        rows: Rows,
        label: int | None,
        negatives: int | Literal["all"],
        times: np.ndarray | None = None,
    ) -> None:
        """Given the `times` of the rows, it draws from live items, if the log has such."""
        catalog, state = encoder.catalog("item"), encoder.transforms.state
        self._times, self._live = times, None
        if times is not None and state.events is not None and negatives not in (0, "all"):
            events = state.events.of_splits(["train"]).events
            if period := live_period(events):
                self._live = LiveItems(events, period, state.catalogs["item"].index)
        self.count, self.label, self._negatives = len(catalog), label, negatives
        self._fitted, self._kept = catalog.transforms, None
        some = next(catalog.chunks(np.arange(0, self.count, 1 + self.count // 1000)))
        each = (some.records.nbytes + some.values.nbytes + some.weights.nbytes) / len(some)
        if negatives == "all" or each * self.count <= _MOST_BYTES_KEPT:
            self._kept = Rows.joined([*catalog.chunks(), unknown_item(self._fitted)])
        counts = np.zeros(self.count)
        for piece in rows.pieces(2**20):
            wanted = piece.records["user_item"][target_weights(piece.records, label) > 0, 1]
            counts += np.bincount(wanted, minlength=self.count)
        if not counts.any():
            raise UserError("No training row has an item, a positive label and a weight above 0.")
        self._shares = counts / counts.sum()

    def rows_of(self, items: np.ndarray) -> Rows:
        """By position in the catalog. The last may be `count`, which is an unknown item."""
        if self._kept is not None:
            return self._kept.only(items)
        known = items[items < self.count]
        ids = self._fitted.state.catalogs["item"].index.take(known)
        rows = described(self._fitted, "item", ids, known)
        return rows if len(known) == len(items) else Rows.joined([rows, unknown_item(self._fitted)])

    def draw(
        self, key: int, items: np.ndarray, weights: np.ndarray, mine: slice, rows: np.ndarray
    ) -> tuple[np.ndarray, SoftmaxTargets]:
        """The ascending candidates of the examples of all ranks, and the choices of `mine`.

        `rows` are the examples' positions among the training rows.
        """
        import torch

        from recsys.batch import SoftmaxTargets

        targets, key = items[weights > 0], derive_key(key, "negatives")
        if self._negatives == "all":
            chosen, log_q = np.arange(self.count), np.zeros(self.count)
        elif self._live and self._times is not None and len(targets):
            times = self._times[rows[weights > 0]]
            chosen, log_q = live_candidates(self._live, key, self._negatives, targets, times)
        else:
            drawn = fractions(key, self._negatives) * self.count
            chosen = np.union1d(targets, drawn.astype(np.int64))
            missed = (1 - self._shares[chosen]) ** len(targets)
            log_q = np.log1p(-missed * (1 - 1 / self.count) ** self._negatives)
        # An example of weight 0 may point at any candidate.
        places = np.minimum(np.searchsorted(chosen, items[mine]), len(chosen) - 1)
        shares = weights[mine] / max(weights.sum(dtype=np.float64), 1e-30)
        log_q, shares = log_q.astype(np.float32), shares.astype(np.float32)
        tensors = map(torch.from_numpy, (log_q, places, shares))
        return chosen, SoftmaxTargets(next(tensors), next(tensors), next(tensors), len(items))


@dataclass(frozen=True, kw_only=True)
class LoaderWithCandidates(Loader):
    """A global batch is a row for each candidate, and then the log's rows."""

    candidates: Candidates

    def batch(self, step: int) -> Batch:
        rows, key = self._rows_of(step), derive_key(self.seed, "step", step)
        own = self.data.only(rows)
        size = -(-len(own) // self.world_size)
        mine = slice(min(self.rank * size, len(own)), (self.rank + 1) * size)
        items, label = own.records["user_item"][:, 1], self.candidates.label
        weights = target_weights(own.records, label)
        chosen, choices = self.candidates.draw(key, items, weights, mine, rows)
        return self._joined(step, chosen, own, replace(choices, first_row=mine.start))

    def _joined(self, step: int, items: np.ndarray, own: Rows, choices: SoftmaxTargets) -> Batch:
        """The rows of these items, and then `own`, among which `choices.first_row` counts."""
        both, key = self.candidates.rows_of(items), derive_key(self.seed, "step", step)
        both = Rows.joined([both, own]) if len(own) else both
        if (forget := self._forgotten(step, len(own))) is not None:
            forget = np.pad(forget, (len(items), 0), constant_values=-1)
        batch = both.batch(np.arange(len(both)), len(both), self.rank, self.world_size, key, forget)
        return replace(batch, choices=replace(choices, first_row=len(items) + choices.first_row))
