"""Wide & Deep."""

from collections.abc import Sequence

from torch import Tensor

from recsys.batch import Batch
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import Head, only_task
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.tables import Embeddings, FirstOrder, join


class WideAndDeep(Model):
    """A linear model plus an MLP, trained together.

    Cheng et al., "Wide & Deep Learning for Recommender Systems" (2016). The paper's crosses are
    features of the data, and its FTRL is an optimizer for the tables `*_linear`.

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
        self.deep = MLP(self.embeddings.width + len(inputs.features.numbers), hidden, dropout, norm)
        self.head = Head(self.deep.out_width, (only_task(inputs.features, "wide_and_deep"),))

    def forward(self, batch: Batch) -> Tensor:
        deep = self.deep(join(self.embeddings(batch), batch.numbers), batch)
        return self.first_order(batch) + self.head(deep)
