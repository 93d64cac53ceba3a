"""What a user might write for the `custom` options."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from recsys import models, optim
from recsys.models import layers


@dataclass(frozen=True)
class Momentum(optim.Rule):
    states: ClassVar = {"velocity": "full"}
    elementwise: ClassVar = True

    def update(self, w, g, state, lr, step):
        w -= lr * state["velocity"].mul_(0.9).add_(g)


@dataclass(frozen=True)
class Shrinking(optim.EnsembleRowwiseAdagrad):
    """Its events are not the ensemble's, so only a checkpoint can say how its rows catch up."""

    def event(self, step):
        return 0.7 * super().event(step)


class Ranker(models.Model):
    def __init__(self, inputs, hidden=4):
        super().__init__(inputs)
        self.embeddings = layers.Embeddings(inputs)
        width = self.embeddings.width + len(inputs.features.numbers)
        self.mlp = layers.MLP(width, [hidden], dropout=0.1, norm="batch")
        self.to_scores = layers.Head(hidden, inputs.features.tasks)

    def forward(self, batch):
        x = torch.cat([self.embeddings(batch), batch.numbers], dim=1)
        return self.to_scores(self.mlp(x, batch))


class Factorization(models.RetrievalModel):
    """It has no dense weight at all."""

    def __init__(self, inputs):
        super().__init__(inputs, top_k=[3])
        ids = {feature.name: feature for feature in inputs.features.ids}
        self.users = layers.Embeddings(inputs, [ids[inputs.features.user]])
        self.items = layers.Embeddings(inputs, [ids[inputs.features.item]])

    def forward(self, batch):
        return torch.stack([self.users(batch), self.items(batch)], dim=1)


class Pinball(torch.nn.Module):
    def __init__(self, quantile):
        super().__init__()
        self.quantile = quantile

    def forward(self, outputs, labels):
        return torch.maximum(
            self.quantile * (labels - outputs), (self.quantile - 1) * (labels - outputs)
        )
