import pytest
import torch

from recsys.models.dlrm import DotInteraction


@pytest.mark.parametrize(
    ("rows", "count", "width"), [(70, 26, 16), (3, 9, 72), (5, 1, 8), (2, 0, 8), (0, 3, 8)]
)
def test_the_fused_interaction_matches_tensor_operations_in_float64(
    rows, count, width, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    layer = DotInteraction(count, width, has_dense=True)
    inputs = torch.randn(rows, width), torch.randn(rows, count, width)
    grad, results = torch.randn(rows, layer.out_width), []
    for dtype in (torch.float32, torch.float64):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        out = layer(*leaves)
        assert ("FusedDot" in str(out.grad_fn)) == (dtype == torch.float32)
        grads = torch.autograd.grad(out, leaves, grad.to(dtype), materialize_grads=True)
        results.append([x.double() for x in (out, *grads)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
