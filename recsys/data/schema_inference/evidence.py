"""Whether a label varies with a column's numbers smoothly, or value by value.

The label's rank is modelled as `curve(x) + effect[x] + noise`. An amount shows in the curve, and a
code in the effects: rows that share a value then miss the curve in the same direction.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from recsys.data.arrays import floats
from recsys.data.cells.chunk import BadCells
from recsys.data.declarations import Label
from recsys.data.encoder.fields import convert
from recsys.data.field import Field
from recsys.data.schema_inference.survey import Survey

_ENOUGH_ROWS = 50
_MOST_KNOTS = 8
_CONVINCING = 4.0
"""In standard errors."""
_MATERIAL = 0.002
"""As a share of the label's variance."""


@dataclass(frozen=True)
class Evidence:
    """How the labels vary with a column's numbers."""

    smooth: bool = False
    """Some label follows a curve."""
    by_value: bool = False
    """Some label differs from value to value, beyond its curve."""
    only_smooth: bool = False
    """Values repeat enough to show that the curves are nearly all there is."""


def sampled_labels(labels: Iterable[Label], survey: Survey) -> list[np.ndarray]:
    """Each task's label for the sampled rows, with NaN where it is missing or can't be read."""
    found = []
    for label in labels:
        column = str(label.column)
        cells = survey.sample[column]
        values, rows = np.full(len(cells), np.nan), np.arange(len(cells))
        while len(rows):
            chunk = replace(survey.chunk, table=pa.table({column: cells.take(rows)}))
            try:
                values[rows] = floats(convert(Field("label", column, label=label), chunk, {}))
                break
            except BadCells as error:
                rows = rows[~error.bad]
        found.append(values)
    return found


def labels_by_key(labels: list[np.ndarray], rows: np.ndarray, size: int) -> list[np.ndarray]:
    """For each of a side table's `size` sampled rows, the mean label of the examples that join it.

    `rows` has each example's, or -1. A key counts once, or its own effect would pass for an effect
    of each of its columns.
    """
    means = []
    for label in labels:
        known = (rows >= 0) & ~np.isnan(label)
        counts = np.bincount(rows[known], minlength=size)
        sums = np.bincount(rows[known], label[known], size)
        means.append(np.where(counts > 0, sums / np.maximum(counts, 1), np.nan))
    return means


def weigh(values: np.ndarray, labels: Iterable[np.ndarray]) -> Evidence:
    """`values` and each label have one entry for each row."""
    shown = []
    for label in labels:
        known = ~np.isnan(label)
        if known.sum() >= _ENOUGH_ROWS and np.ptp(label[known]) and np.ptp(values[known]):
            shown.append(_weigh_one(values[known], label[known]))
    by_value = any(task.by_value for task in shown)
    only_smooth = not by_value and any(task.only_smooth for task in shown)
    return Evidence(any(task.smooth for task in shown), by_value, only_smooth)


def _ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's distinct value; and for each of those its count and its rank, from 0 to 1."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return groups, counts, (counts.cumsum() - counts / 2) / len(values)


def _weigh_one(values: np.ndarray, label: np.ndarray) -> Evidence:
    levels, _, ranks = _ranks(label)
    y = (ranks[levels] - ranks[levels].mean()) / ranks[levels].std()
    groups, counts, x = _ranks(values)
    means = np.bincount(groups, y) / counts
    # Halfway to the rank among distinct values, so that one common value leaves knots for the rest.
    x = (x + np.linspace(0, 1, len(x))) / 2
    knots = np.linspace(x[0], x[-1], np.clip(len(x) // 3, 2, _MOST_KNOTS))
    basis = np.stack([np.interp(x, knots, hat) for hat in np.eye(len(knots))], axis=1)

    def curve(weights: np.ndarray) -> np.ndarray:
        root = np.sqrt(weights)
        return basis @ np.linalg.lstsq(basis * root[:, None], means * root, rcond=None)[0]

    effects, error = _variance_of_effects(y - curve(counts)[groups], groups, counts)
    # With effects of its own, a common value says little more about the curve than a rare one.
    weights = 1 / (max(effects, 0) + 1 / counts)
    fitted = curve(weights)
    squares = np.square(fitted - np.average(fitted, weights=weights))
    freedom = len(knots) - 1
    trend = (weights @ squares - freedom) / weights.sum()
    # Wilson and Hilferty's normal approximation of a chi-squared variable.
    spread = 2 / (9 * freedom)
    smooth = (np.cbrt(weights @ squares / freedom) - 1 + spread) / np.sqrt(spread) > _CONVINCING
    return Evidence(
        smooth=bool(smooth),
        by_value=bool(effects > max(_CONVINCING * error, _MATERIAL)),
        only_smooth=bool(smooth and effects + 2 * error < trend / 2),
    )


def _variance_of_effects(
    misses: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> tuple[float, float]:
    """The mean product of two misses at one value, and its standard error if there are none."""
    pairs = (counts - 1).sum()
    if not pairs:
        return 0.0, np.inf
    first, second, fourth = (np.bincount(groups, misses**power) for power in (1, 2, 4))
    products = ((first**2 - second) / counts).sum()
    variance = (2 * np.maximum(second**2 - fourth, 0) / counts**2).sum()
    return products / pairs, np.sqrt(variance) / pairs
