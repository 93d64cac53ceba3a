"""An ensemble of small networks, trained as one model."""

from collections.abc import Sequence
from itertools import groupby
from typing import get_args

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require, require_one_of
from recsys.features import Task
from recsys.models.base import Inputs, Model
from recsys.models.final_net import Norm, ProductLayer, distance
from recsys.models.layers.head import Head, require_tasks
from recsys.models.layers.mlp import MLP, require_sizes
from recsys.models.layers.piecewise import PiecewiseLinear
from recsys.models.layers.tables import Embeddings, join

_CURVES = 4
"""Of each number, for each member."""


class MLPEnsemble(Model):
    """The mean of several networks, each one of FinalNet's layers under an MLP.

    Each member has its own columns of the tables and its own piecewise-linear embeddings of the
    numbers, and learns as if it were alone. The dense weights grow linearly with the features.

    Args:
        members: How many. They all read the whole of a table whose width is no multiple of this.
        hidden: Widths of each member's layers. The first is even.
        dropout: The share of the first layer's units dropped in training.
        norm: Normalisation in the first layer.
        number_scale: A factor on the numbers, which would drown tables that a penalty keeps small.
    """

    def __init__(
        self,
        inputs: Inputs,
        members: int = 2,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.1,
        norm: Norm = "none",
        number_scale: float = 1.0,
    ) -> None:
        super().__init__(inputs)
        require(1 <= members <= 64, "members", members, "must be from 1 to 64")
        require_sizes("hidden", hidden)
        require(hidden[0] % 2 == 0, "hidden", list(hidden), "needs an even first width")
        require_one_of("norm", norm, get_args(Norm))
        require(0 < number_scale < 1e6, "number_scale", number_scale, "must be above 0")
        tasks, numbers = require_tasks(inputs.features), len(inputs.features.numbers)
        self.number_scale = number_scale
        self.embeddings = Embeddings(inputs)
        self.runs = [(len(list(run)), width) for width, run in groupby(self.embeddings.widths)]
        self.curves = PiecewiseLinear(numbers, _CURVES * members) if numbers else None
        width = sum(it if it % members else it // members for it in self.embeddings.widths)
        width += numbers * (1 + _CURVES)
        self.members = nn.ModuleList(
            _Member(width, hidden, dropout, norm, tasks) for _ in range(members)
        )

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        pooled, count = self.embeddings(batch), len(self.members)
        parts = pooled.split([n * width for n, width in self.runs], dim=1) if self.runs else ()
        fields = [part.unflatten(1, run) for part, run in zip(parts, self.runs, strict=True)]
        if self.curves is not None:
            fields.append(self.curves(batch.numbers) * self.number_scale)
        shares = [[it] * count if it.shape[2] % count else it.chunk(count, 2) for it in fields]
        numbers = batch.numbers * self.number_scale
        outputs = torch.stack(
            [
                member(join(*(it.flatten(1) for it in own), numbers), batch)
                for member, *own in zip(self.members, *shares, strict=True)
            ]
        )
        if not self.training or count == 1:
            return outputs.mean(0)
        # The mean's loss and the mean distance from it add up to the members' mean loss. Each
        # member then gets that of their sum, so that no rate or penalty depends on their number.
        outputs = outputs.detach() + count * (outputs - outputs.detach())
        mean, tasks = outputs.mean(0), self.inputs.features.tasks
        spread = distance(outputs.flatten(0, 1), mean.detach().repeat(count, 1), tasks)
        return mean, spread.view(outputs.shape).mean(0)


class _Member(nn.Module):
    """[B, width] -> [B, tasks]."""

    def __init__(
        self, width: int, hidden: Sequence[int], dropout: float, norm: Norm, tasks: tuple[Task, ...]
    ) -> None:
        super().__init__()
        self.first = ProductLayer(width, hidden[0], dropout, norm)
        self.rest = MLP(hidden[0], hidden[1:])
        self.head = Head(hidden[-1], tasks)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.head(self.rest(self.first(x, batch), batch))
