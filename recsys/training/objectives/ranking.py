"""Predicting labels: log loss for a binary task, squared error for a regression."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys import distributed
from recsys.batch import Batch
from recsys.data.loading.dataset import Dataset
from recsys.data.loading.loader import Loader
from recsys.errors import UserError, require, require_one_of
from recsys.features import Task
from recsys.inference.evaluation import Evaluation
from recsys.metrics.task import TaskMetrics, by_task
from recsys.models.outputs import evaluating, label_scale

if TYPE_CHECKING:
    from torchmetrics import Metric

    from recsys.metrics.custom import OwnMetric

_DIRECTIONS = {
    "binary": {"auc": 1, "pr_auc": 1, "gauc": 1, "logloss": -1, "ne": -1},
    "regression": {"rmse": -1, "mae": -1},
}
LOWER_IS_BETTER = {"loss", *(n for it in _DIRECTIONS.values() for n in it if it[n] < 0)}
_TAKEN = {*_DIRECTIONS["binary"], *_DIRECTIONS["regression"], "calibration", "loss", "rows"}


class Ranking:
    """The tasks' losses, each a weighted mean over the rows with its label, summed by weight.

    A regression's error is in standard deviations of its label, to be comparable with the rest.
    `losses` replace those of the tasks that they name, or under None those of all. `metrics` are
    added to all tasks, or under the name `task/name` to one.
    """

    def __init__(
        self,
        tasks: tuple[Task, ...],
        has_groups: bool = False,
        losses: Mapping[str | None, OwnLoss] | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        self.tasks, self._has_groups = tasks, has_groups
        losses = losses or {}
        for name in filter(None, losses):
            require_one_of("loss", name, [task.name for task in tasks])
        self._losses = [losses.get(task.name) or losses.get(None) for task in tasks]
        for loss in filter(None, self._losses):  # Find its faults before there is a run.
            loss(torch.linspace(-1, 1, 3, requires_grad=True), torch.tensor([0.0, 1.0, 1.0]))
        self._own = _own_metrics(metrics, tasks, has_groups) if metrics else []

    def training_loader(self, dataset: Dataset, plain: Loader) -> Loader:
        return plain

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """A scalar whose mean over ranks is the global batch's loss. All ranks must call."""
        found = module(batch)
        is_pair = isinstance(found, tuple) and len(found) == 2
        outputs = checked_outputs(found[0] if is_pair else found, batch, len(self.tasks))
        added = checked_outputs(found[1], batch, len(self.tasks)) if is_pair else None
        terms = []
        for place, (task, output) in enumerate(zip(self.tasks, outputs.T, strict=True)):
            label, weights, factor = batch.labels[:, place], batch.weights, task.weight
            if task.negatives_kept < 1:
                # The model gives the whole log's odds, and those of these rows are higher.
                output = output - math.log(task.negatives_kept)
            if batch.labelled:
                label, weights = label.nan_to_num(), weights * ~label.isnan()
                factor *= batch.total_weight / (batch.totals_of(place)[1] or 1.0)
            if task.kind == "regression":
                label = (label - task.label_mean) / label_scale(task)
            if own := self._losses[place]:
                losses = own(output, label)
            elif task.kind == "binary":
                losses = binary_cross_entropy_with_logits(output, label, reduction="none")
            else:
                losses = (output - label).square()
            if added is not None:
                losses = losses + added[:, place]
            terms.append((losses * weights).sum() * factor)
        # Ranks' gradients are averaged, and they hold different numbers of real rows.
        return sum(terms[1:], terms[0]) * (distributed.world_size() / (batch.total_weight or 1.0))

    def evaluate(
        self, module: nn.Module, batches: Iterable[Batch], split: str = "valid"
    ) -> Evaluation:
        """Measure a split, of which each rank gives its slices. All ranks must call."""
        rows, weight = 0, 0.0
        with evaluating(module) as device:
            meters = [TaskMetrics(task, device) for task in self.tasks]
            for own in self._own:
                own.start(device)
            for batch in batches:
                batch = batch.uploaded(device)
                outputs = checked_outputs(module(batch), batch, len(self.tasks))
                for place, meter in enumerate(meters):
                    meter.update(outputs[:, place], batch, place)
                for own in self._own:
                    place = self.tasks.index(own.task)
                    own.update(outputs[:, place], batch, place)
                rows, weight = rows + batch.total_rows, weight + batch.total_weight
        if not weight > 0:
            raise UserError(f"The {split} data has no row with a weight above 0 to evaluate.")
        results = {meter.task: meter.compute() for meter in meters if meter.weight > 0}
        figures = {task: its for task, (its, _) in results.items()}
        for own in self._own:
            if own.task in figures:
                figures[own.task] |= own.compute()
        metrics = by_task(figures, len(self.tasks))
        metrics |= {f"{meter.task.name}/rows": meter.rows for meter in meters if meter.rows < rows}
        watched = next(name for name in ("auc", "loss", "rmse", "logloss") if name in metrics)
        return Evaluation(
            {**metrics, "rows": rows},
            watched,
            score=metrics[watched] if watched == "auc" else -metrics[watched],
            curves={task.name: its for task, (_, its) in results.items() if its},
            collapsed=[meter.task.name for meter in meters if meter.has_one_score()],
        )

    def directions(self) -> dict[str, int]:
        """The metrics that can be watched: 1 where higher is better, and -1 where lower is."""
        alone, found = len(self.tasks) == 1, {}
        if not alone:
            found = {"auc": 1} if all(task.kind == "binary" for task in self.tasks) else {}
            found["loss"] = -1
        for task in self.tasks:
            own = {it.name: it.direction for it in self._own if it.task == task and it.direction}
            for name, sign in (_DIRECTIONS[task.kind] | own).items():
                if name != "gauc" or self._has_groups:
                    found[name if alone else f"{task.name}/{name}"] = sign
        return found


