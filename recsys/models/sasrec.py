"""SASRec."""

from torch import Tensor, nn

from recsys.batch import Batch
from recsys.models.layers.attention import Band, RelativeBias
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.linear import Linear
from recsys.models.sequential import SequenceModel


class SASRec(SequenceModel):
    """A causal transformer over the user's items, which predicts the next at every position.

    Kang and McAuley, "Self-Attentive Sequential Recommendation" (2018), with a softmax loss, and
    with HSTU's relative bias in the attention. Its width is that of the item's table.

    Args:
        layers: How many blocks of attention and a feed-forward layer.
        heads: The attention's heads.
        dropout: The share of each event's values dropped in training, before and in each layer.
        temperature: Scores are cosines divided by it; null keeps plain dot products.
        negatives: Items drawn for each step, beside its targets. `all` is the full softmax.
        times: Whether it sees the time between events and up to the request, if the log has times.
        item_side: More features of the item. Each must be fixed for an item.
        top_k: The k of each recall@k and NDCG@k. Early stopping watches the first recall.
        user_side: Features of the user or of the request to read, beside those of `data.context`.
    """

    ends_in_a_norm = True

    def new_layer(self, heads: int, dropout: float) -> nn.Module:
        return _TransformerLayer(self, heads, dropout)


class _TransformerLayer(nn.Module):
    def __init__(self, model: SequenceModel, heads: int, dropout: float) -> None:
        super().__init__()
        width, self.heads = model.width, heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        # The softmax cancels a bias of the keys, whose gradient would be rounding noise.
        self.project = Linear(width, 3 * width, bias=False)
        self.relative = RelativeBias(model.max_length, model.timed)
        self.output = Linear(width, width)
        self.feed = nn.Sequential(Linear(width, width), nn.ReLU(), Linear(width, width))
        self.dropouts = nn.ModuleList(Dropout(dropout) for _ in range(2))

    def forward(self, x: Tensor, band: Band, batch: Batch) -> Tensor:
        queries, keys, values = self.project(self.norms[0](x)).chunk(3, dim=1)
        mixed = band.attend(queries, keys, values, self.relative, self.heads, softmax=True)
        x = x + self.dropouts[0](self.output(mixed), batch)
        return x + self.dropouts[1](self.feed(self.norms[1](x)), batch)
