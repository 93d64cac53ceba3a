"""The retrievers that count or solve, as models that a run measures, exports and serves."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.durations import seconds_of
from recsys.errors import require
from recsys.models.base import Inputs, RetrievalModel
from recsys.models.layers.tables import Embeddings


class CountingModel(RetrievalModel):
    """It takes no step, and names a retriever of `recsys.recommender`, which gives its scores.

    Checkpoints and exports are built around tables and a graph, so it has the least of each.
    """

    takes_steps = False
    retriever: ClassVar[str]

    def __init__(self, inputs: Inputs, top_k: Sequence[int], **settings: float | None) -> None:
        super().__init__(inputs, top_k)
        self.fixed = {key: it for key, it in settings.items() if it is not None}
        """The settings that validation doesn't choose."""
        for key in self.fixed.keys() & {"decay", "backward", "recency", "user_power", "item_power"}:
            require(0 <= self.fixed[key] <= 1, key, self.fixed[key], "must be from 0 to 1")
        own = [it for it in inputs.features.ids if it.name == inputs.features.item]
        self.items, self.zero = (
            Embeddings(Inputs(inputs.features, 1), own),
            nn.Parameter(torch.zeros(1)),
        )

    def forward(self, batch: Batch) -> Tensor:
        return torch.stack([self.items(batch) * self.zero] * 2, dim=1)

    def unread_features(self) -> list[str]:
        features = self.inputs.features
        return [it for it in features.names if it not in (features.user, features.item)]


class Trending(CountingModel):
    """The items with the most events of late, the same for every user. It follows live events.

    Args:
        half_life: When an event counts half, such as `6h` or `inf`. Unset: the best on validation.
        top_k: The k of each recall@k and NDCG@k. Settings are chosen by the first NDCG.
    """

    retriever = "trending"

    def __init__(
        self, inputs: Inputs, half_life: float | str | None = None, top_k: Sequence[int] = (10,)
    ) -> None:
        seconds = None if half_life is None else seconds_of("half_life", half_life)
        require(seconds != 0, "half_life", half_life, "must be above 0")
        super().__init__(inputs, top_k, half_life=seconds)


class Covisitation(CountingModel):
    """What other users had near the user's last items. It follows live events.

    Each setting that is unset is the best on validation.

    Args:
        window: How many events apart two items of one user may be.
        decay: A pair's weight falls by this factor with each event between its items.
        backward: The weight of an item that came before the user's own, and not after it.
        recency: Each of the user's items weighs this much of the one after it.
        top_k: The k of each recall@k and NDCG@k. Settings are chosen by the first NDCG.
    """

    retriever = "covisitation"

    def __init__(
        self,
        inputs: Inputs,
        window: int | None = None,
        decay: float | None = None,
        backward: float | None = None,
        recency: float | None = None,
        top_k: Sequence[int] = (10,),
    ) -> None:
        require(window is None or 1 <= window <= 1000, "window", window, "must be from 1 to 1,000")
        super().__init__(
            inputs, top_k, window=window, decay=decay, backward=backward, recency=recency
        )


class EASE(CountingModel):
    """A linear map from a user's items to all items, solved in closed form.

    Steck, "Embarrassingly Shallow Autoencoders for Sparse Data" (2019), normalised by the counts
    of users and items. Each setting that is unset is the best on validation.

    Args:
        l2: The penalty on all weights.
        dropout: A further penalty, in proportion to each item's count.
        user_power: A user's events weigh one over their number to this power.
        item_power: How far popular items are held back.
        recency: Each of the user's items weighs this much of the one after it.
        most_items: Only so many of the commonest items are read and scored; unset, 12,000.
            Solving takes four bytes times its square.
        top_k: The k of each recall@k and NDCG@k. Settings are chosen by the first NDCG.
    """

    retriever = "ease"

    def __init__(
        self,
        inputs: Inputs,
        l2: float | None = None,
        dropout: float | None = None,
        user_power: float | None = None,
        item_power: float | None = None,
        recency: float | None = None,
        most_items: int | None = None,
        top_k: Sequence[int] = (10,),
    ) -> None:
        require(l2 is None or 0.01 <= l2 <= 1e9, "l2", l2, "must be from 0.01 to 1e9")
        require(dropout is None or 0 <= dropout < 1, "dropout", dropout, "must be in [0, 1)")
        usable = most_items is None or 1 <= most_items <= 45_000
        require(usable, "most_items", most_items, "must be from 1 to 45,000")
        powers = {"user_power": user_power, "item_power": item_power}
        super().__init__(
            inputs, top_k, l2=l2, dropout=dropout, recency=recency, most_items=most_items, **powers
        )
