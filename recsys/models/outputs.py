"""Running a trained model, and reading its outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from recsys.features import Task


@contextmanager
def evaluating(module: nn.Module) -> Iterator[torch.device]:
    """Switch off dropout and gradients for a while. Yields the device that batches belong on."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield _device_of(module)
    finally:
        module.train(was_training)


def _device_of(module: nn.Module) -> torch.device:
    # A sharded model names its device, which matters when it has no dense weight to tell by.
    if isinstance(named := getattr(module, "device", None), torch.device):
        return named
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


def label_scale(task: Task) -> float:
    """The unit in which a model predicts a regression label, counting from its mean."""
    return task.label_std or 1.0


def to_scores(outputs: Tensor, tasks: Sequence[Task]) -> Tensor:
    """[B, tasks] outputs as probabilities, or in the label's units.

    In float64, because float32 would round distinct high logits to one probability.
    """
    columns = [
        column.sigmoid() if task.kind == "binary" else task.label_mean + label_scale(task) * column
        for column, task in zip(outputs.double().unbind(1), tasks, strict=True)
    ]
    return torch.stack(columns, dim=1)
