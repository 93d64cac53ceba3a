"""One rank's slice of a global batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys.uploading import Tensors


@dataclass
class SequenceBatch(Tensors):
    """Sequences of events, oldest first, end to end in [blocks, `features.BLOCK`]."""

    places: Tensor
    """int64: each event's item, as a row of `items`; without those, of the global batch."""
    positions: Tensor
    """int64: how many events of its sequence come before each."""
    times: Tensor
    """float64 seconds; NaN in a sequence whose times are not known."""
    last: Tensor
    """For each user vector that is wanted, its latest event, counted flat; -1 if it has none."""
    waits: Tensor
    """float64 seconds from each event to the next, or to the request; NaN if that has no time."""
    longest: int
    """No sequence has more events."""
    items: "Batch | None" = None
    offset: int = 0
    """The events of the ranks before this one."""


@dataclass
class SoftmaxTargets(Tensors):
    """This rank's share of a step's examples, each of which picks its item out of C candidates.

    The candidates are the first C rows of the global batch.
    """

    log_q: Tensor
    """[C] float32: the log of each one's chance to be a candidate."""
    targets: Tensor
    """[examples] int64."""
    weights: Tensor
    """[examples] float32, which add up to 1 over all ranks."""
    total: int
    """The examples of all ranks."""
    first_row: int = 0
    """Where examples are rows of the global batch: the first of this rank's."""


@dataclass
class Batch(Tensors):
    """B rows, the same number on every rank.

    Rank r holds positions `offset` to `offset + B` of the global batch, where `offset = r * B`.
    Real rows come first in that order; the rest is padding, with empty bags and zeros elsewhere.
    """

    ids: KeyedJaggedTensor
    """int64 table rows, keyed as `Features.ids`."""
    numbers: Tensor
    """[B, numbers] float32, transformed and finite."""
    labels: Tensor
    """[B, tasks] float32; NaN where a row has no label for one of several tasks."""
    weights: Tensor
    """[B] float32 sample weights; 0 for padding."""
    mask: Tensor
    """[B] bool; True for real rows."""
    total_rows: int
    """Real rows in the global batch."""
    total_weight: float
    """The sum of `weights` over the global batch."""
    offset: int = 0
    key: int = 0
    """A function of (seed, step), for randomness such as dropout. See `recsys.seeding`."""
    groups: Tensor | None = None
    """[B] int64, equal where the raw values of `Features.group` are equal."""
    users: Tensor | None = None
    """[B] int64 positions in the catalog of users; -1 for padding and for strangers."""
    items: Tensor | None = None
    """[B] int64 positions in the catalog of items; -1 for padding, a hash below it if unknown."""
    labelled: tuple[tuple[int, float], ...] = ()
    """Empty unless labels are missing. For each task, its global rows and their weight."""
    past: SequenceBatch | None = None
    """What a sequence model reads."""
    choices: SoftmaxTargets | None = None
    """In training, where candidates are drawn from the catalog."""
    keys: np.ndarray | None = None
    """The values of `ids`, on the host, while those of growing tables are keys and not yet rows."""

    @property
    def examples(self) -> int:
        """The log's rows that the global batch trains on."""
        return self.total_rows if self.choices is None else self.choices.total

    def uploaded(self, device: torch.device) -> Self:
        """On `device`, by a copy that doesn't make the host wait for a GPU."""
        if device.type == "cuda" and self.mask.is_cpu:
            return self.pin_memory().to(device, non_blocking=True)
        return self if self.mask.device == device else self.to(device)

    def totals_of(self, task: int) -> tuple[int, float]:
        """`total_rows` and `total_weight`, of the rows that have this task's label."""
        return self.labelled[task] if self.labelled else (self.total_rows, self.total_weight)
