"""Scoring raw rows from an export, in one process."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.inference.export import Export, read_export
from recsys.models import Model, TwoTower
from recsys.models.outputs import to_scores

BATCH_SIZE = 4096


def score_names(model: Model) -> list[str]:
    tasks = model.inputs.features.tasks
    if isinstance(model, TwoTower) or len(tasks) == 1:
        return ["score"]
    return [f"score_{task.name}" for task in tasks]


def scores_of(model: Model, outputs: Tensor) -> Tensor:
    """[B, score names] float64."""
    if isinstance(model, TwoTower):
        return outputs.double().prod(dim=1).sum(dim=1, keepdim=True)
    return to_scores(outputs, model.inputs.features.tasks)


class Scorer:
    """A model from `recsys export`. It needs no process group and no launcher.

    scores = Scorer.load("exported").score(frame)
    """

    def __init__(self, export: Export) -> None:
        self._model, self._encoder = export.model, export.encoder

    @classmethod
    def load(cls, folder: str | Path, model_class: type[Model] | None = None) -> "Scorer":
        """Tables are mapped, not read. A model of your own needs its class handed in."""
        return cls(read_export(Path(folder), model_class))

    @property
    def tasks(self) -> list[str]:
        """The labels' names, in the order of the scores' columns."""
        return [task.name for task in self._encoder.features.tasks]

    def score(self, rows: Any) -> np.ndarray:
        """Score a pandas frame, an Arrow table, a dict of lists or a file, with raw columns.

        Returns float64 [rows], or [rows, tasks] for several tasks: probabilities, predictions of
        a regression label, or a two-tower model's dot products.
        """
        pieces = [torch.zeros(0, len(score_names(self._model)), dtype=torch.float64)]
        with torch.no_grad():
            for encoded in self._encoder.read(rows):
                for batch in encoded.batches(max(1, min(BATCH_SIZE, len(encoded)))):
                    pieces.append(scores_of(self._model, self._model(batch)[: batch.total_rows]))
        return torch.cat(pieces).squeeze(1).numpy()
