"""DeepFM."""

from collections.abc import Sequence

from torch import Tensor

from recsys.batch import Batch
from recsys.models.base import Inputs, Model
from recsys.models.fm import SecondOrder
from recsys.models.layers.head import Head, only_task
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.tables import Embeddings, FirstOrder, join


class DeepFM(Model):
    """A factorization machine plus an MLP over the same vectors.

    Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction" (2017).

    Args:
        hidden: Widths of the MLP.
        dropout: The share of its units dropped in training.
        norm: Normalisation in each hidden layer.
    """

    def __init__(
        self,
        inputs: Inputs,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__(inputs)
        require_sizes("hidden", hidden)
        self.embeddings = Embeddings(inputs)
        self.first_order = FirstOrder(inputs)
        self.second_order = SecondOrder(inputs, self.embeddings)
        self.deep = MLP(self.embeddings.width + len(inputs.features.numbers), hidden, dropout, norm)
        self.head = Head(self.deep.out_width, (only_task(inputs.features, "deepfm"),))

    def forward(self, batch: Batch) -> Tensor:
        pooled = self.embeddings(batch)
        deep = self.head(self.deep(join(pooled, batch.numbers), batch))
        return self.first_order(batch) + self.second_order(pooled, batch.numbers) + deep
