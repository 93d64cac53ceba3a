"""Metrics of the scores that a stream's rows got before they were trained on."""

import math
from collections import deque

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys import comm
from recsys.batch import Batch
from recsys.features import Task
from recsys.models.outputs import to_scores
from recsys.training.metrics import tally
from recsys.training.metrics.task import by_task

_COARSER = 16
"""Than `tally`'s grid, since every checkpoint holds this one. Its step is a logit of 0.001."""


class Progressive:
    """Of the whole stream and of its latest rows. Every rank holds all of the state, on the CPU."""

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
        """All ranks must call."""
        mine = torch.cat([outputs.float(), batch.labels, batch.weights[:, None]], dim=1)
        rows = comm.gather_rows(mine)[: batch.total_rows].cpu()
        for place, task in enumerate(self._tasks):
            columns = self._columns(rows, place)
            self._sums[place] += _sums(task, *columns)
            if task.kind == "binary":
                levels = tally.grid_index(columns[0]) // _COARSER
                self._grid[place].index_add_(0, levels, tally.as_rows(*columns)[:, 1:])
        self._latest.append(rows)
        self._held, self.rows = self._held + len(rows), self.rows + len(rows)
        while self._held - len(self._latest[0]) >= self._window:
            self._held -= len(self._latest.popleft())

    def of_all(self) -> dict[str, float]:
        levels = [torch.cat([grid[:, :1], grid], dim=1) for grid in self._grid]
        return self._metrics(list(self._sums), levels, self.rows)

    def of_latest(self) -> dict[str, float]:
        rows = self._rows()
        columns = [self._columns(rows, place) for place in range(len(self._tasks))]
        sums = [_sums(task, *its) for task, its in zip(self._tasks, columns, strict=True)]
        return self._metrics(sums, [tally.tally(tally.as_rows(*its)) for its in columns], len(rows))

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

    def _metrics(self, sums: list[Tensor], levels: list[Tensor], rows: int) -> dict[str, float]:
        figures: dict[Task, dict[str, float]] = {}
        for task, its, its_levels in zip(self._tasks, sums, levels, strict=True):
            weight, loss, first, second = its.tolist()
            if weight and task.kind == "regression":
                figures[task] = {"rmse": math.sqrt(loss / weight), "mae": first / weight}
            elif weight and its_levels[:, 1:].sum(0).all():
                auc = float(tally.auc(its_levels)[0])
                figures[task] = {
                    "auc": auc,
                    "logloss": loss / weight,
                    "calibration": first / second,
                }
            elif weight:
                figures[task] = {"logloss": loss / weight}
        return (by_task(figures, len(self._tasks)) if figures else {}) | {"rows": rows}


def _sums(task: Task, outputs: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weight, the loss, and the absolute error or else the predicted and the true positives."""
    if task.kind == "regression":
        errors = to_scores(outputs[:, None], [task])[:, 0] - labels
        terms = [errors.square(), errors.abs(), labels]
    else:
        losses = binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        terms = [losses, outputs.sigmoid(), labels]
    return torch.stack([weights.sum(), *(weights @ term for term in terms)])
