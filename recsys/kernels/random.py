"""The generator of `recsys.seeding`, compiled: on a CPU, torch is slow at int64 products."""

import numpy as np
import torch
from torch import Tensor

from recsys import seeding
from recsys.kernels.memory import floats, int32s, int64s, take_ticket
from recsys.kernels.simd import compiled, inline
from recsys.kernels.threads import ADDRESS_ONLY, run_on_threads
from recsys.seeding import GAMMA, MIX_1, MIX_2

_VALUES_PER_TASK = 1 << 13


@inline
def random_bits(key: int, position: int) -> int:
    """The 64 random bits at a position of a key's sequence."""
    x = position * GAMMA + key
    x = (x ^ (x >> 30) & (2**34 - 1)) * MIX_1
    x = (x ^ (x >> 27) & (2**37 - 1)) * MIX_2
    return x ^ (x >> 31) & (2**33 - 1)


@inline
def uniform_at(key: int, position: int) -> np.float32:
    """The float32 between 0 and 1, both excluded, at a position of a key's sequence."""
    top = np.int32(random_bits(key, position) >> 41 & (2**23 - 1))
    return (np.float32(top) + np.float32(0.5)) * np.float32(2.0**-23)


def _fill_uniform(address: int) -> None:
    job = int64s(address)
    count, out, key, first, cols, gap = job[1], floats(job[2]), job[3], job[4], job[5], job[6]
    while True:
        start = take_ticket(address) * _VALUES_PER_TASK
        if start >= count:
            return
        stop = min(start + _VALUES_PER_TASK, count)
        for row in range(start // cols, (stop - 1) // cols + 1):
            for i in range(max(start, row * cols), min(stop, (row + 1) * cols)):
                out[i] = uniform_at(key, first + row * gap + i)


def uniform_block(
    key: int, first: int, rows: int, cols: int, stride: int, device: torch.device
) -> Tensor:
    """[rows, cols] of `seeding.uniform`, at the positions `first + row*stride + col`."""
    if device.type != "cpu":
        starts = torch.arange(rows, device=device) * stride + first
        return seeding.uniform(key, starts[:, None] + torch.arange(cols, device=device))
    out = torch.empty(rows, cols, dtype=torch.float32, device=device)
    count, gap = rows * cols, stride - cols
    # Rows with no gap between them are one long row, which narrow ones need to fill vectors.
    job = np.array([0, count, out.data_ptr(), key, first, cols if gap else count, gap], np.int64)
    threads = min(torch.get_num_threads(), count // _VALUES_PER_TASK)
    run_on_threads(compiled(_fill_uniform, ADDRESS_ONLY), job.ctypes.data, threads)
    return out


def _fill_rows(address: int) -> None:
    job = int64s(address)
    out, key, starts, rows, cols = floats(job[0]), job[1], int64s(job[2]), job[3], job[4]
    for row in range(rows):
        for col in range(cols):
            out[row * cols + col] = uniform_at(key, starts[row] + job[5] + col)


def uniform_rows(key: int, starts: np.ndarray, cols: range) -> Tensor:
    """[starts, cols] of `seeding.uniform` on the CPU, at the positions `start + col`."""
    out, starts = np.empty((len(starts), len(cols)), np.float32), np.ascontiguousarray(starts)
    job = np.array([out.ctypes.data, key, starts.ctypes.data, *out.shape, cols.start], np.int64)
    compiled(_fill_rows, ADDRESS_ONLY).ctypes(job.ctypes.data)
    return torch.from_numpy(out)


def _fill_dropout(address: int) -> None:
    job = int64s(address)
    out, key, first, count, least = int32s(job[0]), job[1], job[2], job[3], job[4]
    kept = np.int32(job[5])
    for draw in range(count):
        bits = random_bits(key, first + draw)
        for part in range(4):
            out[4 * draw + part] = kept if (bits << (48 - 16 * part)) >> 48 >= least else 0


def dropout_factors(key: int, first: int, count: int, least: int, factor: float) -> Tensor:
    """[4 * count]: `factor` for each int16 of the bits from position `first` on that is at least
    `least`, and 0 for the others.
    """
    out = torch.empty(4 * count, dtype=torch.float32, device="cpu")
    kept = np.float32(factor).view(np.int32)
    job = np.array([out.data_ptr(), key, first, count, least, kept], np.int64)
    compiled(_fill_dropout, ADDRESS_ONLY).ctypes(job.ctypes.data)
    return out
