"""A kernel takes the place of tensor operations once it has matched them on this GPU."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_passed: dict[Hashable, bool] = {}
_FLOATS = torch.float32, torch.bfloat16


def suits_triton(x: Tensor) -> bool:
    """Whether `x` is for a kernel. A tracer or a compiler gets the tensor operations."""
    if torch.compiler.is_compiling() or not (type(x) is Tensor and x.is_cuda):
        return False
    traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return x.dtype in _FLOATS and 0 < x.numel() < 2**31 and not traced and _has_triton()


def rounds_products() -> bool:
    """Whether the factors of a GPU's matrix products are rounded just now, to TF32 or further."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" or torch.is_autocast_enabled("cuda")


def tried(
    kernel: Callable[..., Any], plain: Callable[..., Any], form: Hashable, *inputs: Any
) -> Any:
    """`kernel(*inputs)`, or `plain(*inputs)` if the two parted on the first inputs of this `form`.

    The trial puts random values in the floats' place, and compares the gradients too.
    """
    modes = rounds_products(), torch.is_grad_enabled()
    types = tuple(it.dtype for it in inputs if isinstance(it, Tensor))
    key = kernel, form, types, inputs[0].device, modes
    if key not in _passed:
        expected = _results(plain, inputs)
        try:
            _compare(_results(kernel, inputs), expected, coarse=modes[0] or torch.bfloat16 in types)
            _passed[key] = True
        except Exception as error:  # Compilers and drivers raise all sorts.
            _passed[key] = False
            warnings.warn(
                f"The kernel {kernel.__name__} failed its trial on {inputs[0].device}, so tensor "
                f"operations take its place, which are slower. {error}",
                stacklevel=1,
            )
    return (kernel if _passed[key] else plain)(*inputs)


@contextmanager
def _own_graph() -> Iterator[None]:
    """A caller's hooks, as in `torch.utils.checkpoint`, must not count the trial's tensors."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda it: it):
        yield


@_own_graph()
def _results(function: Callable[..., Any], inputs: tuple[Any, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(like: Tensor) -> Tensor:
        values = torch.randn(like.shape, generator=generator).to(like)
        return (
            like.new_empty_strided(like.shape, like.stride()).copy_(values)
            if all(like.stride())
            else values
        )

    given = [
        random(it).requires_grad_(it.requires_grad)
        if isinstance(it, Tensor) and it.dtype in _FLOATS
        else it
        for it in inputs
    ]
    if not isinstance(out := function(*given), Tensor):
        return list(out)
    leaves = [it for it in given if isinstance(it, Tensor) and it.requires_grad]
    grads = torch.autograd.grad(out, leaves, random(out)) if out.requires_grad else ()
    return [out.detach(), *grads]


def _compare(found: list[Tensor], expected: list[Tensor], coarse: bool) -> None:
    share = 0.1 if coarse else 1e-3
    for ours, theirs in zip(found, expected, strict=True):
        off = (ours.float() - theirs.float()).abs().max().item()
        # A gradient whose terms cancel is mere rounding, so the scale is at least the inputs'.
        if ours.shape != theirs.shape or not off <= share * max(1, theirs.abs().max().item()):
            raise ArithmeticError(f"Its results differ by up to {off:.3g}.")


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
