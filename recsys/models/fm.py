"""The factorization machine."""

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import only_task, prior
from recsys.models.layers.tables import Embeddings, Fields, FirstOrder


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


class SecondOrder(nn.Module):
    """(pooled, numbers) -> [B, 1]: the dot products of all pairs of features, summed.

    A number's vector is its value times a learned one.
    """

    def __init__(self, inputs: Inputs, embeddings: Embeddings) -> None:
        super().__init__()
        self.fields = Fields(embeddings.widths, inputs.embedding_dim)
        shape = (len(inputs.features.numbers), self.fields.width)
        self.number_vectors = nn.Parameter(0.01 * torch.randn(shape)) if shape[0] else None

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        # The difference below cancels, so autocast must not halve its precision.
        with torch.autocast(pooled.device.type, enabled=False):
            fields = self.fields(pooled)
            total, squares = fields.sum(1), fields.square().sum(1)  # [B, width]
            if self.number_vectors is not None:
                total = total + numbers @ self.number_vectors
                squares = squares + numbers.square() @ self.number_vectors.square()
            return 0.5 * (total.square() - squares).sum(1, keepdim=True)
