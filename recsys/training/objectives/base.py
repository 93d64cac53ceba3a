"""What the trainer needs to know of a model's purpose."""

from typing import Protocol

from torch import Tensor, nn

from recsys.batch import Batch
from recsys.data.loading.dataset import Dataset
from recsys.data.loading.loader import Loader
from recsys.inference.evaluation import Evaluator


class Objective(Evaluator, Protocol):
    """A kind of training: its batches, its loss and its metrics."""

    def training_loader(self, dataset: Dataset, plain: Loader) -> Loader:
        """The batches that `loss` takes, given the loader of the training rows."""
        ...

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """A scalar whose mean over ranks is the global batch's loss. All ranks must call."""
        ...

    def directions(self) -> dict[str, int]:
        """The metrics that can be watched: 1 where higher is better, and -1 where lower is."""
        ...
