"""A user's own loop around `recsys.shard`, as it was when it wrote `market/saved`."""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import recsys
from recsys import TableOptions, optim


def build(seed):
    torch.manual_seed(seed)
    tables = [EmbeddingBagConfig(20, 4, name) for name in ("user", "item")]
    model = recsys.shard(
        DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 3, [4], [4, 1]),
        default=TableOptions(optim.EnsembleRowwiseAdagrad(lr=0.05, step_ema=2, step_swap=4)),
        tables={"user": TableOptions(optim.Adam(lr=0.01), sharding="row_wise")},
        seed=seed,
    )
    dense = KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.Adam)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


def outputs(model, step):
    """Every rank takes the same batch, so the number of ranks changes nothing."""
    values = (torch.arange(16) * 7 + step) % 20
    ids = KeyedJaggedTensor(["user", "item"], values, lengths=torch.ones(16).int())
    return model(torch.arange(24.0).view(8, 3).add(step).sin(), ids).flatten()


def train(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        loss = (outputs(model, step) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses
