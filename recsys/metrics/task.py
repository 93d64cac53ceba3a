"""The metrics that suit one task."""

from typing import Any

import torch
from torch import Tensor

from recsys import distributed
from recsys.batch import Batch
from recsys.features import Task
from recsys.metrics import formulas, tally
from recsys.metrics.grouped import GroupedAUC
from recsys.models.outputs import label_scale

_ROWS_AT_ONCE = 2**20
"""Picking out the rows that count makes the host wait for a GPU, so batches are held until then."""


class TaskMetrics:
    """Accumulates one task's weighted metrics over batches, with the grouped AUC if it has groups.

    torchmetrics' own AUROC takes no weights, sums in float32 and keeps every row.
    """

    def __init__(
        self, task: Task, device: torch.device, exact_rows: int = tally.EXACT_ROWS
    ) -> None:
        self.task, self._exact_rows = task, exact_rows
        self.rows, self.weight = 0, 0.0
        """Of the rows that have the task's label, on all ranks."""
        self._sums = torch.zeros(4, dtype=torch.float64, device=device)
        self._extremes = torch.full((2,), -torch.inf, device=device)
        self._held: list[list[Tensor]] = []
        self._held_rows = self._rows_added = 0
        self._exact: list[Tensor] = []
        self._grid: Tensor | None = None
        """Takes the place of `_exact` past `exact_rows`."""
        self._grouped = GroupedAUC(exact_rows)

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
        if self._held_rows >= min(_ROWS_AT_ONCE, self._exact_rows):
            self._add_held()

    def _add_held(self) -> None:
        if not self._held:
            return
        counted, *columns = map(torch.cat, zip(*self._held, strict=True))
        chosen, rows = counted.nonzero()[:, 0], self.rows - self._rows_added
        outputs, labels, weights, *groups = (column[chosen] for column in columns)
        self._held, self._held_rows, self._rows_added = [], 0, self.rows
        self._sums += formulas.task_sums(self.task, outputs, labels, weights)
        if self.task.kind == "regression":
            return
        self._exact.append(tally.as_rows(outputs, labels, weights))
        if self.rows > self._exact_rows:
            if self._grid is None:
                self._grid = self._sums.new_zeros(tally.GRID_LEVELS, 2)
            for some in self._exact:
                self._grid.index_add_(0, tally.grid_index(some[:, 0]), some[:, 1:].double())
            self._exact = []
        if groups:
            self._grouped.update(outputs, labels, weights, groups[0], rows)

    def has_one_score(self) -> bool:
        """Whether the outputs differ by rounding at most. All ranks must call."""
        highest, negated_lowest = distributed.gather_rows(self._extremes[None]).amax(0).tolist()
        return self.rows > 1 and highest + negated_lowest <= 1e-6 * max(1.0, abs(highest))

    def compute(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the metrics and the curves, over all ranks. All ranks must call.

        With one class or an infinite loss, a binary task has no curves and no AUC.
        """
        self._add_held()
        sums = distributed.gather_rows(self._sums[None]).sum(0)
        if self.task.kind == "regression":
            return {name: float(it) for name, it in formulas.regression_metrics(sums).items()}, {}
        levels, grouped = self._levels(), self._grouped.compute() if self._grouped.rows else {}
        metrics = {name: float(it) for name, it in formulas.binary_metrics(sums, levels).items()}
        if "auc" not in metrics or not sums.isfinite().all():
            return {"logloss": metrics["logloss"]} | grouped, {}
        if self._grid is not None:
            metrics["auc_error_bound"] = float(tally.auc(levels)[1])
            metrics["pr_auc_error_bound"] = float(tally.average_precision(levels)[1])
        calibration = tally.calibration_curve(levels, self.rows)
        return metrics | grouped, {"roc": tally.roc_curve(levels), "calibration": calibration}

    def _levels(self) -> Tensor:
        if self._grid is None:
            return tally.tally(torch.cat(distributed.gather_uneven(torch.cat(self._exact))))
        grid = distributed.sum_over_ranks(self._grid)
        index = grid.sum(1).nonzero().flatten()
        return torch.cat([tally.grid_logit(index).unsqueeze(1), grid[index]], dim=1)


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
