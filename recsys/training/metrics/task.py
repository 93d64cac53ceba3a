"""The metrics that suit one task."""

from typing import Any

import torch
from torch import Tensor

from recsys.batch import Batch
from recsys.features import Task
from recsys.models.outputs import to_scores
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

    def update(self, outputs: Tensor, labels: Tensor, batch: Batch) -> None:
        outputs, labels, weights = (x[batch.mask] for x in (outputs, labels, batch.weights))
        if isinstance(self.overall, RegressionMetrics):
            self.overall.update(to_scores(outputs[:, None], [self.task])[:, 0], labels, weights)
            return
        self.overall.update(outputs, labels, weights, batch.total_rows)
        if batch.groups is not None:
            groups = batch.groups[batch.mask]
            self.grouped.update(outputs, labels, weights, groups, batch.total_rows)

    def compute(self) -> dict[str, Any]:
        if isinstance(self.overall, RegressionMetrics):
            return {"metrics": self.overall.compute(), "curves": {}}
        result = self.overall.compute()
        if self.grouped.rows:
            result["metrics"] |= self.grouped.compute()
        return result
