"""The metrics of one binary task."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from recsys import distributed
from recsys.metrics import tally
from recsys.metrics.formulas import binary_metrics, binary_sums


class BinaryMetrics(Metric):
    """AUC, PR-AUC, log loss, normalised entropy and calibration, weighted by sample weights.

    torchmetrics' own AUROC takes no weights, sums in float32 and keeps every row, so the states
    are ours. All ranks must call `update` equally often, and then `compute`.
    """

    full_state_update = False
    sums: Tensor
    kept: list[Tensor]
    grid: Tensor

    def __init__(self, exact_rows: int = tally.EXACT_ROWS) -> None:
        super().__init__(dist_sync_fn=distributed.gather_uneven)
        self.exact_rows = exact_rows
        self.rows = 0
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), "sum")
        self.add_state("kept", [], "cat")
        self.add_state("grid", torch.zeros(1, 2, dtype=torch.float64), "sum")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor, total_rows: int) -> None:
        """Add this rank's real rows, of the `total_rows` that all ranks add in this call."""
        self.sums += binary_sums(logits, labels, weights)
        self.kept.append(tally.as_rows(logits, labels, weights))
        self.rows += total_rows
        if self.rows > self.exact_rows:
            if len(self.grid) == 1:
                self.grid = self.grid.new_zeros(tally.GRID_LEVELS, 2)
            for rows in self.kept:
                self.grid.index_add_(0, tally.grid_index(rows[:, 0]), rows[:, 1:].double())
            self.kept = [self.kept[-1].new_zeros(0, 3)]

    def compute(self) -> dict[str, Any]:
        """Return `metrics` and `curves`; with one class or an infinite loss, only `logloss`."""
        levels = self._levels()
        metrics = {name: float(it) for name, it in binary_metrics(self.sums, levels).items()}
        if "auc" not in metrics or not self.sums.isfinite().all():
            return {"metrics": {"logloss": metrics["logloss"]}, "curves": {}}
        if self.rows > self.exact_rows:
            metrics["auc_error_bound"] = float(tally.auc(levels)[1])
            metrics["pr_auc_error_bound"] = float(tally.average_precision(levels)[1])
        calibration = tally.calibration_curve(levels, self.rows)
        curves = {"roc": tally.roc_curve(levels), "calibration": calibration}
        return {"metrics": metrics, "curves": curves}

    def _levels(self) -> Tensor:
        if self.rows <= self.exact_rows:
            # A list on one rank; torchmetrics has joined it on several.
            return tally.tally(torch.cat(self.kept) if isinstance(self.kept, list) else self.kept)
        index = self.grid.sum(1).nonzero().flatten()
        return torch.cat([tally.grid_logit(index).unsqueeze(1), self.grid[index]], dim=1)
