"""`dense_init`: other initial weights for a model's linear layers."""

import torch
from torch import nn

from recsys.errors import require
from recsys.models.layers.head import Head
from recsys.seeding import derive_key


def start_xavier_normal(model: nn.Module, seed: int) -> None:
    """Glorot and Bengio's (2010) weights and zero biases. A `Head` keeps its base rates."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    require(bool(layers), "dense_init", "xavier_normal", "this model has no linear layer.")
    last = {module.linear for module in model.modules() if isinstance(module, Head)}
    generator = torch.Generator().manual_seed(derive_key(seed, "dense init"))
    for layer in layers:
        nn.init.xavier_normal_(layer.weight, generator=generator)
        if layer.bias is not None and layer not in last:
            nn.init.zeros_(layer.bias)
