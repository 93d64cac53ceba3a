"""The generator of `recsys.seeding`, compiled: tensor operations are slow at int64 products."""

import numpy as np
import torch
from torch import Tensor

from recsys.kernels.memory import floats, int32s, int64s
from recsys.kernels.simd import compiled, inline
from recsys.kernels.threads import ADDRESS_ONLY
from recsys.seeding import GAMMA, MIX_1, MIX_2


@inline
def random_bits(key: int, position: int) -> int:
    x = position * GAMMA + key
    x = (x ^ (x >> 30) & (2**34 - 1)) * MIX_1
    x = (x ^ (x >> 27) & (2**37 - 1)) * MIX_2
    return x ^ (x >> 31) & (2**33 - 1)


def _fill_uniform(address: int) -> None:
    job = int64s(address)
    out, key, first, rows, cols, stride = floats(job[0]), job[1], job[2], job[3], job[4], job[5]
    for row in range(rows):
        for col in range(cols):
            top = np.int32(random_bits(key, first + row * stride + col) >> 41 & (2**23 - 1))
            out[row * cols + col] = (np.float32(top) + np.float32(0.5)) * np.float32(2.0**-23)


def uniform_block(key: int, first: int, rows: int, cols: int, stride: int) -> Tensor:
    """[rows, cols] of `seeding.uniform`, at the positions `first + row*stride + col`."""
    out = torch.empty(rows, cols, dtype=torch.float32, device="cpu")
    job = np.array([out.data_ptr(), key, first, rows, cols, stride], np.int64)
    compiled(_fill_uniform, ADDRESS_ONLY).ctypes(job.ctypes.data)
    return out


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
