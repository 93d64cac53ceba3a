"""The benchmarks' models from TorchRec's own modules, and giving them our initial weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM, DLRM_DCN, SparseArch
from torchrec.modules.crossnet import CrossNet
from torchrec.modules.mlp import MLP

from benchmarks.training.recsys_trainer import IDS, NUMBERS, Case


class StockDCNv2(nn.Module):
    """Cross layers of full rank beside an MLP, which TorchRec has the parts for."""

    def __init__(self, bags: EmbeddingBagCollection, width: int, layers: int, hidden: list[int]):
        super().__init__()
        self.sparse_arch = SparseArch(bags)
        self.cross, self.deep = CrossNet(width, layers), MLP(width, hidden)
        self.head = nn.Linear(width + hidden[-1], 1)

    def forward(self, numbers: Tensor, ids: KeyedJaggedTensor) -> Tensor:
        x = torch.cat([self.sparse_arch(ids).flatten(1), numbers], dim=1)
        return self.head(torch.cat([self.cross(x), self.deep(x)], dim=1))


def stock_model(case: Case, bags: EmbeddingBagCollection) -> nn.Module:
    given, numbers = case.arguments, len(NUMBERS)
    if case.model == "dlrm":
        return DLRM(bags, numbers, given["bottom"], [*given["top"], 1])
    if case.model == "dlrm_dcn":
        over = [*given["hidden"], 1]
        return DLRM_DCN(bags, numbers, given["bottom"], over, given["cross_layers"], given["rank"])
    width = len(IDS) * case.width + numbers
    return StockDCNv2(bags, width, given["cross_layers"], given["hidden"])


def as_stock(case: Case, layers: Sequence[nn.Linear]) -> list[Tensor]:
    """Our dense weights, in the order and layout of the stock model's parameters."""
    values: list[Tensor] = [each for layer in layers for each in layer.parameters()]
    if case.model == "dcn_v2":
        end = 2 * case.arguments["cross_layers"]
        return [*values[:end:2], *(bias[:, None] for bias in values[1:end:2]), *values[end:]]
    start = 2 * len(case.arguments["bottom"])
    if case.model == "dlrm":
        # We list the pairs of the interaction below the diagonal, and TorchRec above it.
        low, high = torch.triu_indices(len(IDS) + 1, len(IDS) + 1, 1)
        order = torch.cat([torch.arange(case.width), case.width + high * (high - 1) // 2 + low])
        return [*values[:start], values[start][:, order], *values[start + 1 :]]
    # We put the bottom MLP's output after the vectors, and TorchRec before them.
    end, shift = start + 3 * case.arguments["cross_layers"], case.width
    return [
        *values[:start],
        *(up.roll(shift, 0) for up in values[start + 1 : end : 3]),
        *(down.roll(shift, 1) for down in values[start:end:3]),
        *(bias.roll(shift, 0) for bias in values[start + 2 : end : 3]),
        values[end].roll(shift, 1),
        *values[end + 1 :],
    ]
