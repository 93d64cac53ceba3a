"""A stack of fully connected layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require, require_one_of
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.linear import linear
from recsys.models.layers.norm import BatchNorm, Dice

Norm = Literal["none", "batch", "layer"]
Activation = Literal["relu", "dice"]


def require_sizes(key: str, sizes: Sequence[int], may_be_empty: bool = False) -> None:
    """Check a setting that lists layer widths."""
    require(all(size >= 1 for size in sizes), key, list(sizes), "each width must be 1 or more")
    require(may_be_empty or len(sizes) > 0, key, list(sizes), "needs a layer, such as [64]")


class MLP(nn.Module):
    """[B, width] -> [B, out_width]: linear, norm, activation and dropout for each of `sizes`."""

    def __init__(
        self,
        width: int,
        sizes: Sequence[int],
        dropout: float = 0.0,
        norm: Norm = "none",
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        require_one_of("norm", norm, get_args(Norm))
        require_one_of("activation", activation, get_args(Activation))
        widths = [width, *sizes]
        self.out_width = widths[-1]
        self.layers = nn.ModuleList(
            _Layer(before, after, dropout, norm, activation, follows_relu=index > 0)
            for index, (before, after) in enumerate(pairwise(widths))
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:
            x = layer(x, batch)
        return x


class _Layer(nn.Module):
    def __init__(
        self,
        before: int,
        after: int,
        dropout: float,
        norm: Norm,
        activation: Activation,
        follows_relu: bool,
    ) -> None:
        super().__init__()
        self.follows_relu = follows_relu and activation == "relu"
        # Batch norm cancels a bias, whose gradient is then rounding noise that Adam would follow.
        self.linear = nn.Linear(before, after, bias=norm != "batch")
        self.batch_norm = BatchNorm(after) if norm == "batch" else None
        self.layer_norm = nn.LayerNorm(after) if norm == "layer" else None
        self.dice = Dice(after) if activation == "dice" else None
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        plain = self.batch_norm is None and self.layer_norm is None and self.dice is None
        x = linear(x, self.linear, relu=plain, follows_relu=self.follows_relu)
        if plain:
            return self.dropout(x, batch)
        if self.batch_norm is not None:
            x = self.batch_norm(x, batch)
        if self.layer_norm is not None:
            x = self.layer_norm(x)
        x = torch.relu_(x) if self.dice is None else self.dice(x, batch)
        return self.dropout(x, batch)
