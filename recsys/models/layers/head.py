"""A ranking model's last layer."""

import math

import torch
from torch import Tensor, nn

from recsys.errors import UserError
from recsys.features import Features, Task


def require_tasks(features: Features) -> tuple[Task, ...]:
    """The data's tasks. Data with no label is refused."""
    if not features.tasks:
        raise UserError(
            "This model learns from a label, and the data has none. Set data.label, or draw "
            "negatives with data.negatives=4, or use model=two_tower, which learns from the "
            "interactions alone."
        )
    return features.tasks


def only_task(features: Features, model: str) -> Task:
    """The data's one task, for a model that can't learn several."""
    tasks = require_tasks(features)
    if len(tasks) > 1:
        raise UserError(
            f"model={model} predicts one label, and the data has {len(tasks)}: "
            f"{', '.join(task.name for task in tasks)}. "
            "Use model=mmoe, dcn_v2, dlrm, final_net or din."
        )
    return tasks[0]


def prior(task: Task) -> float:
    """The best constant output. Starting there keeps the tables from learning the base rate."""
    if task.kind == "regression":
        return 0.0
    rate = min(max(task.base_rate, 1e-6), 1 - 1e-6)
    return math.log(rate / (1 - rate))


class Head(nn.Module):
    """[B, width] -> [B, tasks], starting near each task's base rate."""

    def __init__(self, width: int, tasks: tuple[Task, ...]) -> None:
        super().__init__()
        self.linear = nn.Linear(width, len(tasks))
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor([prior(task) for task in tasks]))

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x)
