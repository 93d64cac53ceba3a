import math
import runpy
from itertools import product

import llvmlite.binding
import pytest
import torch

from recsys.kernels import processor
from recsys.kernels.matmul import matmul
from recsys.models.layers import MLP
from recsys.models.layers.linear import Linear, Product, dense_product, linear, weight_gradients

LAYOUTS = [torch.clone, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 3)[:, ::3]]
PROCESSORS = {
    "plain": {"AVX512": False, "SKIPS_ZEROS": False, "MKL_IS_SLOW_FROM": math.inf},
    "AMD's, held to AVX2": {"AVX512": False, "SKIPS_ZEROS": True, "MKL_IS_SLOW_FROM": 0},
    "AMD's AVX2": {"AVX512": False, "SKIPS_ZEROS": True, "MKL_IS_SLOW_FROM": 2**21},
    "Intel's AVX2": {"AVX512": False, "SKIPS_ZEROS": True, "MKL_IS_SLOW_FROM": math.inf},
    "Intel's AVX-512": {"AVX512": True, "SKIPS_ZEROS": True, "MKL_IS_SLOW_FROM": math.inf},
    "AMD's AVX-512": {"AVX512": True, "SKIPS_ZEROS": True, "MKL_IS_SLOW_FROM": 0},
}


@pytest.fixture(params=PROCESSORS)
def any_processor(request, monkeypatch):
    """Each one's choices, whose vectors LLVM fits to the registers that there are."""
    for name, value in PROCESSORS[request.param].items():
        monkeypatch.setattr(processor, name, value)


@pytest.mark.parametrize(
    ("instructions", "features", "choices"),
    [
        pytest.param("AVX2", "sse4a", "AMD's AVX2", id="Zen 3"),
        pytest.param("AVX512", "sse4a avx512f avx512vbmi2", "AMD's AVX-512", id="Zen 5"),
        pytest.param("AVX2", "sse4a avx512f avx512vbmi2", "AMD's, held to AVX2", id="Zen 5, held"),
        pytest.param("AVX2", "", "Intel's AVX2", id="Haswell"),
        pytest.param("AVX512", "avx512f avx512vbmi2", "Intel's AVX-512", id="Ice Lake"),
        pytest.param("DEFAULT", "sse4a avx512f avx512vbmi2", "plain", id="held to none"),
        pytest.param("SVE256", "sve", "plain", id="ARM"),
    ],
)
def test_the_choices_follow_from_the_processor(instructions, features, choices, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    has = dict.fromkeys(features.split(), True)
    monkeypatch.setattr(llvmlite.binding, "get_host_cpu_features", lambda: has)
    found = runpy.run_path(processor.__file__)
    assert {name: found[name] for name in PROCESSORS[choices]} == PROCESSORS[choices]


def source_of(product, *arguments):
    with torch.profiler.profile() as profile:
        product(*arguments)
    names = {event.name for event in profile.events()}
    if "mkldnn::_linear_pointwise" in names:
        return "oneDNN"
    return "torch" if "aten::mm" in names else "ours"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("kind", "rows", "width", "sources"),
    [
        ("Intel's AVX2", 32, 1536, ("torch", "torch")),
        ("AMD's AVX2", 32, 1024, ("torch", "torch")),
        ("AMD's AVX2", 32, 1536, ("oneDNN", "ours")),
        ("AMD's AVX2", 33, 1536, ("ours", "ours")),
        ("AMD's, held to AVX2", 32, 128, ("oneDNN", "torch")),
        ("AMD's, held to AVX2", 32, 256, ("oneDNN", "ours")),
        ("AMD's AVX-512", 32, 128, ("oneDNN", "ours")),
    ],
)
def test_who_computes_a_dense_layer_and_its_gradient(kind, rows, width, sources, monkeypatch):
    for name, value in PROCESSORS[kind].items():
        monkeypatch.setattr(processor, name, value)
    x, weight = torch.ones(rows, width), torch.ones(width, width)
    assert (
        source_of(dense_product, x, weight),
        source_of(weight_gradients, x, x, False),
    ) == sources


