"""FinalNet and its loss against the paper's equations, in plain float64 PyTorch."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import batch_norm, binary_cross_entropy, linear

from recsys.models import FinalNet
from recsys.training.objectives import make_objective
from tests.models.test_shapes import FEATURES, example, runnable


def plain_block(block, x):
    for layer in block.layers:
        a, b = linear(x, layer.linear.weight.double(), layer.linear.bias.double()).chunk(2, 1)
        scale, shift = layer.norm.weight.double(), layer.norm.bias.double()
        x = batch_norm(torch.cat([a, a * b], 1), None, None, scale, shift, training=True).relu()
    return linear(x, block.head.linear.weight.double(), block.head.linear.bias.double())


def test_its_gradients_are_those_of_the_papers_loss():
    features = replace(FEATURES, numbers=())
    model, tables = runnable(partial(FinalNet, first=[6, 4], second=[8]), features)
    torch.nn.init.normal_(model.gate.weight, generator=torch.Generator().manual_seed(0))
    batch = replace(example(features), labels=torch.tensor([[1.0], [0], [0], [1], [0]]))
    weights = [*model.parameters(), *tables.values()]
    ours = torch.autograd.grad(make_objective(model).loss(model, batch), weights)

    e = model.embeddings(batch)[:4].double().view(4, -1, 8)  # The last row is padding.
    gated = e * (model.gate.weight.double() @ e + model.gate.bias)
    z1 = plain_block(model.first, torch.cat([e, gated], 1).flatten(1))
    z2 = plain_block(model.second, e.flatten(1))
    p = ((z1 + z2) / 2).sigmoid()
    loss = binary_cross_entropy(p, batch.labels[:4].double())
    loss = loss + sum(binary_cross_entropy(z.sigmoid(), p.detach()) for z in (z1, z2))
    torch.testing.assert_close(ours, torch.autograd.grad(loss, weights), rtol=1e-3, atol=1e-5)
