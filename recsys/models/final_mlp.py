"""FinalMLP."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require, require_one_of
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import Head, only_task
from recsys.models.layers.linear import Linear
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.tables import Embeddings, columns_of, join


class FinalMLP(Model):
    """Two MLPs, each behind its own gate on the inputs, joined by a bilinear form in heads.

    Mao et al., "FinalMLP: An Enhanced Two-Stream MLP Model for CTR Prediction" (2023).

    Args:
        first: Widths of the first stream.
        second: Widths of the second stream.
        heads: LocalShards into which the bilinear form cuts both streams' outputs.
        gate: Widths of each gate's MLP.
        first_context: Features that the first gate reads; with none, a learned vector.
        second_context: The same for the second gate.
        dropout: The share of the streams' units dropped in training.
        norm: Normalisation in each of the streams' layers.
    """

    def __init__(
        self,
        inputs: Inputs,
        first: Sequence[int] = (128, 64),
        second: Sequence[int] = (64,),
        heads: int = 4,
        gate: Sequence[int] = (32,),
        first_context: Sequence[str] = (),
        second_context: Sequence[str] = (),
        dropout: float = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__(inputs)
        require_sizes("first", first)
        require_sizes("second", second)
        require_sizes("gate", gate, may_be_empty=True)
        divides = heads >= 1 and first[-1] % heads == 0 and second[-1] % heads == 0
        require(divides, "heads", heads, f"must divide both {first[-1]} and {second[-1]}")
        self.embeddings = Embeddings(inputs)
        columns = columns_of(self.embeddings, inputs.features.numbers)
        width = self.embeddings.width + len(inputs.features.numbers)
        self.gates = nn.ModuleList()
        for key, given in (("first_context", first_context), ("second_context", second_context)):
            names = list(given)
            for name in names:
                require_one_of(key, name, columns)
            context = [column for name in names for column in columns[name]]
            self.gates.append(_Gate(context, inputs.embedding_dim, gate, width))
        self.streams = nn.ModuleList(MLP(width, sizes, dropout, norm) for sizes in (first, second))
        self.head = Head(first[-1] + second[-1], (only_task(inputs.features, "final_mlp"),))
        self.bilinear = nn.Parameter(torch.zeros(heads, first[-1] // heads, second[-1] // heads))

    def forward(self, batch: Batch) -> Tensor:
        x = join(self.embeddings(batch), batch.numbers)
        one, two = (
            stream(x * gate(x, batch), batch)
            for gate, stream in zip(self.gates, self.streams, strict=True)
        )
        heads = (len(self.bilinear), -1)
        left = torch.einsum("bhi,hij->bhj", one.unflatten(1, heads), self.bilinear).flatten(1)
        return self.head(join(one, two)) + (left * two).sum(1, keepdim=True)


class _Gate(nn.Module):
    """[B, width] -> a factor in (0, 2) for each column, from the columns in `context`."""

    context: Tensor

    def __init__(self, context: list[int], free: int, sizes: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("context", torch.tensor(context, dtype=torch.int64), persistent=False)
        self.learned = None if context else nn.Parameter(torch.zeros(1, free))
        self.hidden = MLP(len(context) or free, sizes)
        self.output = Linear(self.hidden.out_width, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        context = x.index_select(1, self.context) if self.learned is None else self.learned
        return 2 * torch.sigmoid(self.output(self.hidden(context, batch)))
