"""The dense layers' Triton kernels beside tensor operations in float64, with their gradients."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from recsys.data.encoder.blocks import InBlocks
from recsys.kernels.triton import trial
from recsys.models.layers.attention import Band
from recsys.models.layers.dropout import _dropped
from recsys.models.layers.norm import _with_length
from recsys.training.objectives.softmax import _of_block

pytest.importorskip("triton")
from recsys.kernels.triton.attention import attention
from recsys.kernels.triton.dropout import dropout
from recsys.kernels.triton.normalizing import normalize
from recsys.kernels.triton.softmax import sampled_softmax

DEVICES = [
    pytest.param("cpu", marks=[pytest.mark.simulated, pytest.mark.interpreted]),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def results(function, inputs, device, dtype):
    """The outputs, and the gradient of each float input."""
    given = [it.to(device) if hasattr(it, "to") else it for it in inputs]
    floats = [n for n, it in enumerate(given) if getattr(it, "dtype", None) == torch.float32]
    for number in floats:
        given[number] = given[number].detach().to(dtype)
    if isinstance(out := function(*given), tuple):
        return [it.cpu() for it in out]
    leaves = [given[number].requires_grad_() for number in floats]
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [it.cpu() for it in (out, *torch.autograd.grad(function(*given), leaves, grad))]


def assert_alike(kernel, plain, device, *inputs, atol=2e-5):
    found, again = (results(kernel, inputs, device, torch.float32) for _ in range(2))
    torch.testing.assert_close(found, again, rtol=0, atol=0)
    expected = [it.float() for it in results(plain, inputs, "cpu", torch.float64)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("shape", [(1, 1), (700, 13), (5, 3, 64)])
@pytest.mark.parametrize(("key", "offset"), [(3, 0), (2**63 - 5, 2**33 + 1)])
def test_dropout_draws_the_cpus_mask(device, shape, key, offset):
    inputs = torch.randn(shape), key, offset, -20_000, 1.25
    found = results(dropout, inputs, device, torch.float32)
    assert all(map(torch.equal, found, results(_dropped, inputs, "cpu", torch.float32)))


@pytest.mark.parametrize("shape", [(3, 1), (300, 10), (4, 2, 1500)])
def test_vectors_get_one_length_unless_they_are_all_but_zero(device, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x[0], x[1] = 0, x[1] * 1e-9
    assert_alike(normalize, _with_length, device, x, 3.0, 1e-6)


@pytest.mark.parametrize("candidates", [1, 37, 2500])
@pytest.mark.parametrize("in_batch", [False, True])
def test_the_sampled_softmax(device, candidates, in_batch):
    torch.manual_seed(0)
    users, items, weights = 3 * torch.randn(6, 8), torch.randn(candidates, 8), torch.rand(6)
    targets, weights[0] = torch.randint(candidates, (6,)), 0
    ids = torch.randint(5, (candidates,)) if in_batch else None
    inputs = users, items, -9 * torch.rand(candidates), targets, weights, ids
    assert_alike(sampled_softmax, _of_block, device, *inputs)
    users[3] = torch.nan
    assert results(sampled_softmax, inputs, device, torch.float32)[0].isnan()


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize(
    ("lengths", "heads", "width", "timed"),
    [([3, 0, 1, 70, 33, 32, 5], 2, 6, True), ([1], 1, 16, True), ([32, 32, 2, 62], 1, 40, False)],
)
def test_attention(device, lengths, heads, width, timed, softmax):
    torch.manual_seed(0)
    times = [torch.rand(n, dtype=torch.float64).mul(45).exp().sort().values for n in lengths]
    times[0][:] = torch.nan
    places = np.zeros(sum(lengths))
    past = InBlocks.of(np.array(lengths), places, torch.cat(times).numpy(), places).as_tensors()
    parts = (torch.randn(past.places.numel(), 3 * width) / 2).chunk(3, dim=1)
    bias = torch.randn(max(lengths)), torch.randn(130) if timed else None
    plain = Band(past)._with_tensors
    assert_alike(attention, plain, device, *parts, *bias, past, heads, softmax, atol=1e-4)


class _WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize(
    "kernel", [lambda x: 2.01 * x, lambda x: _WrongGradient.apply(x), lambda x: 1 / 0]
)
def test_a_kernel_that_fails_its_trial_is_passed_over_with_one_warning(device, kernel):
    x = torch.zeros(50, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match="failed its trial") as said:
        outputs = [trial.tried(kernel, lambda x: 2 * x, None, x) for _ in range(2)]
    assert len(said) == 1 and (torch.autograd.grad(outputs[1].sum(), x)[0] == 2).all()
    assert (
        trial.tried(lambda x: (2 * x).neg().neg(), lambda x: 2 * x, None, x).grad_fn.name()
        == "NegBackward0"
    )


def test_a_trial_leaves_activation_checkpointing_alone(device):
    x, kernel = torch.ones(5, device=device, requires_grad=True), lambda x: x * x
    y = checkpoint(lambda x: trial.tried(kernel, torch.square, None, x), x, use_reentrant=False)
    assert (torch.autograd.grad(y.sum(), x)[0] == 2).all()
