"""Metrics of the scores that a stream's rows got before they were trained on."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recsys import distributed
from recsys.batch import Batch
from recsys.features import Task
from recsys.metrics import formulas, tally
from recsys.metrics.task import by_task
from recsys.runs.record import RECENT_BASELINE, WINDOW

_COARSER = 16
"""Than `tally`'s grid, since every checkpoint holds this one. Its step is a logit of 0.001."""
_REPORTED = ("auc", "logloss", "calibration", "rmse", "mae")
WINDOWS = (600, 3600, 86400, 365 * 86400)
"""The seconds over which a stream's baselines count each item's events."""


class Progressive:
    """Accumulates a stream's progressive metrics. Every rank holds all of the state, on the CPU."""

    def __init__(self, tasks: tuple[Task, ...], window: int) -> None:
        self._tasks, self._window = tasks, window
        self._sums = torch.zeros(len(tasks), 4, dtype=torch.float64)
        self._grid = torch.zeros(
            len(tasks), tally.GRID_LEVELS // _COARSER + 1, 2, dtype=torch.float64
        )
        self._latest = deque([torch.zeros(0, 2 * len(tasks) + 1)])
        """Each row's outputs, labels and weight."""
        self._held = self.rows = 0

    def add(self, outputs: Tensor, batch: Batch) -> None:
        """Add a batch that has not been trained on yet. All ranks must call."""
        mine = torch.cat([outputs.float(), batch.labels, batch.weights[:, None]], dim=1)
        rows = distributed.gather_rows(mine)[: batch.total_rows].cpu()
        for place, task in enumerate(self._tasks):
            columns = self._columns(rows, place)
            self._sums[place] += formulas.task_sums(task, *columns)
            if task.kind == "binary":
                levels = tally.grid_index(columns[0]) // _COARSER
                self._grid[place].index_add_(0, levels, tally.as_rows(*columns)[:, 1:])
        self._latest.append(rows)
        self._held, self.rows = self._held + len(rows), self.rows + len(rows)
        while self._held - len(self._latest[0]) >= self._window:
            self._held -= len(self._latest.popleft())

    def of_all(self) -> dict[str, float]:
        """Compute the metrics of the whole stream."""
        figures = {}
        for task, sums, grid in zip(self._tasks, self._sums, self._grid, strict=True):
            if sums[0] and task.kind == "binary":
                figures[task] = formulas.binary_metrics(sums, torch.cat([grid[:, :1], grid], dim=1))
            elif sums[0]:
                figures[task] = formulas.regression_metrics(sums)
        return self._report(figures, self.rows)

    def of_latest(self) -> dict[str, float]:
        """Compute the metrics of the latest `window` rows."""
        rows, figures = self._rows(), {}
        for place, task in enumerate(self._tasks):
            outputs, labels, weights = self._columns(rows, place)
            if weights.any():
                figures[task] = formulas.task_metrics(task, outputs, labels, weights)
        return self._report(figures, len(rows))

    def state(self) -> dict[str, Tensor]:
        count = torch.tensor(self.rows)
        return {"sums": self._sums, "grid": self._grid, "latest": self._rows(), "rows": count}

    def load(self, state: dict[str, Tensor]) -> None:
        self._sums, self._grid, self.rows = state["sums"], state["grid"], int(state["rows"])
        self._latest, self._held = deque([state["latest"]]), len(state["latest"])

    def _rows(self) -> Tensor:
        return torch.cat(list(self._latest))[-self._window :]

    def _columns(self, rows: Tensor, place: int) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, labels and weights of the rows that have a task's label."""
        outputs, labels, weights = rows[:, [place, len(self._tasks) + place, -1]].double().T
        if (kept := self._tasks[place].negatives_kept) < 1:
            weights = torch.where(labels == 0, weights / kept, weights)
        known = ~labels.isnan()
        return outputs[known], labels[known], weights[known]

    def _report(self, figures: dict[Task, dict[str, Tensor]], rows: int) -> dict[str, float]:
        shown = {
            task: {name: float(its[name]) for name in _REPORTED if name in its}
            for task, its in figures.items()
        }
        return (by_task(shown, len(self._tasks)) if shown else {}) | {"rows": rows}


class ProgressiveRecall:
    """Recall and NDCG of a stream's events, beside those of popularity over its best window."""

    def __init__(self, top_k: Sequence[int], window: int) -> None:
        self._top_k, self._window, self.rows = top_k, window, 0
        self._counts = np.zeros((1 + len(WINDOWS), max(top_k) + 1), np.int64)
        """For the model and then each baseline: the events at each place, and those beyond."""
        self._latest = np.zeros((0, 2 + len(WINDOWS)), np.int64)
        """Each event's places, after the number of rows up to its batch."""

    def add(self, places: np.ndarray, rows: int) -> None:
        """Add the [events, 1 + windows] places of those that were ranked among a batch's rows."""
        self.rows += rows
        if len(places := places.clip(max=max(self._top_k))):
            self._counts += self._counted(places)
            kept = self._latest[
                self._latest[:, 0].searchsorted(self.rows - self._window, "right") :
            ]
            self._latest = np.vstack([kept, np.insert(places, 0, self.rows, axis=1)])

    def best(self) -> int:
        """The window of the best baseline so far."""
        return int(self.of_all().get(WINDOW, WINDOWS[-1]))

    def of_all(self) -> dict[str, float]:
        return self._report(self._counts, self.rows)

    def of_latest(self) -> dict[str, float]:
        return self._report(self._counted(self._latest[:, 1:]), min(self.rows, self._window))

    def state(self) -> dict[str, Tensor]:
        arrays = {"counts": self._counts, "latest": self._latest, "rows": self.rows}
        return {name: torch.tensor(it) for name, it in arrays.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        self._counts, self._latest = state["counts"].numpy(), state["latest"].numpy()
        self.rows = int(state["rows"])

    def _counted(self, places: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(it, minlength=self._counts.shape[1]) for it in places.T])

    def _report(self, counts: np.ndarray, rows: int) -> dict[str, float]:
        if not (events := int(counts[0].sum())):
            return {"rows": rows}
        gains = formulas.event_metrics(np.arange(counts.shape[1]), self._top_k)
        means = {name: counts @ it / events for name, it in gains.items()}
        best = int(next(iter(means.values()))[1:].argmax())
        found = {name: float(it[0]) for name, it in means.items()}
        found |= {RECENT_BASELINE + name: float(it[1 + best]) for name, it in means.items()}
        return found | {WINDOW: WINDOWS[best], "events": events, "rows": rows}
