"""`metrics.<name>`: any `torchmetrics.Metric`, on one task.

Every rank feeds it all ranks' rows in the data's order. So it needs no way to merge its state, and
gives one figure on any number of ranks.
"""

import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torchmetrics import Metric

from recsys import distributed
from recsys.batch import Batch
from recsys.errors import UserError
from recsys.features import Task
from recsys.models.outputs import to_scores

_WEIGHTS, _GROUPS = ("weight", "weights", "sample_weight"), "indexes"


class OwnMetric:
    """Feeds one task's scores to a user's metric, and turns its errors into `UserError`s."""

    def __init__(self, metric: Metric, name: str, task: Task, has_groups: bool) -> None:
        self.name, self.task = name, task
        self.direction = {True: 1, False: -1, None: 0}[metric.higher_is_better]
        self._metric = metric.clone()
        for part in self._metric.modules():
            if isinstance(part, Metric):
                part.distributed_available_fn = lambda: False
        takes = inspect.signature(metric.update).parameters
        self._weights = next((key for key in _WEIGHTS if key in takes), None)
        self._grouped, self._warned = _GROUPS in takes, False
        if self._grouped and not has_groups:
            raise UserError(f"metrics.{name} compares rows within groups. Set data.group.")
        self._numbers: dict[int, int] = {}
        with warnings.catch_warnings(action="ignore"):  # Find its faults before any training.
            rows = torch.arange(4)
            self._feed((rows + 1) / 5, (rows % 2).float(), torch.ones(4), rows // 2)
            self._figure()

    def start(self, device: torch.device) -> None:
        self._metric.to(device).reset()
        self._numbers = {}

    def update(self, outputs: Tensor, batch: Batch, place: int) -> None:
        """`place` is the task's column of the batch's labels. All ranks must call."""
        labels = batch.labels[:, place].masked_fill(~batch.mask, math.nan)
        scores = to_scores(outputs[:, None], [self.task])[:, 0].float()
        rows = distributed.gather_rows(torch.stack([scores, labels, batch.weights], dim=1))
        counted = ~rows[:, 1].isnan()
        scores, labels, weights = rows[counted].T.contiguous()
        groups = None
        if self._grouped and batch.groups is not None:
            groups = distributed.gather_rows(batch.groups)[counted]
        if not (self._weights or self._warned) and (weights != 1).any():
            distributed.warn(f"metrics.{self.name} takes no weights, so it counts every row alike.")
            self._warned = True
        if len(scores):
            self._feed(scores, labels, weights, groups)

    def compute(self) -> dict[str, float]:
        """Empty where it is undefined. All ranks must call."""
        value = distributed.on_rank_zero(self._figure)
        return {self.name: value} if math.isfinite(value) else {}

    def _feed(self, scores: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None) -> None:
        more = {self._weights: weights} if self._weights else {}
        if self._grouped and groups is not None:
            # Ours are hashes, and torchmetrics counts in an array as long as their range.
            numbers = self._numbers
            counted = [numbers.setdefault(group, len(numbers)) for group in groups.tolist()]
            more[_GROUPS] = groups.new_tensor(counted)
        with self._blamed("update(scores, labels)"):
            self._metric.update(
                scores, labels.long() if self.task.kind == "binary" else labels, **more
            )

    def _figure(self) -> float:
        with self._blamed("compute()"):
            value = self._metric.compute()
        is_one = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
        if not is_one:
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise UserError(f"metrics.{self.name} must compute one number, not {found}.")
        return float(value)

    @contextmanager
    def _blamed(self, call: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise UserError(
                f"metrics.{self.name}: {call} fails on the {self.task.kind} task "
                f"{self.task.name}: {error}"
            ) from error
