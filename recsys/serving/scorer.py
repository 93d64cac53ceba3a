"""Scoring raw rows from an export, in one process."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from recsys.models import Model
from recsys.serving.export import Export, read_export

BATCH_SIZE = 4096


class Scorer:
    """A model from `recsys export`. It needs no process group and no launcher.

    scores = Scorer.load("exported").score(frame)
    """

    def __init__(self, export: Export) -> None:
        self._model, self._encoder = export.model, export.encoder

    @classmethod
    def load(
        cls, folder: str | Path, model_class: type[Model] | None = None, *, verify_all: bool = False
    ) -> "Scorer":
        """Tables are mapped, not read. A model of your own needs its class handed in.

        A damaged file raises `UserError`. Above 1 GiB of weights, a table's rows are verified
        when `score` first needs them, or here with `verify_all`.
        """
        return cls(read_export(Path(folder), model_class, verify_all))

    @property
    def tasks(self) -> list[str]:
        """The labels' names, in the order of the scores' columns."""
        return [task.name for task in self._encoder.features.tasks]

    def score(self, rows: Any) -> np.ndarray:
        """Score a pandas frame, an Arrow table, a dict of lists or a file, with raw columns.

        Returns float64 [rows], or [rows, tasks] for several tasks: probabilities, predictions of
        a regression label, or a retrieval model's dot products.
        """
        pieces = [torch.zeros(0, len(self._model.score_columns()), dtype=torch.float64)]
        with torch.no_grad():
            for encoded in self._encoder.read(rows):
                for batch in encoded.batches(max(1, min(BATCH_SIZE, len(encoded)))):
                    outputs = self._model(batch)[: batch.total_rows]
                    pieces.append(self._model.scores_from_outputs(outputs))
        return torch.cat(pieces).squeeze(1).numpy()
