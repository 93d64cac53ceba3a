"""The metrics that suit one task."""

from typing import Any

import torch
from torch import Tensor

from recsys import comm
from recsys.batch import Batch
from recsys.features import Task
from recsys.models.outputs import label_scale, to_scores
from recsys.training.metrics.binary import BinaryMetrics
from recsys.training.metrics.grouped import GroupedAUC
from recsys.training.metrics.means import RegressionMetrics


class TaskMetrics:
    """A regression's errors, or a binary task's metrics with the grouped AUC if it has groups."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task = task
        self.overall = (BinaryMetrics() if task.kind == "binary" else RegressionMetrics()).to(
            device
        )
        self.grouped = GroupedAUC()
        self.rows, self.weight = 0, 0.0
        """Of the rows that have the task's label, on all ranks."""
        self._extremes = torch.full((2,), -torch.inf, device=device)

    def update(self, outputs: Tensor, batch: Batch, place: int) -> None:
        """`place` is the task's column of the batch's labels."""
        labels, (rows, weight) = batch.labels[:, place], batch.totals_of(place)
        self.rows, self.weight = self.rows + rows, self.weight + weight
        counted = batch.mask & ~labels.isnan()
        both_ways = torch.stack([outputs, -outputs]).masked_fill(~counted, -torch.inf)
        self._extremes = self._extremes.maximum(both_ways.amax(1))
        outputs, labels, weights = (x[counted] for x in (outputs, labels, batch.weights))
        if isinstance(self.overall, RegressionMetrics):
            self.overall.update(to_scores(outputs[:, None], [self.task])[:, 0], labels, weights)
            return
        self.overall.update(outputs, labels, weights, rows)
        if batch.groups is not None:
            self.grouped.update(outputs, labels, weights, batch.groups[counted], rows)

    def has_one_score(self) -> bool:
        """Whether the outputs differ by rounding at most. All ranks must call."""
        highest, negated_lowest = comm.gather_rows(self._extremes[None]).amax(0).tolist()
        return self.rows > 1 and highest + negated_lowest <= 1e-6 * max(1.0, abs(highest))

    def compute(self) -> dict[str, Any]:
        if isinstance(self.overall, RegressionMetrics):
            return {"metrics": self.overall.compute(), "curves": {}}
        result = self.overall.compute()
        if self.grouped.rows:
            result["metrics"] |= self.grouped.compute()
        return result


def by_task(figures: dict[Task, dict[str, Any]], tasks: int) -> dict[str, Any]:
    """Of several tasks, each one's under its name, after the mean AUC (if any) and the loss."""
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
