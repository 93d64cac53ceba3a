import copy
from functools import partial

import pytest
import torch

from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.progress import Progress
from recsys.checkpoint.save import SaveBuffer, Saving
from recsys.errors import UserError
from recsys.training.dense import DenseOptimizer
from recsys.training.muon import Muon, hidden_matrices

UNUSABLE = [torch.optim.LBFGS, torch.optim.SparseAdam]
USABLE = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:] and kind not in UNUSABLE
]


def take_steps(layer, optimizer, steps):
    for step in steps:
        optimizer.scale_lr(1 / (1 + step))
        (layer(torch.arange(3.0) + step) - 1).square().sum().backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("make", [*USABLE, partial(torch.optim.Adam, fused=True)])
def test_every_torch_optimizer_continues_bit_for_bit(make, tmp_path):
    layer = torch.nn.Linear(3, 2, bias=False)
    optimizer = DenseOptimizer(dict(layer.named_parameters()), make, 1.0)
    take_steps(layer, optimizer, range(3))
    tensors, values = optimizer.snapshot()
    index = Saving(tensors, tmp_path, SaveBuffer(0)).finish()
    Checkpoint(tmp_path, Progress(), {}, values, index, {}).write_manifest()

    twin = copy.deepcopy(layer)
    fresh = DenseOptimizer(dict(twin.named_parameters()), make, 1.0)
    fresh.restore(Checkpoint.open(tmp_path))
    before = layer.weight.clone()
    take_steps(layer, optimizer, range(3, 6))
    take_steps(twin, fresh, range(3, 6))
    assert torch.equal(twin.weight, layer.weight) and not torch.equal(before, layer.weight)


def test_the_gradient_is_clipped_and_the_rate_scaled():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = DenseOptimizer({"w": weight}, partial(torch.optim.SGD, lr=2.0), clip_norm=1.0)
    weight.grad = torch.tensor([30.0, 40.0])
    optimizer.scale_lr(0.25)
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.3, -0.4]) and weight.grad is None


@pytest.mark.parametrize("make", [*UNUSABLE, partial(torch.optim.Adam, lr=-1), torch.optim.Muon])
def test_an_optimizer_that_cannot_work_is_refused_before_training(make):
    with pytest.raises(UserError, match=r"^dense_optimizer: "):
        DenseOptimizer(dict(torch.nn.Linear(3, 2).named_parameters()), make, None)


def test_a_model_may_have_no_dense_weights():
    optimizer = DenseOptimizer({}, torch.optim.Adam, 1.0)
    optimizer.step()
    assert optimizer.snapshot() == ({}, {"dense_optimizer": {}})


def test_muon_is_torchs_on_hidden_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(6, 10), torch.nn.Tanh(), torch.nn.Linear(10, 2))
    theirs, first, x = copy.deepcopy(ours), copy.deepcopy(ours), torch.randn(40, 6)
    hidden = hidden_matrices(ours, outputs=2)
    assert hidden == [ours[0].weight]
    optimizer = DenseOptimizer(dict(ours.named_parameters()), Muon, None, hidden)
    matrix, *rest = theirs.parameters()
    others = [torch.optim.Muon([matrix], weight_decay=0.01, adjust_lr_fn="match_rms_adamw")]
    others.append(torch.optim.AdamW(rest))
    for _ in range(5):
        for model in (ours, theirs):
            (model(x) - x[:, :2] * x[:, 2:4]).square().mean().backward()
        optimizer.step()
        for other in others:
            other.step()
            other.zero_grad()
    for a, b, start in zip(ours.parameters(), theirs.parameters(), first.parameters(), strict=True):
        assert (a - b).norm() < 0.05 * (b - start).norm()  # torch's iterates in bf16.
