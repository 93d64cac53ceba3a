"""MMoE."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import Head, require_tasks
from recsys.models.layers.linear import Linear
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.tables import Embeddings, join


class MMoE(Model):
    """Shared experts, which each task mixes through its own softmax gate for its own tower.

    Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate
    Mixture-of-Experts" (2018).

    Args:
        experts: How many.
        expert: Widths of each expert's MLP.
        tower: Widths of each task's MLP.
        dropout: The share of hidden units dropped in training.
        norm: Normalisation in each hidden layer.
    """

    def __init__(
        self,
        inputs: Inputs,
        experts: int = 4,
        expert: Sequence[int] = (64,),
        tower: Sequence[int] = (32,),
        dropout: float = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__(inputs)
        require(experts >= 1, "experts", experts, "must be 1 or more")
        require_sizes("expert", expert)
        require_sizes("tower", tower, may_be_empty=True)
        tasks = require_tasks(inputs.features)
        self.embeddings = Embeddings(inputs)
        width = self.embeddings.width + len(inputs.features.numbers)
        self.experts = nn.ModuleList(MLP(width, expert, dropout, norm) for _ in range(experts))
        self.gates = Linear(width, len(tasks) * experts, bias=False)
        self.towers = nn.ModuleList(MLP(expert[-1], tower, dropout, norm) for _ in tasks)
        self.heads = nn.ModuleList(Head([*expert, *tower][-1], (task,)) for task in tasks)

    def forward(self, batch: Batch) -> Tensor:
        x = join(self.embeddings(batch), batch.numbers)
        experts = torch.stack([expert(x, batch) for expert in self.experts], dim=1)
        shares = self.gates(x).unflatten(1, (len(self.towers), -1)).softmax(dim=2)
        mixed = torch.bmm(shares, experts).unbind(1)  # tasks x [B, expert width]
        by_task = zip(mixed, self.towers, self.heads, strict=True)
        return join(*(head(tower(mix, batch)) for mix, tower, head in by_task))
