import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.batch import Batch
from recsys.features import Features, Task
from recsys.models import Inputs, MLPEnsemble
from recsys.models.layers.piecewise import PiecewiseLinear


def _numbers(count):
    return Inputs(Features((), (), tuple(f"x{n}" for n in range(count)), (Task("y"),)))


def test_each_member_learns_as_if_it_were_alone():
    model, outputs = MLPEnsemble(_numbers(3), members=3, dropout=0), []
    for member in model.members:
        member.register_forward_hook(lambda module, given, out: outputs.append(out))
    labels = (torch.rand(20, 1) < 0.5).float()
    batch = Batch(None, torch.randn(20, 3), labels, torch.ones(20), torch.ones(20).bool(), 20, 20)
    mean, more = model(batch)
    together = binary_cross_entropy_with_logits(mean, labels) + more.mean()
    alone = sum(binary_cross_entropy_with_logits(it, labels) for it in outputs)
    torch.testing.assert_close(together, alone / 3)
    ours = torch.autograd.grad(together, [*model.parameters()], retain_graph=True)
    torch.testing.assert_close(ours, torch.autograd.grad(alone, [*model.parameters()]))


def test_500_columns_keep_the_dense_part_small():
    model = MLPEnsemble(_numbers(500), members=4, hidden=[192])
    assert sum(it.numel() for it in model.parameters()) < 2_500_000


def test_a_curve_is_continuous_and_level_beyond_its_grid():
    curves = PiecewiseLinear(2, 1)
    torch.nn.init.ones_(curves.rises)
    x = torch.tensor([-1e9, -10, -0.013, 0, 0.4, 9.999, 10, 1e9])[:, None].repeat(1, 2)
    torch.testing.assert_close(
        curves(x)[..., 0], x.clamp(-10, 10) * 25.6 * 0.3, rtol=1e-4, atol=1e-4
    )
