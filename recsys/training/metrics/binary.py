"""The metrics of one binary task."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

from recsys import comm
from recsys.training.metrics import tally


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
        super().__init__(dist_sync_fn=comm.gather_uneven)
        self.exact_rows = exact_rows
        self.rows = 0
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), "sum")
        self.add_state("kept", [], "cat")
        self.add_state("grid", torch.zeros(1, 2, dtype=torch.float64), "sum")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor, total_rows: int) -> None:
        """Add this rank's real rows, of the `total_rows` that all ranks add in this call."""
        z, y, w = logits.double(), labels.double(), weights.double()
        losses = binary_cross_entropy_with_logits(z, y, reduction="none")
        self.sums += torch.stack([w.sum(), w @ y, w @ z.sigmoid(), w @ losses])
        self.kept.append(tally.as_rows(logits, labels, weights))
        self.rows += total_rows
        if self.rows > self.exact_rows:
            if len(self.grid) == 1:
                self.grid = self.grid.new_zeros(tally.GRID_LEVELS, 2)
            for rows in self.kept:
                self.grid.index_add_(0, tally.grid_index(rows[:, 0]), rows[:, 1:].double())
            self.kept = [self.kept[-1].new_zeros(0, 3)]

    def compute(self) -> dict[str, Any]:
        """`metrics` and `curves`. What needs both classes is left out where one is absent."""
        weight, positive, predicted, loss = self.sums.tolist()
        metrics = {"logloss": loss / weight}
        levels = self._levels()
        if not math.isfinite(loss) or not levels[:, 1:].sum(0).all():
            return {"metrics": metrics, "curves": {}}
        rate = positive / weight
        entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
        areas = (*tally.auc(levels), *tally.average_precision(levels))
        auc, auc_error, pr_auc, pr_error = map(float, areas)
        metrics = {"auc": auc, "pr_auc": pr_auc, **metrics}
        metrics |= {"ne": loss / weight / entropy, "calibration": predicted / positive}
        if self.rows > self.exact_rows:
            metrics |= {"auc_error_bound": auc_error, "pr_auc_error_bound": pr_error}
        calibration = tally.calibration_curve(levels, self.rows)
        curves = {"roc": tally.roc_curve(levels), "calibration": calibration}
        return {"metrics": metrics, "curves": curves}

    def _levels(self) -> Tensor:
        if self.rows <= self.exact_rows:
            # A list on one rank; torchmetrics has joined it on several.
            return tally.tally(torch.cat(self.kept) if isinstance(self.kept, list) else self.kept)
        index = self.grid.sum(1).nonzero().flatten()
        return torch.cat([tally.grid_logit(index).unsqueeze(1), self.grid[index]], dim=1)
