"""Loads FBGEMM's compiled library, and registers our operators where it falls short."""

import functools
import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

import torch

from recsys import versions
from recsys.fbgemm_compat.operators import OPERATORS

_LOAD_FAILURE = "_recsys_load_failure"
"""Set on the package `fbgemm_gpu` when it was imported without its library."""


def load(package: ModuleType, run_init: Callable[[ModuleType], None]) -> None:
    """Run `fbgemm_gpu/__init__.py`, or make the package importable without its library."""
    if failure := _version_mismatch() or _failure_of(run_init, package):
        vars(package).update({_LOAD_FAILURE: failure, "open_source": True})
        vars(package).setdefault("__version__", versions.installed_fbgemm())
        # It gives shapes to hundreds of the library's operators, and fails without them.
        sys.modules["fbgemm_gpu.sparse_ops"] = ModuleType("fbgemm_gpu.sparse_ops")
        _define_missing_operators()
        _use_our_cuda_kernels()
    else:
        _complete_cpu_build()


def obstacle(device_type: str) -> str:
    """Why FBGEMM's own kernels can't run on such a device here, or "" if they can.

    The first call for CUDA tries one, and puts our operators in if it fails. A machine with no GPU
    that plans for GPUs assumes that they can.
    """
    if device_type == "cuda" and not torch.cuda.is_available():
        return ""
    try:
        package = importlib.import_module("fbgemm_gpu")
    except ImportError:
        return "FBGEMM is not installed"
    if failure := getattr(package, _LOAD_FAILURE, ""):
        return f"FBGEMM's library can't be loaded ({failure})"
    return _cuda_obstacle() if device_type == "cuda" else ""


def _version_mismatch() -> str:
    """A library that was built for another torch may load, and then crash the process."""
    fbgemm = versions.installed_fbgemm()
    torches = {versions.series(known.fbgemm): name for name, known in versions.SETS.items()}
    built_for = torches.get(versions.series(fbgemm))
    if built_for in (None, versions.series(torch.__version__)):
        return ""
    return f"FBGEMM {fbgemm} is built for torch {built_for}, not {torch.__version__}"


def _failure_of(run_init: Callable[[ModuleType], None], package: ModuleType) -> str:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)  # FBGEMM logs each failed library at length before it raises.
    try:
        run_init(package)
        # A mixture of the CPU and CUDA builds can load, and still have no operators.
        _ = torch.ops.fbgemm.permute_2D_sparse_data
    except (OSError, RuntimeError, AttributeError) as error:
        return _first_line(error.__cause__ or error)
    finally:
        logging.disable(before)
    return ""


@functools.cache
def _cuda_obstacle() -> str:
    if _complete_cpu_build():
        return "this build of FBGEMM has no CUDA kernels"
    try:
        torch.ops.fbgemm.invert_permute(torch.zeros(1, dtype=torch.int32, device="cuda")).cpu()
    except RuntimeError as error:  # Such as on a T4, for which the wheel holds no code.
        _use_our_cuda_kernels()
        return f"FBGEMM's kernels don't run on this GPU ({_first_line(error)})"
    return ""


@functools.cache
def _registrations() -> torch.library.Library:
    """torch undoes them when this object goes."""
    return torch.library.Library("fbgemm", "FRAGMENT")


def _define_missing_operators() -> None:
    """A library that failed halfway has left some, which serve on a CPU as they are."""
    for name, operator in OPERATORS.items():
        if not hasattr(torch.ops.fbgemm, name):
            _registrations().define(name + operator.schema)
            _registrations().impl(name, operator.function, "CompositeImplicitAutograd")


@functools.cache
def _complete_cpu_build() -> bool:
    """Give FBGEMM our CUDA kernels if it has none of its own, and return whether it had none."""
    if torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::invert_permute", "CUDA"):
        return False
    _use_our_cuda_kernels()
    return True


def _use_our_cuda_kernels() -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced.
        for name, operator in OPERATORS.items():
            for key in ("CUDA", "AutogradCUDA") if operator.differentiable else ("CUDA",):
                _registrations().impl(name, operator.function, key, allow_override=True)


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
