"""Running a compiled function on all of this rank's threads."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch

ADDRESS_ONLY = numba.types.void(numba.types.int64)
"""The signature of a kernel that every thread runs on the same job, given by its address."""


def record(*names: str) -> np.dtype:
    """The layout of a job: an int64 for each name."""
    return np.dtype([(name, np.int64) for name in names], align=True)


@functools.cache
def _openmp() -> Any:
    """The entry to torch's own thread pool. A second pool would fight its spinning threads."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


def run_on_threads(kernel: Any, argument: int, threads: int) -> None:
    if threads <= 1:
        kernel.ctypes(argument)
    elif _openmp() is not None:
        _openmp()(kernel.address, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(kernel.ctypes, [argument] * threads))
