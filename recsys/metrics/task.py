"""The metrics that suit one task."""

from typing import Any

import torch
from torch import Tensor

from recsys import distributed
from recsys.batch import Batch
from recsys.features import Task
from recsys.metrics.binary import BinaryMetrics
from recsys.metrics.formulas import regression_metrics, task_sums
from recsys.metrics.grouped import GroupedAUC
from recsys.models.outputs import label_scale

_ROWS_AT_ONCE = 2**20
"""Picking out the rows that count makes the host wait for a GPU, so batches are held until then."""


class TaskMetrics:
    """Accumulates one task's metrics over batches, with the grouped AUC if it has groups."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task = task
        self._binary, self._grouped = BinaryMetrics().to(device), GroupedAUC()
        self._regression_sums = torch.zeros(4, dtype=torch.float64, device=device)
        self.rows, self.weight = 0, 0.0
        """Of the rows that have the task's label, on all ranks."""
        self._extremes = torch.full((2,), -torch.inf, device=device)
        self._held: list[list[Tensor]] = []
        self._held_rows = self._rows_added = 0

    def update(self, outputs: Tensor, batch: Batch, place: int) -> None:
        """`place` is the task's column of the batch's labels. All ranks must call."""
        labels, (rows, weight) = batch.labels[:, place], batch.totals_of(place)
        self.rows, self.weight = self.rows + rows, self.weight + weight
        counted = batch.mask & ~labels.isnan()
        both_ways = torch.stack([outputs, -outputs]).masked_fill(~counted, -torch.inf)
        self._extremes = self._extremes.maximum(both_ways.amax(1))
        groups = [] if batch.groups is None else [batch.groups]
        # Copies, since a model may reuse its output's memory, and a view would keep all of it.
        self._held.append([counted, outputs.clone(), labels.clone(), batch.weights, *groups])
        self._held_rows += batch.total_rows
        if self._held_rows >= _ROWS_AT_ONCE:
            self._add_held()

    def _add_held(self) -> None:
        if not self._held:
            return
        counted, *columns = map(torch.cat, zip(*self._held, strict=True))
        chosen, rows = counted.nonzero()[:, 0], self.rows - self._rows_added
        outputs, labels, weights, *groups = (column[chosen] for column in columns)
        self._held, self._held_rows, self._rows_added = [], 0, self.rows
        if self.task.kind == "regression":
            self._regression_sums += task_sums(self.task, outputs, labels, weights)
            return
        self._binary.update(outputs, labels, weights, rows)
        if groups:
            self._grouped.update(outputs, labels, weights, groups[0], rows)

    def has_one_score(self) -> bool:
        """Whether the outputs differ by rounding at most. All ranks must call."""
        highest, negated_lowest = distributed.gather_rows(self._extremes[None]).amax(0).tolist()
        return self.rows > 1 and highest + negated_lowest <= 1e-6 * max(1.0, abs(highest))

    def compute(self) -> dict[str, Any]:
        """Return `metrics` and `curves`, over all ranks. All ranks must call."""
        self._add_held()
        if self.task.kind == "regression":
            metrics = regression_metrics(
                distributed.gather_rows(self._regression_sums[None]).sum(0)
            )
            return {"metrics": {name: float(it) for name, it in metrics.items()}, "curves": {}}
        result = self._binary.compute()
        if self._grouped.rows:
            result["metrics"] |= self._grouped.compute()
        return result


def by_task(figures: dict[Task, dict[str, Any]], tasks: int) -> dict[str, Any]:
    """Merge the tasks' metrics: of several, the mean AUC (if any), the loss, then `task/metric`."""
    if tasks == 1:
        return next(iter(figures.values()))
    metrics: dict[str, Any] = {}
    if all("auc" in its for its in figures.values()):
        total = sum(task.weight for task in figures) or 1.0
        metrics["auc"] = sum(task.weight * its["auc"] for task, its in figures.items()) / total
    metrics["loss"] = 0.0
    for task, its in figures.items():
        loss = its["logloss"] if task.kind == "binary" else (its["rmse"] / label_scale(task)) ** 2
        metrics["loss"] = metrics["loss"] + task.weight * loss
        metrics |= {f"{task.name}/{name}": value for name, value in its.items()}
    return metrics
