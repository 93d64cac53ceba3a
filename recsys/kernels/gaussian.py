"""Gaussian quantiles, compiled: on a CPU `torch.special.ndtri` takes them one by one, and slowly.

A table holds the quantile `z` and its slope at nodes that crowd towards the tail as floats do
towards zero. From the nearest node, with `s = slope * distance`, Taylor's series is

    z + s + z*s^2/2 + (1 + 2*z^2)*s^3/6 + z*(7 + 6*z^2)*s^4/24

What that leaves out is below 1e-14, so float32 results almost always have `ndtri`'s very bits.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.kernels.memory import copy_pair, doubles, floats, int64s, stack_doubles, take_ticket
from recsys.kernels.simd import compiled, inline
from recsys.kernels.threads import ADDRESS_ONLY, run_on_threads

_OCTAVES, _NODE_BITS = 23, 8
"""The table reaches from 1/2 down to 2**-24, the least of `seeding.uniform`."""
_DROPPED = 52 - _NODE_BITS
"""A node is a float64 with this many low bits zero. The others are its key."""
_KEY_OF_HALF = 1022 << _NODE_BITS
_VALUES_PER_TASK, _RUN = 1 << 13, 256
_PAIRS = 2 * _RUN


def gaussian(u: Tensor, mean: float, std: float, kept: float = 1.0) -> Tensor:
    """The float32 quantiles at `u` of a Gaussian's central share `kept`, on any device."""
    if not _is_in_table(u):
        share = u.double() if kept == 1 else (u.double() - 0.5) * kept + 0.5
        return (torch.special.ndtri(share) * std + mean).float()
    out = torch.empty_like(u)
    addresses = [tensor.data_ptr() for tensor in (u, out, _table())]
    job = np.array([0, u.numel(), *addresses, *np.array([mean, std, kept], float).view(np.int64)])
    threads = min(torch.get_num_threads(), u.numel() // _VALUES_PER_TASK)
    run_on_threads(compiled(_fill_quantiles, ADDRESS_ONLY), job.ctypes.data, threads)
    return out


def _is_in_table(u: Tensor) -> bool:
    if not (u.is_cpu and u.dtype == torch.float32 and u.is_contiguous() and u.numel()):
        return False
    low, high = u.aminmax()
    return float(low) >= 2.0 ** -(_OCTAVES + 1) and float(high) < 1


@functools.cache
def _table() -> Tensor:
    """[nodes, 2] float64: the quantile and its slope."""
    keys = _KEY_OF_HALF - torch.arange((_OCTAVES << _NODE_BITS) + 1, device="cpu")
    z = torch.special.ndtri((keys << _DROPPED).view(torch.float64))
    return torch.stack([z, math.sqrt(2 * math.pi) * (z * z / 2).exp()], dim=1)


def _fill_quantiles(address: int) -> None:
    job, numbers = int64s(address), doubles(address)
    while True:
        first = take_ticket(address) * _VALUES_PER_TASK
        stop = min(first + _VALUES_PER_TASK, job[1])
        if first >= stop:
            return
        for start in range(first, stop, _RUN):
            u, out = floats(job[2] + 4 * start), floats(job[3] + 4 * start)
            size = min(_RUN, stop - start)
            _fill_run(u, out, size, doubles(job[4]), numbers[5], numbers[6], numbers[7])


@inline
def _fill_run(
    u: Any, out: Any, size: int, table: Any, mean: float, std: float, kept: float
) -> None:
    """The table is read in a loop of its own, so that the two others are vectorised well."""
    nodes, distances = stack_doubles(_RUN), stack_doubles(_RUN)
    pairs = stack_doubles(_PAIRS)
    for i in range(size):
        lower = 0.5 - abs((u[i] - 0.5) * kept)
        nearest = (np.float64(lower).view(np.int64) + (1 << (_DROPPED - 1))) & -(1 << _DROPPED)
        nodes[i] = np.int64(nearest).view(np.float64)
        distances[i] = lower - nodes[i]
    for i in range(size):
        at = 2 * (_KEY_OF_HALF - (np.float64(nodes[i]).view(np.int64) >> _DROPPED))
        copy_pair(pairs, 2 * i, table, at)
    for i in range(size):
        z, s = pairs[2 * i], pairs[2 * i + 1] * distances[i]
        third, fourth = 1 / 6 + z * z * (1 / 3), z * (7 / 24 + z * z * 0.25)
        z = z + s + s * s * (z * 0.5 + s * (third + s * fourth))
        out[i] = math.copysign(z, u[i] - 0.5) * std + mean