def outputs_and_gradients(function, inputs, grad):
    leaves = [x.to(grad.dtype).detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [x.double() for x in (out, *torch.autograd.grad(out, leaves, grad))]


@pytest.mark.usefixtures("any_processor")
@pytest.mark.parametrize(
    ("rows", "before", "after"), [(1, 1, 1), (64, 64, 64), (131, 13, 600), (96, 587, 135)]
)
def test_outputs_and_gradients_are_those_of_float64(rows, before, after):
    torch.manual_seed(0)
    for layout, relu, follows_relu, bias in product(LAYOUTS, *[(True, False)] * 3):
        x = torch.randn(rows, before)
        inputs = [layout(x.relu() if follows_relu else x), torch.randn(after, before)]
        inputs += [torch.randn(after)] * bias
        grad = layout(torch.randn(rows, after))

        def ours(x, weight, bias=None, flags=(relu, follows_relu)):
            return Product.apply(x, weight, bias, *flags)

        found = outputs_and_gradients(ours, inputs, grad)
        # Our own gate, since a sum within rounding of zero may fall on either side.
        gate = found[0] > 0 if relu else 1

        def exact(*given, gate=gate):
            return torch.nn.functional.linear(*given) * gate

        torch.testing.assert_close(
            found, outputs_and_gradients(exact, inputs, grad.double()), rtol=1e-4, atol=1e-4
        )
        plain = torch.nn.functional.linear(*inputs)
        torch.testing.assert_close(
            found[0].float(), plain.relu() if relu else plain, rtol=1e-4, atol=2e-4
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("zeros", [0.0, 0.35, 0.9])
def test_our_product_has_the_same_bits_on_any_threads_and_registers(zeros, layout, monkeypatch):
    torch.manual_seed(0)
    left, right = (
        layout(torch.randn(131, 203) * (torch.rand(131, 203) > zeros)),
        torch.randn(203, 600),
    )
    found = []
    for threads, wide in product((1, 5), (False, True)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr(processor, "AVX512", wide)
        found.append(matmul(left, right))
    torch.testing.assert_close(found[0], left @ right, rtol=1e-4, atol=1e-4)
    assert all(torch.equal(found[0], other) for other in found)


@pytest.mark.usefixtures("any_processor")
@pytest.mark.parametrize("rows", [256, 257])
def test_a_nan_reaches_the_loss(rows):
    x = torch.ones(rows, 128)
    x[5, 7] = torch.nan
    for follows_relu, relu in product((True, False), repeat=2):
        out = linear(x, torch.nn.Linear(128, 128), relu, follows_relu)
        assert out.isnan().all(1).nonzero().tolist() == [[5]]
        assert (type(out.grad_fn).__name__ == "ProductBackward") == processor.SKIPS_ZEROS


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = MLP(256, [256, 256]), Linear(256, 256)

    def forward(self, x):
        return self.output(self.hidden(x, None))


def test_gradients_of_gradients_are_those_of_float64():
    torch.manual_seed(0)
    model, x, found = Stack(), torch.randn(128, 256), []
    for dtype in (torch.float32, torch.float64):
        leaf = x.to(dtype).requires_grad_()
        (slope,) = torch.autograd.grad(model.to(dtype)(leaf).sum(), leaf, create_graph=True)
        found.append(
            torch.autograd.grad(slope.square().sum(), model.hidden.layers[0].linear.weight)
        )
    assert found[1][0].norm() > 1
    torch.testing.assert_close(found[0][0].double(), found[1][0], rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        lambda model, x: torch.jit.trace(model, x + 1)(x),
        lambda model, x: torch.func.vjp(model, x)[0],
    ],
    ids=["compile", "fx", "jit", "func"],
)
def test_torchs_tools_see_through_the_layers(tool):
    model, x = Stack(), torch.randn(128, 256)
    torch.testing.assert_close(tool(model, x), model(x), rtol=1e-4, atol=1e-4)


def test_a_hook_on_a_layer_sees_it_before_the_relu():
    model, seen = Stack(), []
    model.hidden.layers[1].linear.register_forward_hook(lambda _, __, out: seen.append(out.min()))
    model(torch.randn(128, 256))
    assert len(seen) == 1 and seen[0] < 0
