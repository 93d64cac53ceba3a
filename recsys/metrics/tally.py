"""Rows reduced to the weight of each class at each distinct score, and the areas that follow.

A tally is float64 [levels, 3]: score (ascending), positive weight, negative weight. Up to
`EXACT_ROWS` rows the levels are the logits themselves. Past that, logits are rounded to a grid,
which can only turn an ordered pair of rows into a tie; so the ties bound the error.
"""

import torch
from torch import Tensor

EXACT_ROWS = 5_000_000
GRID_STEP = 2.0**-14
GRID_LIMIT = 32.0
GRID_LEVELS = int(2 * GRID_LIMIT / GRID_STEP) + 1


def as_rows(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Put examples in a tally's columns, as [rows, 3], neither sorted nor merged."""
    return torch.stack([logits, weights * labels, weights * (1 - labels)], dim=1)


def grid_index(logits: Tensor) -> Tensor:
    """Round logits to their levels of the grid."""
    inside = logits.double().nan_to_num().clamp(-GRID_LIMIT, GRID_LIMIT)
    return ((inside + GRID_LIMIT) / GRID_STEP).round().long()


def grid_logit(index: Tensor) -> Tensor:
    """Return the logits that levels of the grid stand for."""
    return index.double() * GRID_STEP - GRID_LIMIT


def tally(rows: Tensor) -> Tensor:
    """Sort the result of `as_rows` by score, and merge equal scores."""
    scores, level = rows[:, 0].detach().unique(return_inverse=True)
    weights = rows.new_zeros(len(scores), 2, dtype=torch.float64)
    weights.index_add_(0, level, rows[:, 1:].double())
    return torch.cat([scores.double().unsqueeze(1), weights], dim=1)[weights.sum(1) > 0]


def auc(levels: Tensor) -> tuple[Tensor, Tensor]:
    """The area under the ROC curve, and the most that breaking ties could move it."""
    _, positive, negative = levels.T
    pairs = positive.sum() * negative.sum()
    half_ties = positive @ negative / 2
    return (positive @ negative.cumsum(0) - half_ties) / pairs, half_ties / pairs


def average_precision(levels: Tensor) -> tuple[Tensor, Tensor]:
    """The area under the precision-recall steps, and the most that breaking ties could move it."""
    _, positive, negative = levels.flip(0).T
    hits, misses = positive.cumsum(0), negative.cumsum(0)

    def area(hits: Tensor, misses: Tensor) -> Tensor:
        return positive @ (hits / (hits + misses)).nan_to_num(1.0) / positive.sum()

    value = area(hits, misses)
    best, worst = area(hits, misses - negative), area(hits - positive, misses)
    return value, (best - value).maximum(value - worst)


def roc_curve(levels: Tensor, points: int = 200) -> dict[str, list[float]]:
    """Points of the curve, evenly spaced along its length."""
    rates = levels.flip(0)[:, 1:].cumsum(0)
    rates = torch.cat([rates.new_zeros(1, 2), rates / rates[-1]])
    stops = torch.linspace(0, 2, points, dtype=rates.dtype, device=rates.device)
    chosen = torch.searchsorted(rates.sum(1), stops).clamp(max=len(rates) - 1).unique()
    tpr, fpr = rates[chosen].round(decimals=5).T.tolist()
    return {"fpr": fpr, "tpr": tpr}


def calibration_curve(levels: Tensor, rows: int, bins: int = 20) -> dict[str, list[float]]:
    """The mean prediction and label in bins of about equal weight."""
    logits, positive, negative = levels.T
    weight = positive + negative
    middle = (weight.cumsum(0) - weight / 2) / weight.sum()
    sums = levels.new_zeros(bins, 3).index_add_(
        0,
        (middle * bins).long().clamp(max=bins - 1),
        torch.stack([logits.sigmoid() * weight, positive, weight], dim=1),
    )
    predicted, observed, held = sums[sums[:, 2] > 0].T
    return {
        "predicted": (predicted / held).round(decimals=6).tolist(),
        "observed": (observed / held).round(decimals=6).tolist(),
        "rows": (held / held.sum() * rows).round().tolist(),
    }
