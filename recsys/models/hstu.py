"""HSTU."""

from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from recsys.batch import Batch
from recsys.models.layers.attention import Band, RelativeBias
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.linear import Linear
from recsys.models.sequential import SequenceModel


class HSTU(SequenceModel):
    """Gated attention with no softmax over the user's items, which predicts the next at each.

    Zhai et al., "Actions Speak Louder than Words" (2024). Its width is that of the item's table.

    Args:
        layers: How many blocks.
        heads: The attention's heads.
        dropout: The share of each event's values dropped in training, before and in each layer.
        temperature: Scores are cosines divided by it; null keeps plain dot products.
        negatives: Items drawn for each step, beside its targets. `all` is the full softmax.
        times: Whether it sees the time between events and up to the request, if the log has times.
        item_side: More features of the item. Each must be fixed for an item.
        top_k: The k of each recall@k and NDCG@k. Early stopping watches the first recall.
        user_side: Features of the user or of the request to read, beside those of `data.context`.
    """

    def new_layer(self, heads: int, dropout: float) -> nn.Module:
        return _GatedLayer(self, heads, dropout)


class _GatedLayer(nn.Module):
    def __init__(self, model: SequenceModel, heads: int, dropout: float) -> None:
        super().__init__()
        width, self.heads, self.max_length = model.width, heads, model.max_length
        self.project = Linear(width, 4 * width, bias=False)
        nn.init.normal_(self.project.weight, std=0.02)
        self.relative = RelativeBias(model.max_length, model.timed)
        self.dropout = Dropout(dropout)
        self.output = Linear(width, width)

    def forward(self, x: Tensor, band: Band, batch: Batch) -> Tensor:
        gates, values, queries, keys = silu(self.project(_normed(x))).chunk(4, dim=1)
        mixed = band.attend(queries, keys, values, self.relative, self.heads, softmax=False)
        return x + self.output(self.dropout(gates * _normed(mixed / self.max_length), batch))


def _normed(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[1:], eps=1e-6)
