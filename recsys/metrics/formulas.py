"""A task's metrics, in two steps: examples to sums, and sums to metrics.

Sums add up over batches and ranks. All results are differentiable in the examples' weights.
Checkpoints of streams store the sums, so their order is fixed.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.features import Task
from recsys.metrics import tally
from recsys.models.outputs import to_scores


def binary_sums(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Sum the weight, the log loss, the predicted positives and the true ones, as float64 [4]."""
    z, y, w = logits.double(), labels.double(), weights.double()
    losses = binary_cross_entropy_with_logits(z, y, reduction="none")
    return torch.stack([w.sum(), w @ losses, w @ z.sigmoid(), w @ y])


def task_sums(task: Task, outputs: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return `binary_sums`, or a regression's weight, squared and absolute errors, and labels."""
    if task.kind == "binary":
        return binary_sums(outputs, labels, weights)
    y, w = labels.double(), weights.double()
    errors = to_scores(outputs[:, None], [task])[:, 0].double() - y
    return torch.stack([w.sum(), w @ errors.square(), w @ errors.abs(), w @ y])


def binary_metrics(sums: Tensor, levels: Tensor) -> dict[str, Tensor]:
    """Compute a binary task's metrics from its sums and tally; with one class, only `logloss`."""
    weight, loss, predicted, positive = sums
    logloss, rate = loss / weight, positive / weight
    if not levels[:, 1:].sum(0).all():
        return {"logloss": logloss}
    entropy = -rate * rate.log() - (1 - rate) * (-rate).log1p()
    areas = {"auc": tally.auc(levels)[0], "pr_auc": tally.average_precision(levels)[0]}
    return areas | {
        "logloss": logloss,
        "ne": logloss / entropy,
        "calibration": predicted / positive,
    }


def regression_metrics(sums: Tensor) -> dict[str, Tensor]:
    """Compute RMSE and MAE, in the label's units."""
    weight, squared, absolute, _ = sums
    return {"rmse": (squared / weight).sqrt(), "mae": absolute / weight}


def task_metrics(task: Task, outputs: Tensor, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Compute a task's metrics over examples that are all in memory."""
    sums = task_sums(task, outputs, labels, weights)
    if task.kind == "binary":
        return binary_metrics(sums, tally.tally(tally.as_rows(outputs, labels, weights)))
    return regression_metrics(sums)
