"""Predicting labels: log loss for a binary task, squared error for a regression."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys import comm
from recsys.batch import Batch
from recsys.data.load.dataset import Dataset
from recsys.data.load.loader import Loader
from recsys.errors import UserError
from recsys.features import Task
from recsys.inference.evaluation import Evaluation
from recsys.models.outputs import evaluating, label_scale


class Ranking:
    """The tasks' losses, each a weighted mean over the rows with its label, summed by weight.

    A regression's error is in standard deviations of its label, to be comparable with the rest.
    """

    def __init__(self, tasks: tuple[Task, ...]) -> None:
        self.tasks = tasks

    def training_loader(self, dataset: Dataset, plain: Loader) -> Loader:
        return plain

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        outputs = self._outputs(module, batch)
        terms = []
        for place, (task, output) in enumerate(zip(self.tasks, outputs.T, strict=True)):
            label, weights, factor = batch.labels[:, place], batch.weights, task.weight
            if task.negatives_kept < 1:
                # The model gives the whole log's odds, and those of these rows are higher.
                output = output - math.log(task.negatives_kept)
            if batch.labelled:
                label, weights = label.nan_to_num(), weights * ~label.isnan()
                factor *= batch.total_weight / (batch.totals_of(place)[1] or 1.0)
            if task.kind == "binary":
                losses = binary_cross_entropy_with_logits(output, label, reduction="none")
            else:
                losses = (output - (label - task.label_mean) / label_scale(task)).square()
            terms.append((losses * weights).sum() * factor)
        # Ranks' gradients are averaged, and they hold different numbers of real rows.
        return sum(terms[1:], terms[0]) * (comm.world_size() / (batch.total_weight or 1.0))

    def evaluate(
        self, module: nn.Module, batches: Iterable[Batch], part: str = "valid"
    ) -> Evaluation:
        from recsys.training.metrics import TaskMetrics

        rows, weight = 0, 0.0
        with evaluating(module) as device:
            meters = [TaskMetrics(task, device) for task in self.tasks]
            for batch in batches:
                batch = batch.to(device)
                outputs = self._outputs(module, batch)
                for place, meter in enumerate(meters):
                    meter.update(outputs[:, place], batch, place)
                rows, weight = rows + batch.total_rows, weight + batch.total_weight
        if not weight > 0:
            raise UserError(f"The {part} data has no row with a weight above 0 to evaluate.")
        results = {meter.task: meter.compute() for meter in meters if meter.weight > 0}
        figures = {task: result["metrics"] for task, result in results.items()}
        metrics = figures[self.tasks[0]] if len(self.tasks) == 1 else _combined(figures)
        metrics |= {f"{meter.task.name}/rows": meter.rows for meter in meters if meter.rows < rows}
        watched = next(name for name in ("auc", "loss", "rmse", "logloss") if name in metrics)
        return Evaluation(
            {**metrics, "rows": rows},
            watched,
            score=metrics[watched] if watched == "auc" else -metrics[watched],
            curves={task.name: r["curves"] for task, r in results.items() if r["curves"]},
            collapsed=[meter.task.name for meter in meters if meter.has_one_score()],
        )

    def _outputs(self, module: nn.Module, batch: Batch) -> Tensor:
        outputs = module(batch)
        wanted = [len(batch.mask), len(self.tasks)]
        found = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if found != wanted:
            raise UserError(
                f"model: forward must return a tensor of [rows, tasks], here {wanted}, not {found}."
            )
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def _combined(figures: dict[Task, dict[str, float]]) -> dict[str, float]:
    """Each task's metrics under its name, after the mean AUC (if all have one) and the loss."""
    metrics = {}
    if all("auc" in its for its in figures.values()):
        total = sum(task.weight for task in figures) or 1.0
        metrics["auc"] = sum(task.weight * its["auc"] for task, its in figures.items()) / total
    metrics["loss"] = 0.0
    for task, its in figures.items():
        loss = its["logloss"] if task.kind == "binary" else (its["rmse"] / label_scale(task)) ** 2
        metrics["loss"] += task.weight * loss
        metrics |= {f"{task.name}/{name}": value for name, value in its.items()}
    return metrics
