"""Running a compiled function on all of this rank's threads."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from recsys.kernels.openmp import SPINNING, start_team

ADDRESS_ONLY = numba.types.void(numba.types.int64)
"""The signature of a kernel that every thread runs on the same job, given by its address."""


def record(*names: str) -> np.dtype:
    """The layout of a job: an int64 for each name."""
    return np.dtype([(name, np.int64) for name in names], align=True)


def run_on_threads(kernel: Any, argument: int, threads: int) -> None:
    """Call a C function with one argument on each of so many threads, and wait for all."""
    if threads <= 1:
        kernel.ctypes(argument)
    elif start_team is not None:
        SPINNING.adapt(threads)
        start_team(kernel.address, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(kernel.ctypes, [argument] * threads))
