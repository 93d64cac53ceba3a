"""DLRM."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.kernels.dot_interaction import FusedDot
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import Head, require_tasks
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.tables import Embeddings, Fields, join


class DLRM(Model):
    """Dot products of all pairs of features, under an MLP.

    Naumov et al., "Deep Learning Recommendation Model for Personalization and Recommendation
    Systems" (2019). With no numbers there is no bottom MLP, and the ids' vectors take its place
    beside the products: otherwise two features would reach the top MLP as a single value.

    Args:
        bottom: Widths of the MLP over the numbers. A layer as wide as the tables ends it.
        top: Widths of the MLP over the interaction.
        dropout: The share of the top MLP's units dropped in training.
        norm: Normalisation in each hidden layer.
    """

    def __init__(
        self,
        inputs: Inputs,
        bottom: Sequence[int] = (64,),
        top: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__(inputs)
        require_sizes("bottom", bottom, may_be_empty=True)
        require_sizes("top", top)
        self.embeddings = Embeddings(inputs)
        self.fields = Fields(self.embeddings.widths, inputs.embedding_dim)
        numbers, width = len(inputs.features.numbers), self.fields.width
        sizes = bottom if bottom and bottom[-1] == width else [*bottom, width]
        self.bottom = MLP(numbers, sizes, norm=norm) if numbers else None
        self.interaction = DotInteraction(self.fields.count, width, has_dense=numbers > 0)
        joined = self.interaction.out_width + (0 if numbers else self.embeddings.width)
        self.top = MLP(joined, top, dropout, norm)
        self.head = Head(self.top.out_width, require_tasks(inputs.features))

    def forward(self, batch: Batch) -> Tensor:
        if self.bottom is None:
            pooled = self.embeddings(batch)
            x = join(pooled, self.interaction(None, self.fields(pooled)))
        else:
            vectors = self.embeddings.start(batch)
            dense = self.bottom(batch.numbers, batch)
            x = self.interaction(dense, self.fields(vectors()))
        return self.head(self.top(x, batch))


class DotInteraction(nn.Module):
    """The bottom MLP's output, then the dot product of each pair among it and the fields.

    ([B, width] or None, [B, fields, width]) -> [B, out_width].
    """

    pairs: Tensor

    def __init__(self, fields: int, width: int, has_dense: bool) -> None:
        super().__init__()
        count = fields + has_dense
        rows, columns = torch.tril_indices(count, count, offset=-1)
        self.register_buffer("pairs", rows * count + columns, persistent=False)
        self.out_width = len(self.pairs) + width * has_dense

    def forward(self, dense: Tensor | None, fields: Tensor) -> Tensor:
        if dense is not None and FusedDot.suits(dense, fields):
            return FusedDot.apply(dense.float(), fields)  # Autocast gives `dense` in bf16.
        vectors = fields if dense is None else join(dense.unsqueeze(1), fields)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        products = products.gather(1, self.pairs.expand(products.shape[0], -1))
        return products if dense is None else join(dense, products)
