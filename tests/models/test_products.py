"""The fused layer against the tensor operations, which float64 takes."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from recsys.models.layers import BatchNorm, Dropout
from recsys.models.layers.products import activated_products


def _step(x, norm, dropout, grad):
    batch = SimpleNamespace(total_rows=len(x), offset=0, key=7, mask=torch.ones(len(x)) > 0)
    x, norm = x.clone().requires_grad_(), deepcopy(norm).to(x.dtype)
    y = activated_products(x, norm, dropout, batch)
    gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], grad.to(x.dtype))
    found = [each.float() for each in (y, *gradients, norm.running_mean, norm.running_var)]
    return found, y.grad_fn.name()


@pytest.mark.parametrize(("rows", "width", "rate"), [(300, 70, 0.3), (257, 64, 0), (5, 2, 0.1)])
def test_outputs_gradients_and_statistics_are_the_same_on_any_threads(rows, width, rate):
    torch.manual_seed(0)
    norm, dropout = BatchNorm(width), Dropout(rate)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x, grad = torch.randn(rows, width) + 3, torch.randn(width, rows).T
    threads, fused = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            fused.append(_step(x, norm, dropout, grad))
    finally:
        torch.set_num_threads(threads)
    plain, operation = _step(x.double(), norm, dropout, grad)
    assert "Fused" in fused[0][1] and "Fused" not in operation
    torch.testing.assert_close(fused[0][0], fused[1][0], rtol=0, atol=0)
    torch.testing.assert_close(fused[0][0], plain, rtol=1e-4, atol=1e-4)


def test_a_nan_reaches_the_loss():
    x = torch.ones(4, 2).index_fill(0, torch.tensor(1), torch.nan)
    (y, *_), _ = _step(x, BatchNorm(2), Dropout(0), torch.ones(4, 2))
    assert y.isnan().all()
