"""The items that a step's examples choose among: their own, and others drawn from the catalog."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa

from recsys.data.encoder.describing import described
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms
from recsys.data.loading.loader import Loader
from recsys.data.shuffle import fractions
from recsys.errors import UserError
from recsys.seeding import derive_key

if TYPE_CHECKING:
    from recsys.batch import Batch, SoftmaxTargets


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


class Candidates:
    """Mixed negatives (Yang et al., 2020), each item once.

    An item is a candidate if an example of the step has it, or one of `negatives` uniform draws
    does. Dividing its term by the chance of that estimates the sum of a softmax over all items.
    """

    def __init__(
        self, encoder: Encoder, rows: Rows, label: int | None, negatives: int | Literal["all"]
    ) -> None:
        catalog = encoder.catalog("item")
        self.count, self.label, self._negatives = len(catalog), label, negatives
        stranger = unknown_item(catalog.transforms)
        self.items = Rows.joined([*catalog.chunks(), stranger])
        """By position in the catalog, and then one for an unknown item."""
        counts = np.zeros(self.count)
        for piece in rows.pieces(2**20):
            wanted = piece.records["user_item"][target_weights(piece.records, label) > 0, 1]
            counts += np.bincount(wanted, minlength=self.count)
        if not counts.any():
            raise UserError("No training row has an item, a positive label and a weight above 0.")
        self._shares = counts / counts.sum()

    def rows_of(self, items: np.ndarray) -> Rows:
        return self.items.only(items)

    def draw(
        self, key: int, items: np.ndarray, weights: np.ndarray, mine: slice
    ) -> tuple[np.ndarray, SoftmaxTargets]:
        """The ascending candidates of the examples of all ranks, and the choices of `mine`."""
        import torch

        from recsys.batch import SoftmaxTargets

        targets = items[weights > 0]
        if self._negatives == "all":
            chosen, log_q = np.arange(self.count), np.zeros(self.count)
        else:
            drawn = fractions(derive_key(key, "negatives"), self._negatives) * self.count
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
        own, key = self.data.only(self._rows_of(step)), derive_key(self.seed, "step", step)
        size = -(-len(own) // self.world_size)
        mine = slice(min(self.rank * size, len(own)), (self.rank + 1) * size)
        weights = target_weights(own.records, self.candidates.label)
        chosen, choices = self.candidates.draw(key, own.records["user_item"][:, 1], weights, mine)
        both = Rows.joined([self.candidates.rows_of(chosen), own])
        if (forget := self._forgotten(step, len(own))) is not None:
            forget = np.pad(forget, (len(chosen), 0), constant_values=-1)
        batch = both.batch(np.arange(len(both)), len(both), self.rank, self.world_size, key, forget)
        return replace(batch, choices=replace(choices, first_row=len(chosen) + mine.start))
