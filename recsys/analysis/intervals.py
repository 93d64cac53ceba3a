"""Metrics with their noise, by the infinitesimal jackknife (Jaeckel, 1972).

A row's influence is how a metric moves with its weight. Rows of one group, such as a user, come
and go together, so a metric's variance is the sum of the squares of the groups' influences. For
AUC on single rows that is DeLong's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from recsys.features import Task
from recsys.metrics import tally
from recsys.metrics.formulas import task_metrics
from recsys.metrics.grouped import grouped_auc
from recsys.metrics.task import by_task

_QUANTILE = 1.96
_LEAST_UNITS, _LEAST_OF_A_CLASS = 30, 10
"""With fewer, such an interval holds the truth much less often than it claims."""


class Estimate(NamedTuple):
    """A metric's value with its confidence interval."""

    value: float
    margin: float | None
    """Half of a 95% interval."""

    def text(self, sign: str = "") -> str:
        return f"{self.value:{sign}.4f}" + ("" if self.margin is None else f" ±{self.margin:.4f}")


@dataclass(frozen=True)
class Measured:
    """Metrics with the influences from which their intervals follow."""

    values: dict[str, float]
    influences: dict[str, np.ndarray]
    """Of each of `units`; NaN where there are too few rows to tell."""
    units: np.ndarray
    """What is drawn independently, named alike for all models and each once."""

    def estimates(self) -> dict[str, Estimate]:
        return {it: Estimate(self.values[it], _margin(self.influences[it])) for it in self.values}

    def minus(self, other: "Measured") -> "Measured":
        """Subtract another model's metrics. The noise that both owe to the same rows cancels."""
        units, places = np.unique(np.append(self.units, other.units), return_inverse=True)
        names = [name for name in self.values if name in other.values]
        influences = {
            name: np.bincount(places, np.append(self.influences[name], -other.influences[name]))
            for name in names
        }
        values = {name: self.values[name] - other.values[name] for name in names}
        return Measured(values, influences, units)


def of_means(values: dict[str, np.ndarray], units: np.ndarray) -> Measured:
    """Measure metrics that are the mean of one value for each unit."""
    means = {name: float(its.mean()) for name, its in values.items() if len(its)}
    influences = {name: (values[name] - mean) / len(units) for name, mean in means.items()}
    return Measured(means, influences, units)


def of_events(values: dict[str, np.ndarray], units: np.ndarray) -> Measured:
    """Measure metrics that are the mean of one value for each event, given each one's unit."""
    each, (names, places) = of_means(values, units), np.unique(units, return_inverse=True)
    influences = {name: np.bincount(places, its) for name, its in each.influences.items()}
    return Measured(each.values, influences, names)


def of_predictions(
    tasks: Sequence[Task],
    outputs: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    units: np.ndarray,
) -> Measured:
    """Measure the tasks' metrics on [rows, tasks] outputs. `units` gives each row's unit."""
    names, places = np.unique(units, return_inverse=True)
    figures, scarce = {}, False
    with torch.enable_grad():
        factors = torch.ones(len(names), dtype=torch.float64, requires_grad=True)
        moved = torch.tensor(weights, dtype=torch.float64) * factors[places]
        for place, task in enumerate(tasks):
            if len(rows := np.flatnonzero(~np.isnan(labels[:, place]) & (weights > 0))):
                z, y = (torch.from_numpy(it[rows, place]).double() for it in (outputs, labels))
                figures[task] = task_metrics(task, z, y, w := moved[rows])
                if task.kind == "binary":
                    scarce |= min(int(y.count_nonzero()), int((y < 1).sum())) < _LEAST_OF_A_CLASS
                if "auc" in figures[task] and groups is not None:
                    its_groups = torch.from_numpy(groups[rows])
                    figures[task] |= grouped_auc(its_groups, tally.as_rows(z, y, w))
        metrics = by_task(figures, len(tasks)) if figures else {}
        influences = {
            name: torch.autograd.grad(value, factors, retain_graph=True)[0].numpy()
            for name, value in metrics.items()
        }
    influences = {name: its * (np.nan if scarce else 1) for name, its in influences.items()}
    values = {name: float(value.detach()) for name, value in metrics.items()}
    return Measured(values, influences, names)


def _margin(influences: np.ndarray) -> float | None:
    if (units := len(influences)) < _LEAST_UNITS or not np.isfinite(influences).all():
        return None
    return float(_QUANTILE * np.sqrt(np.square(influences).sum() * units / (units - 1)))
