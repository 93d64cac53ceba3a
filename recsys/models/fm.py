"""The factorization machine."""

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import only_task, prior
from recsys.models.layers.second_order import SecondOrder
from recsys.models.layers.tables import Embeddings, FirstOrder


class FM(Model):
    """First-order weights plus the dot products of all pairs of features.

    Rendle, "Factorization Machines" (2010). A bag counts as one feature, its pooled vector.
    """

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.bias = nn.Parameter(torch.tensor([prior(only_task(inputs.features, "fm"))]))
        self.embeddings = Embeddings(inputs)
        self.first_order = FirstOrder(inputs)
        self.second_order = SecondOrder(inputs, self.embeddings)

    def forward(self, batch: Batch) -> Tensor:
        pairs = self.second_order(self.embeddings(batch), batch.numbers)
        return self.first_order(batch) + pairs + self.bias
