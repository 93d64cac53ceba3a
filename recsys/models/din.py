"""DIN."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from recsys.batch import Batch
from recsys.errors import UserError
from recsys.models.base import Inputs, Model
from recsys.models.layers.head import Head, require_tasks
from recsys.models.layers.indexing import take_rows
from recsys.models.layers.linear import Linear
from recsys.models.layers.mlp import MLP, Activation, Norm, require_sizes
from recsys.models.layers.sequences import Entries, Sequences
from recsys.models.layers.tables import Embeddings, join


class DIN(Model):
    """Pools each history with weights that depend on the candidate, under an MLP.

    Zhou et al., "Deep Interest Network for Click-Through Rate Prediction" (2018). As there, the
    weights are not normalised, so the sum keeps the strength of an interest.

    Args:
        attention: Widths of the MLP that weighs one entry of a history against the candidate.
        hidden: Widths of the top MLP.
        activation: Of the top MLP; `dice` is the paper's.
        dropout: The share of the top MLP's units dropped in training.
        norm: Normalisation in each layer of the top MLP.
    """

    def __init__(
        self,
        inputs: Inputs,
        attention: Sequence[int] = (36,),
        hidden: Sequence[int] = (128, 64),
        activation: Activation = "dice",
        dropout: float = 0.0,
        norm: Norm = "none",
    ) -> None:
        super().__init__(inputs)
        require_sizes("attention", attention)
        require_sizes("hidden", hidden)
        features = inputs.features
        self.histories = {f.name: f.history_of for f in features.ids if f.history_of is not None}
        if not self.histories:
            raise UserError(
                "model=din attends over a history, and the data has none. Add a feature of type "
                "history under data.features, or use model=dcn_v2."
            )
        tables = {feature.table for feature in features.ids if feature.name in self.histories}
        self.sequences = Sequences(inputs, tables)
        self.embeddings = Embeddings(inputs, [f for f in features.ids if f.table not in tables])
        widths = self.sequences.widths
        self.attentions = nn.ModuleList(_unit(widths[name], attention) for name in self.histories)
        width = self.embeddings.width + sum(widths.values()) + len(features.numbers)
        self.top = MLP(width, hidden, dropout, norm, activation)
        self.head = Head(self.top.out_width, require_tasks(features))

    def forward(self, batch: Batch) -> Tensor:
        pooled = self._for_serving(batch) if hasattr(batch.ids, "part") else self._pooled(batch)
        x = join(self.embeddings(batch), *pooled.values(), batch.numbers)
        return self.head(self.top(x, batch))

    def _pooled(self, batch: Batch) -> dict[str, Tensor]:
        sequences = self.sequences(batch)
        pooled = {name: s.pool() for name, s in sequences.items() if name not in self.histories}
        for (name, of), unit in zip(self.histories.items(), self.attentions, strict=True):
            history = sequences[name]
            pooled[name] = history.weighted_sum(_weights(unit, history, pooled[of]))
        return pooled

    def _for_serving(self, batch: Batch) -> dict[str, Tensor]:
        """`_pooled` in an export's graph, which is given a history once if all rows share it."""
        ids: Any = batch.ids
        own, shared = (self.sequences(replace(batch, ids=ids.part(it))) for it in ("own", "shared"))
        pooled = {name: ids.pooled(name) for name in own if name not in self.histories}
        for (name, of), unit in zip(self.histories.items(), self.attentions, strict=True):
            total = own[name].weighted_sum(_weights_for_serving(unit, own[name], pooled[of]))
            pooled[name] = total + _shared_sum(unit, shared[name].vectors, pooled[of])
        return pooled


def _weights(unit: nn.Module, history: Entries, candidates: Tensor) -> Tensor:
    """[entries, 1], with no padding."""
    past, candidate = history.vectors, take_rows(candidates, history.rows)
    return unit(torch.cat([past, candidate, past - candidate, past * candidate], dim=1))


def _weights_for_serving(unit: Any, history: Entries, candidates: Tensor) -> Tensor:
    """`_weights` multiplied out, for half the passes over the entries."""
    first, *middle, slopes, last = unit
    of_past, of_candidate, of_gap, of_product = first.weight.chunk(4, dim=1)
    past, candidate = history.vectors, take_rows(candidates, history.rows)
    x = take_rows(linear(candidates, of_candidate - of_gap, first.bias), history.rows)
    x = x.addmm(past, (of_past + of_gap).T).addmm(past * candidate, of_product.T)
    for layer in middle:
        x = layer(x)
    leak = last.weight * slopes.weight
    return linear(x.relu(), last.weight - leak, last.bias) + linear(x, leak)


def _shared_sum(unit: Any, past: Tensor, candidates: Tensor) -> Tensor:
    """[B, width]: the weighted sum of one history of [L, width], for each candidate.

    Given the history, the first layer is affine in the candidate: one matrix product for all.
    """
    first, *middle, slopes, last = unit
    of_past, of_candidate, of_gap, of_product = first.weight.chunk(4, dim=1)
    factors = of_product.T[..., None] * past.T[:, None] + (of_candidate - of_gap).T[..., None]
    offsets = torch.addmm(first.bias[:, None], of_past + of_gap, past.T)
    affine = torch.cat([factors, offsets[None]])  # [width + 1, units, L]
    inputs = pad(candidates, (0, 1), value=1.0)
    x = linear(affine.flatten(1).T, inputs)  # [units * L, B]
    units, shape = len(first.bias), (past.shape[0], candidates.shape[0])
    if middle:
        weights = unit[1:](x.view(units, shape[0] * shape[1]).T).view(shape)
    else:
        # What leaks through the PReLU is affine too, so only the ReLU's share passes over `x`.
        leak = last.weight * slopes.weight
        weights = ((last.weight - leak) @ x.relu().view(units, shape[0] * shape[1])).view(shape)
        weights = weights + linear((leak.T * affine).sum(1).T, inputs, last.bias)
    return weights.T @ past


def _unit(width: int, sizes: Sequence[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise([4 * width, *sizes]):
        layers += [Linear(before, after), nn.PReLU(after)]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 1))
