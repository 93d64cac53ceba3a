"""A task's metrics, in two steps: examples to sums, and sums to metrics.

Sums add up over batches and ranks. All results are differentiable in the examples' weights.
Checkpoints of streams store the sums, so their order is fixed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.features import Task
from recsys.metrics import tally
from recsys.models.outputs import to_scores


def task_sums(task: Task, outputs: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Sum the weight, two terms and the labels, as float64 [4].

    The terms are the log loss and the predicted positives, or the squared and absolute errors.
    """
    z, y, w = outputs.double(), labels.double(), weights.double()
    if task.kind == "binary":
        first, second = binary_cross_entropy_with_logits(z, y, reduction="none"), z.sigmoid()
    else:
        errors = to_scores(z[:, None], [task])[:, 0] - y
        first, second = errors.square(), errors.abs()
    return torch.stack([w.sum(), w @ first, w @ second, w @ y])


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


MISS = 2**31
"""The place of an item that could not be offered."""


def event_metrics(places: np.ndarray, top_k: Sequence[int]) -> dict[str, np.ndarray]:
    """Compute each event's recall and NDCG, from the place of its one item, counted from 0."""
    gains = {"recall": 1.0, "ndcg": 1 / np.log2(places + 2)}
    return {
        f"{name}@{k}": (places < min(k, MISS)) * it for k in top_k for name, it in gains.items()
    }


def retrieval_metrics(hits: Tensor, wanted: Tensor, top_k: Sequence[int]) -> Tensor:
    """Compute each user's recall and NDCG, as [users, k, 2].

    `hits` is [users, k] bool, best first. `wanted` counts each one's held-out items, at least 1.
    """
    most = max([hits.shape[1], *wanted.tolist()])  # Any larger k gives the same figures.
    gains = 1 / torch.log2(torch.arange(most, dtype=torch.float64, device=hits.device) + 2)
    figures = []
    for k in (min(k, most) for k in top_k):
        top, ideal = hits[:, :k].double(), gains.cumsum(0)[wanted.clamp(max=k) - 1]
        figures.append(torch.stack([top.sum(1) / wanted, top @ gains[: top.shape[1]] / ideal], 1))
    return torch.stack(figures, dim=1)
