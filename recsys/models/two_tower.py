"""The two-tower retrieval model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsys.batch import Batch
from recsys.errors import require, require_one_of
from recsys.models.base import Inputs, Negatives, RetrievalModel
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.linear import Linear
from recsys.models.layers.mlp import MLP, Norm, require_sizes
from recsys.models.layers.norm import with_length
from recsys.models.layers.tables import Embeddings, columns_of, join


class TwoTower(RetrievalModel):
    """A vector for the user and one for the item; their dot product is the score.

    Yi et al., "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item Recommendations"
    (2019). The user's tower reads what describes the user, and histories; the item's tower what
    describes the item. Other features join only when named, since one that tells of the item
    would give the answer away on the user's side.

    Args:
        hidden: Widths of each tower's MLP; with none, a tower is one linear layer.
        output_dim: The width of the two vectors.
        temperature: Scores are cosines divided by it; null keeps plain dot products.
        user_side: More features for the user's tower, such as the hour.
        item_side: More features for the item's tower. Each must be fixed for an item.
        dropout: The share of each tower's inputs and hidden units dropped in training.
        norm: Normalisation in each hidden layer.
        top_k: The k of each recall@k and NDCG@k. Early stopping watches the first recall.
        negatives: Items drawn for each step, beside those of its rows. `all` is the full softmax.
    """

    def __init__(
        self,
        inputs: Inputs,
        hidden: Sequence[int] = (),
        output_dim: int = 64,
        temperature: float | None = 0.1,
        user_side: Sequence[str] = (),
        item_side: Sequence[str] = (),
        dropout: float = 0.0,
        norm: Norm = "none",
        top_k: Sequence[int] = (20,),
        negatives: Negatives = 0,
    ) -> None:
        super().__init__(inputs, top_k, negatives)
        problem = "would count the drawn items, which have no user. Use layer"
        require(norm != "batch" or not self.draws_candidates, "norm", norm, problem)
        require_sizes("hidden", hidden, may_be_empty=True)
        require(norm == "none" or len(hidden) > 0, "norm", norm, "needs layers in model.hidden")
        require(output_dim >= 1, "output_dim", output_dim, "must be 1 or more")
        positive = temperature is None or 0 < temperature < float("inf")
        require(positive, "temperature", temperature, "must be above 0, or null")
        self.temperature = temperature
        self.sides = _sides(inputs, user_side, item_side)
        features = inputs.features
        self.embeddings = Embeddings(inputs, [f for f in features.ids if f.name in self.sides])
        columns = columns_of(self.embeddings, features.numbers)
        self.towers = nn.ModuleList(
            _Tower(
                [c for name, its in self.sides.items() if its == side for c in columns[name]],
                *(hidden, output_dim, dropout, norm),
            )
            for side in ("user", "item")
        )

    def forward(self, batch: Batch) -> Tensor:
        """[B, 2, output_dim]: each row's user vector and item vector."""
        x = join(self.embeddings(batch), batch.numbers)
        vectors = torch.stack([tower(x, batch) for tower in self.towers], dim=1)
        if self.temperature is None:
            return vectors
        return with_length(vectors.to(x.dtype), self.temperature**-0.5)

    def read_by_towers(self) -> dict[str, str | None]:
        return dict(self.sides)

    def unread_features(self) -> list[str]:
        return [name for name in self.inputs.features.names if name not in self.sides]

    def warnings(self) -> list[str]:
        unused = ", ".join(self.unread_features())
        advice = "List them in model.user_side or model.item_side to use them."
        return [f"model=two_tower leaves out {unused}. {advice}"] if unused else []


def _sides(inputs: Inputs, user_side: Sequence[str], item_side: Sequence[str]) -> dict[str, str]:
    features = inputs.features
    assert features.user is not None and features.item is not None
    sides: dict[str, str] = {f.name: f.describes for f in features.ids if f.describes}
    sides |= {f.name: "user" for f in features.ids if f.history_of}
    sides |= {features.user: "user", features.item: "item"}
    for side, names in (("user", user_side), ("item", item_side)):
        for name in names:
            require_one_of(f"{side}_side", name, features.names)
            held = sides.setdefault(name, side)
            require(held == side, f"{side}_side", name, f"is in the {held}'s tower")
    if features.side_numbers:
        for side, columns in (("user", features.user_numbers), ("item", features.item_numbers)):
            for column in columns:
                sides.setdefault(features.numbers[column], side)
    return sides


class _Tower(nn.Module):
    columns: Tensor

    def __init__(
        self, columns: list[int], hidden: Sequence[int], output: int, dropout: float, norm: Norm
    ) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.dropout = Dropout(dropout)
        self.hidden = MLP(len(columns), hidden, dropout, norm)
        # At first a bias would drown the tables' small values, making all vectors alike.
        self.output = Linear(self.hidden.out_width, output, bias=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.dropout(x.index_select(1, self.columns), batch)
        return self.output(self.hidden(x, batch))
