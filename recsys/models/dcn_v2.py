"""DCN-V2."""

from collections.abc import Sequence
from typing import Literal, get_args

from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require, require_one_of
from recsys.models.base import Inputs, Model
from recsys.models.layers.cross import crossed
from recsys.models.layers.head import Head, require_tasks
from recsys.models.layers.linear import Linear
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.tables import Embeddings, join

Structure = Literal["parallel", "stacked"]


class DCNv2(Model):
    """Cross layers, `x = x0 * (W x + b) + x`, beside or under an MLP.

    Wang et al., "DCN V2: Improved Deep & Cross Network and Practical Lessons for Web-scale
    Learning to Rank Systems" (2021).

    Args:
        cross_layers: How many; n of them reach interactions of order n + 1.
        rank: The rank of each W, or null for full matrices.
        structure: Whether the MLP reads the inputs (`parallel`) or the last cross layer.
        hidden: Widths of the MLP.
        bottom: Widths of an MLP that the numbers pass through first, as in MLPerf's DLRM-DCNv2.
        dropout: The share of the MLP's units dropped in training.
        norm: Normalisation in each hidden layer.
    """

    def __init__(
        self,
        inputs: Inputs,
        cross_layers: int = 2,
        rank: int | None = None,
        structure: Structure = "parallel",
        hidden: Sequence[int] = (128, 64),
        bottom: Sequence[int] = (),
        dropout: float = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__(inputs)
        require(cross_layers >= 1, "cross_layers", cross_layers, "must be 1 or more")
        require(rank is None or rank >= 1, "rank", rank, "must be 1 or more, or null for full rank")
        require_one_of("structure", structure, get_args(Structure))
        require_sizes("hidden", hidden)
        require_sizes("bottom", bottom, may_be_empty=True)
        numbers = len(inputs.features.numbers)
        require(numbers > 0 or not bottom, "bottom", list(bottom), "the data has no numbers")
        self.parallel = structure == "parallel"
        self.embeddings = Embeddings(inputs)
        self.bottom = MLP(numbers, bottom, norm=norm)
        width = self.embeddings.width + self.bottom.out_width
        self.crosses = nn.ModuleList(
            Linear(width, width)
            if rank is None
            else nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
            for _ in range(cross_layers)
        )
        self.deep = MLP(width, hidden, dropout, norm)
        joined = self.deep.out_width + width * self.parallel
        self.head = Head(joined, require_tasks(inputs.features))

    def forward(self, batch: Batch) -> Tensor:
        vectors = self.embeddings.start(batch)
        dense = self.bottom(batch.numbers, batch)
        x = x0 = join(vectors(), dense)
        for cross in self.crosses:
            x, x0 = crossed(x0, cross(x), x)
        return self.head(join(x, self.deep(x0, batch)) if self.parallel else self.deep(x, batch))
