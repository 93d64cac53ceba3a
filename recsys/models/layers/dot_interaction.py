"""DLRM's interaction."""

import torch
from torch import Tensor, nn

from recsys.kernels.dot_interaction import FusedDot
from recsys.models.layers.tables import join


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
