"""What the trainer needs to know of a model's purpose."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from recsys.batch import Batch


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    """Those that are undefined on this data, such as AUC on one class, are left out."""
    watched: str
    """The metric that early stopping follows."""
    score: float
    """That metric, signed so that higher is better."""
    curves: dict[str, Any] = field(default_factory=dict)
    """For each binary task, `roc` and `calibration` in at most 200 points."""


class Objective(Protocol):
    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """A scalar whose mean over ranks is the global batch's loss. All ranks must call."""
        ...

    def evaluate(
        self, module: nn.Module, batches: Iterable[Batch], part: str = "valid"
    ) -> Evaluation:
        """The same on all ranks, which must all call, each with its slices of `part`."""
        ...
