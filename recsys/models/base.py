"""What every model is given, and what it must be."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import UserError, require
from recsys.features import Features
from recsys.seeding import derive_key


def _default_width(table: str, default: int) -> int:
    return default


@dataclass(frozen=True)
class Inputs:
    """The first argument of every model."""

    features: Features
    embedding_dim: int = 16
    """The width of a table that has none of its own."""
    dim_of: Callable[[str, int], int] = _default_width
    """A table's width, given its name and the default."""
    widths_given: dict[str, int] = field(default_factory=dict, init=False, compare=False)
    """The answers of `width` so far, which are stored with the model."""

    def width(self, table: str) -> int:
        """The width that the user chose for a table."""
        width = self.dim_of(table, self.embedding_dim)
        require(width >= 1, f"tables.{table}.dim", width, "must be 1 or more")
        self.widths_given[table] = width
        return width


class Model(nn.Module):
    """A model for one device, whose tables are TorchRec's plain collections on `meta`.

    A subclass takes `inputs` and then its settings, each a number, string, boolean or list of
    those. It calls each collection once in `forward`, so that a table is updated once a step.
    """

    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Model":
        # Remembered so that an export can rebuild the model without a config.
        model = super().__new__(cls)
        object.__setattr__(model, "_given", (args, kwargs))
        return model

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs

    def forward(self, batch: Batch) -> Tensor:
        """[B, tasks]: a logit for a binary task, the standardised label for a regression."""
        raise NotImplementedError

    def warnings(self) -> list[str]:
        """What a user should know before training this model on these features."""
        return []


def build_model(factory: Callable[[Inputs], Model], inputs: Inputs, seed: int) -> Model:
    """Make a model whose dense weights are a function of `seed`, and so equal on all ranks."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_key(seed, "dense"))
        model = factory(inputs)
    if not isinstance(model, Model):
        raise UserError(
            f"model: {type(model).__qualname__} must be a subclass of recsys.models.Model."
        )
    return model
