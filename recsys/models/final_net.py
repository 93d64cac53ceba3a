"""FinalNet."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.batch import Batch
from recsys.errors import require, require_one_of
from recsys.features import Task
from recsys.models.base import Inputs, Model
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.head import Head, require_tasks
from recsys.models.layers.linear import Linear
from recsys.models.layers.mlp import require_sizes
from recsys.models.layers.norm import BatchNorm
from recsys.models.layers.products import activated_products
from recsys.models.layers.tables import Embeddings, Fields, join

Norm = Literal["none", "batch"]


class FinalNet(Model):
    """One or two blocks of layers that multiply one half of their units by the other.

    Zhu et al., "FINAL: Factorized Interaction Layer for CTR Prediction" (2023). Two blocks give the
    mean of their outputs, and each also learns to predict that mean.

    Args:
        first: Widths of the first block, each even.
        second: Widths of the second block; with none, there is one block.
        gate: Whether the first block also reads each field times a learned mix of all fields.
        dropout: The share of the blocks' units dropped in training.
        norm: Normalisation in each layer.
    """

    def __init__(
        self,
        inputs: Inputs,
        first: Sequence[int] = (128, 128),
        second: Sequence[int] = (128,),
        gate: bool = True,
        dropout: float = 0.0,
        norm: Norm = "batch",
    ) -> None:
        super().__init__(inputs)
        for key, sizes in (("first", first), ("second", second)):
            require_sizes(key, sizes, may_be_empty=key == "second")
            require(all(size % 2 == 0 for size in sizes), key, list(sizes), "needs even widths")
        require_one_of("norm", norm, get_args(Norm))
        tasks, numbers = require_tasks(inputs.features), len(inputs.features.numbers)
        self.embeddings = Embeddings(inputs)
        self.fields = Fields(self.embeddings.widths, inputs.embedding_dim)
        count, width = self.fields.count + numbers, self.fields.width
        # A number's field is its value times a vector.
        self.units = nn.Parameter(torch.randn(numbers, width) * 0.05) if numbers else None
        self.gate = _FieldGate(count) if gate else None
        self.first = _ProductBlock(count * width * (1 + gate), first, dropout, norm, tasks)
        self.second = _ProductBlock(count * width, second, dropout, norm, tasks) if second else None

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        fields = self.fields(self.embeddings(batch))  # [B, fields, width]
        if self.units is not None:
            fields = join(fields, batch.numbers.unsqueeze(2) * self.units)
        one = self.first((fields if self.gate is None else self.gate(fields)).flatten(1), batch)
        if self.second is None:
            return one
        two = self.second(fields.flatten(1), batch)
        mean = (one + two) / 2
        if not self.training:
            return mean
        tasks, teacher = self.inputs.features.tasks, mean.detach()
        return mean, distance(one, teacher, tasks) + distance(two, teacher, tasks)


def distance(outputs: Tensor, teacher: Tensor, tasks: Sequence[Task]) -> Tensor:
    """[B, tasks]: each task's loss with the teacher as its label, less the teacher's own."""
    columns = []
    for task, ours, its in zip(tasks, outputs.float().T, teacher.float().T, strict=True):
        if task.kind == "binary":
            loss, least = (
                binary_cross_entropy_with_logits(logits, its.sigmoid(), reduction="none")
                for logits in (ours, its)
            )
            columns.append(loss - least)
        else:
            columns.append((ours - its).square())
    return torch.stack(columns, dim=1)


class _FieldGate(nn.Module):
    """[B, fields, width] -> [B, 2 * fields, width]. At first it only repeats the fields."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, count))
        self.bias = nn.Parameter(torch.ones(count, 1))

    def forward(self, fields: Tensor) -> Tensor:
        mixed = torch.einsum("gf,bfw->bgw", self.weight, fields) + self.bias
        return torch.cat([fields, fields * mixed], dim=1)


class _ProductBlock(nn.Module):
    """[B, width] -> [B, tasks]."""

    def __init__(
        self, width: int, sizes: Sequence[int], dropout: float, norm: Norm, tasks: tuple[Task, ...]
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            ProductLayer(before, after, dropout, norm)
            for before, after in pairwise([width, *sizes])
        )
        self.head = Head(sizes[-1], tasks)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:
            x = layer(x, batch)
        return self.head(x)


class ProductLayer(nn.Module):
    """One layer of a FinalNet block, which multiplies two halves of a linear map."""

    def __init__(self, before: int, after: int, dropout: float, norm: Norm) -> None:
        super().__init__()
        self.linear = Linear(before, after)
        self.norm = BatchNorm(after) if norm == "batch" else None
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return activated_products(self.linear(x), self.norm, self.dropout, batch)
