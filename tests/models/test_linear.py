import pytest
import torch

from recsys.models.layers.linear import OneDnnLinear, OneDnnProduct


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("before", "after", "bias"), [(37, 70, True), (70, 37, False), (1, 1, True)]
)
def test_outputs_and_gradients_are_those_of_float64(before, after, bias):
    torch.manual_seed(0)
    layer, grad = OneDnnLinear(before, after, bias), torch.randn(129, 2 * after)[:, ::2]
    inputs = [torch.randn(129, before + 3)[:, 3:].requires_grad_(), *layer.parameters()]
    ours = OneDnnProduct.apply(inputs[0], layer.weight, layer.bias)
    exact = torch.nn.functional.linear(*(each.double() for each in inputs))
    found, wanted = ([y.float(), *torch.autograd.grad(y, inputs, grad)] for y in (ours, exact))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
