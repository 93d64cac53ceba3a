"""What every model is given, and what it must be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from recsys import distributed
from recsys.batch import Batch, SoftmaxTargets
from recsys.errors import UserError, require
from recsys.features import Features
from recsys.models.outputs import to_scores
from recsys.seeding import derive_key

Negatives = int | Literal["all"]
_MOST_NEGATIVES = 2**24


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

    trained_on: ClassVar[Literal["labels", "interactions"]] = "labels"
    """What the loss and the metrics compare the model's outputs with."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]
    _looked_up: Sequence[str] = ()
    """Its tables' features, noted before sharding or an export swaps the collections."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Model":
        # Remembered so that an export can rebuild the model without a config.
        model = super().__new__(cls)
        object.__setattr__(model, "_given", (args, kwargs))
        return model

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """[B, tasks]: a logit for a binary task, the standardised label for a regression.

        In training it may return a second [B, tasks] beside that, which is added to the losses.
        """
        raise NotImplementedError

    def score_columns(self) -> list[str]:
        """The name of each of a row's scores."""
        tasks = self.inputs.features.tasks
        return ["score"] if len(tasks) == 1 else [f"score_{task.name}" for task in tasks]

    def scores_from_outputs(self, outputs: Tensor) -> Tensor:
        """What `forward` returned as float64 [B, score columns], as users get it."""
        return to_scores(outputs, self.inputs.features.tasks)

    def unread_features(self) -> list[str]:
        """Id features and numbers that can't change its outputs, so that requests may omit them."""
        return []

    def warnings(self) -> list[str]:
        """What a user should know before training this model on these features."""
        return []


class RetrievalModel(Model):
    """A model that gives a user and an item a vector each. Their dot product is the score.

    It learns to pick a user's item out of all items, and can recommend. A user's vector must not
    depend on the item, nor an item's on the user: each is also computed without the other.
    """

    trained_on = "interactions"
    reads_sequence: ClassVar[bool] = False
    takes_steps: ClassVar[bool] = True
    reads_context = False
    """Whether a sequence model's training batches must have the row of each target."""

    def __init__(
        self, inputs: Inputs, top_k: Sequence[int] = (20,), negatives: Negatives = 0
    ) -> None:
        """`top_k` holds the k of each recall@k and NDCG@k.

        Each step draws `negatives` items, which its examples choose among beside their own.
        """
        super().__init__(inputs)
        if inputs.features.user is None or inputs.features.item is None:
            raise UserError(
                "A retrieval model, such as model=two_tower, must know the user's and the item's "
                "column. Set data.user and data.item."
            )
        require(min(top_k, default=0) >= 1, "top_k", list(top_k), "needs values of 1 or more")
        usable = negatives == "all" or 0 <= negatives <= _MOST_NEGATIVES
        require(usable, "negatives", negatives, f"must be from 0 to {_MOST_NEGATIVES:,}, or all")
        self.top_k, self.negatives = list(top_k), negatives

    @property
    def draws_candidates(self) -> bool:
        """Whether it trains on batches with `choices`."""
        return self.reads_sequence or self.negatives != 0

    def forward(self, batch: Batch) -> Tensor:
        """[B, 2, width]: each row's user vector and item vector."""
        raise NotImplementedError

    def choosing(self, outputs: Any, choices: SoftmaxTargets) -> tuple[Tensor, Tensor]:
        """The vectors of this rank's examples, and of the global batch's items. All ranks call."""
        users, items = distributed.gather_rows(outputs).unbind(1)
        return users[choices.first_row :][: len(choices.targets)], items

    def read_by_towers(self) -> dict[str, str | None]:
        """Each feature that the model reads, with its tower, `user` or `item`, where that is known.

        By default, the id features of its tables. A model that reads numbers should add them.
        """
        return dict.fromkeys(self._looked_up)

    def ranking_warning(self, latest_values: bool = True) -> str | None:
        """Names the features that are empty when a user or an item is described by itself.

        `latest_values` says whether the encoder holds any of the log's columns.
        """
        features = self.inputs.features
        known = {feature.name: feature.describes for feature in features.ids}
        known |= {features.numbers[column]: "user" for column in features.user_numbers}
        known |= {features.numbers[column]: "item" for column in features.item_numbers}
        histories = {feature.name for feature in features.ids if feature.history_of}
        empty = []
        for name, tower in self.read_by_towers().items():
            described = known.get(name)
            if (tower not in (None, described)) if described else not latest_values:
                why = "a history column" if name in histories else tower and f"model.{tower}_side"
                empty.append(f"{name} ({why})" if why else name)
        if not empty:
            return None
        reason = (
            "A user is described without the item's columns, and an item without the user's."
            if latest_values
            else "This run stores no values of the log's columns; a new run does."
        )
        return (
            f"Recall, NDCG and `recsys recommend` leave {', '.join(empty)} empty, though training "
            f"and `recsys predict` read them from each row, so their scores differ. {reason}"
        )

    def score_columns(self) -> list[str]:
        return ["score"]

    def scores_from_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.double().prod(dim=1).sum(dim=1, keepdim=True)


def build_model(factory: Callable[[Inputs], Model], inputs: Inputs, seed: int) -> Model:
    """Make a model whose dense weights are a function of `seed`, and so equal on all ranks."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_key(seed, "dense"))
        model = factory(inputs)
    if not isinstance(model, Model):
        raise UserError(
            f"model: {type(model).__qualname__} must be a subclass of recsys.models.Model."
        )
    configs = []
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection):
            configs += module.embedding_bag_configs()
        elif isinstance(module, EmbeddingCollection):
            configs += module.embedding_configs()
    model._looked_up = [name for config in configs for name in config.feature_names]
    return model
