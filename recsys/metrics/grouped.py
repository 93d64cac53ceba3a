"""AUC within each group, such as a user, averaged over groups."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from recsys import distributed
from recsys.errors import UserError
from recsys.metrics import tally
from recsys.seeding import random_bits

_PARTITIONS = 64
_RECORD = np.dtype([("group", "<i8"), ("row", "<f4", 3)])


class GroupedAUC:
    """Accumulates the mean of the groups' AUCs, weighted by their rows, as in Zhou et al. (2018).

    A group with one class is left out.
    Past `exact_rows`, rows wait in temporary files (20 bytes each), split by group so that one
    partition at a time is in memory, and logits are rounded so that one huge group stays small too.
    All ranks must call `update` equally often, and then `compute` once.
    """

    def __init__(self, exact_rows: int = tally.EXACT_ROWS) -> None:
        self.exact_rows = exact_rows
        self.rows = 0
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._spills = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._failure: OSError | None = None

    def update(
        self, logits: Tensor, labels: Tensor, weights: Tensor, groups: Tensor, total_rows: int
    ) -> None:
        """Add this rank's real rows, of the `total_rows` that all ranks add in this call."""
        self._kept.append((groups, tally.as_rows(logits, labels, weights).float()))
        self.rows += total_rows
        if self.rows > self.exact_rows * (self._spills + 1):
            self._spill()

    def compute(self) -> dict[str, float]:
        """`gauc`, unless no group has both classes."""
        if not self._spills:
            weight, area, _ = _sums(*_merge_over_ranks(*self._take())).tolist()
            return {"gauc": area / weight} if weight else {}
        self._spill()
        try:
            distributed.together(self._raise_failure)
            sums = [
                _sums(*_merge_over_ranks(*self._read(partition)))
                for partition in range(_PARTITIONS)
            ]
        finally:
            if self._folder is not None:
                self._folder.cleanup()
        weight, area, error = torch.stack(sums).sum(0).tolist()
        return {"gauc": area / weight, "gauc_error_bound": error / weight} if weight else {}

    def _take(self) -> tuple[Tensor, Tensor]:
        groups, rows = (torch.cat(column) for column in zip(*self._kept, strict=True))
        self._kept = [(groups.new_zeros(0), rows.new_zeros(0, 3))]
        return groups, rows

    def _path(self, partition: int) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="recsys-gauc-")
        return Path(self._folder.name, str(partition))

    def _spill(self) -> None:
        groups, rows = (column.cpu() for column in self._take())
        rows[:, 0] = tally.grid_logit(tally.grid_index(rows[:, 0]))
        records = np.empty(len(groups), _RECORD)
        records["group"], records["row"] = groups.numpy(), rows.numpy()
        parts = (random_bits(0, groups) % _PARTITIONS).to(torch.uint8).numpy()
        self._spills += 1
        try:
            for partition in range(_PARTITIONS):
                with self._path(partition).open("ab") as file:
                    file.write(records[parts == partition].tobytes())
        except OSError as error:
            # Raised later on all ranks at once: the others are on their way into a collective.
            self._failure = error

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise UserError(
                f"Grouped AUC over {self.rows:,} rows needs {self.rows * _RECORD.itemsize:,} bytes "
                f"of temporary files: {self._failure}. Point TMPDIR at a disk with room."
            )

    def _read(self, partition: int) -> tuple[Tensor, Tensor]:
        groups, rows = self._take()
        with self._path(partition).open("rb") as file:
            while len(records := np.frombuffer(file.read(2**21 * _RECORD.itemsize), _RECORD)):
                more = [torch.from_numpy(records[name].copy()) for name in ("group", "row")]
                groups = torch.cat([groups, more[0].to(rows.device)])
                groups, rows = _merge(groups, torch.cat([rows, more[1].to(rows.device)]))
        return groups, rows


def grouped_auc(groups: Tensor, rows: Tensor) -> dict[str, Tensor]:
    """Compute the grouped AUC of rows in memory, differentiably in their weights."""
    weight, area, _ = _sums(*_merge(groups, rows))
    return {"gauc": area / weight} if weight else {}


def _merge(groups: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """One tally for each group, in the order of the groups."""
    order = rows[:, 0].argsort()
    order = order[groups[order].argsort(stable=True)]
    groups, rows = groups[order], rows[order]
    first = torch.ones_like(groups, dtype=torch.bool)
    first[1:] = (groups[1:] != groups[:-1]) | (rows[1:, 0] != rows[:-1, 0])
    levels = rows.new_zeros(int(first.sum()), 3, dtype=torch.float64)
    levels.index_add_(0, first.cumsum(0) - 1, rows.double())
    levels[:, 0] = rows[first, 0]
    return groups[first], levels


def _merge_over_ranks(groups: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    every_group = torch.cat(distributed.gather_uneven(groups))
    return _merge(every_group, torch.cat(distributed.gather_uneven(rows.double())))


def _sums(groups: Tensor, levels: Tensor) -> Tensor:
    """Over the groups with both classes: the weight, and its products with AUC and error bound."""
    _, positive, negative = levels.T
    distinct, group = groups.unique_consecutive(return_inverse=True)

    def by_group(values: Tensor) -> Tensor:
        return values.new_zeros(len(distinct)).index_add_(0, group, values)

    positives, negatives = by_group(positive), by_group(negative)
    up_to_here = negative.cumsum(0) - (negatives.cumsum(0) - negatives)[group]
    half_ties = by_group(positive * negative) / 2
    pairs = positives * negatives
    figures = torch.stack([pairs, by_group(positive * up_to_here) - half_ties, half_ties])
    both = pairs > 0
    return (figures[:, both] * (positives + negatives)[both] / pairs[both]).sum(1)
