"""Logistic regression."""

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import only_task, prior
from recsys.models.layers.tables import FirstOrder


class LogisticRegression(Model):
    """A weight for each id and number: the baseline to beat. Linear for a regression label."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        task = only_task(inputs.features, "logistic_regression")
        self.bias = nn.Parameter(torch.tensor([prior(task)]))
        self.first_order = FirstOrder(inputs)

    def forward(self, batch: Batch) -> Tensor:
        return self.first_order(batch) + self.bias