class OwnLoss:
    """A user's module in place of a task's loss: ([B] outputs, [B] labels) -> [B] losses.

    A mean would hide the rows from their weights, and depend on how ranks share a batch.
    """

    def __init__(self, module: nn.Module, key: str) -> None:
        if any(weight.requires_grad for weight in module.parameters()):
            raise UserError(
                f"{key}: a loss's own weights would be neither trained nor saved. Move them into "
                "a model of your own, whose forward may return a loss beside its outputs."
            )
        if hasattr(module, "reduction"):
            like_torchs: Any = module
            like_torchs.reduction = "none"
        self._module, self._key = module, key

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        name = f"{self._key}: {type(self._module).__name__}"
        try:
            losses = self._module.to(outputs.device)(outputs, labels)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise UserError(f"{name} fails on outputs and labels of [rows]: {error}") from error
        found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        if found != [len(outputs)]:
            raise UserError(
                f"{name} must return one loss for each row, here [{len(outputs)}], not {found}. "
                "Take no mean or sum."
            )
        if outputs.requires_grad and not losses.requires_grad:
            raise UserError(f"{name} returns losses that have no gradient, so nothing would train.")
        return losses


def checked_outputs(outputs: Tensor, batch: Batch, tasks: int) -> Tensor:
    """A ranker's outputs, if they have the shape [rows, tasks]."""
    wanted = [len(batch.mask), tasks]
    found = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if found != wanted:
        raise UserError(
            f"model: forward must return a tensor of [rows, tasks], here {wanted}, not {found}."
        )
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def _own_metrics(
    metrics: Mapping[str, Metric], tasks: tuple[Task, ...], has_groups: bool
) -> list[OwnMetric]:
    from recsys.metrics.custom import OwnMetric  # torchmetrics takes half a second to load.

    found = {}
    for key, metric in metrics.items():
        owner, _, name = key.rpartition("/")
        if owner:
            require_one_of("metrics", owner, [task.name for task in tasks])
        for task in (task for task in tasks if owner in ("", task.name)):
            free = name and name not in _TAKEN and (task, name) not in found
            require(bool(free), "metrics", key, "another metric has that name. Choose a new one.")
            found[task, name] = OwnMetric(metric, name, task, has_groups)
    return list(found.values())
