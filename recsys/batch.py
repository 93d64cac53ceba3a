"""One rank's slice of a global batch."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


@dataclass
class Batch:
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

    def totals_of(self, task: int) -> tuple[int, float]:
        """`total_rows` and `total_weight`, of the rows that have this task's label."""
        return self.labelled[task] if self.labelled else (self.total_rows, self.total_weight)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return replace(
            self, **{k: v.to(device, non_blocking=non_blocking) for k, v in self._data()}
        )

    def pin_memory(self) -> "Batch":
        return replace(self, **{name: value.pin_memory() for name, value in self._data()})

    def record_stream(self, stream: torch.Stream) -> None:
        for _, value in self._data():
            value.record_stream(stream)

    def _data(self) -> Iterator[tuple[str, Any]]:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor | KeyedJaggedTensor):
                yield field.name, value
