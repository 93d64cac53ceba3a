import pytest
import torch

from recsys.models.layers.linear_relu import LinearReLU, linear_relu


def outputs_and_gradients(function, inputs, grad):
    leaves = [x.to(grad.dtype).detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [x.double() for x in (out, *torch.autograd.grad(out, leaves, grad))]


@pytest.mark.parametrize(
    "layout", [torch.clone, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 3)[:, ::3]]
)
@pytest.mark.parametrize(
    ("rows", "before", "after"), [(1, 1, 1), (64, 64, 64), (131, 13, 600), (70, 587, 9)]
)
def test_matches_float64_and_gives_the_same_bits_on_any_threads(
    rows, before, after, layout, monkeypatch
):
    torch.manual_seed(0)
    inputs = (
        layout(torch.randn(rows, before).relu()),
        torch.randn(after, before),
        torch.randn(after),
    )
    grad, found = layout(torch.randn(rows, after)), []
    for threads in (1, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(outputs_and_gradients(LinearReLU.apply, inputs, grad))
    expected = outputs_and_gradients(
        lambda *args: torch.nn.functional.linear(*args).relu(), inputs, grad.double()
    )
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-4)
    assert all(map(torch.equal, *found))


def test_a_nan_reaches_the_loss():
    x = torch.ones(256, 128)
    x[5, 7] = torch.nan
    layer = torch.nn.Linear(128, 128)
    for out in (linear_relu(x, layer, False), LinearReLU.apply(x, layer.weight, layer.bias)):
        assert out.isnan().all(1).nonzero().tolist() == [[5]]
