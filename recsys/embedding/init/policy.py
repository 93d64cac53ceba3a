"""What an init policy is."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from recsys import seeding
from recsys.kernels.random import uniform_block, uniform_rows

_VALUES_PER_BLOCK = 1 << 16
"""For each thread: few enough for a policy's intermediate tensors to stay in the CPU's cache."""
_VALUES_PER_GPU_BLOCK = 1 << 22
"""Enough to keep a GPU busy. The intermediate tensors take up to 200 MB."""


@dataclass(frozen=True)
class Region:
    """Part of a table, in the whole table's coordinates."""

    table: str
    table_shape: tuple[int, int]
    rows: range
    cols: range


@dataclass(frozen=True)
class Init:
    """A table's initial weights, as a function of (seed, table, row, column).

    Built-in policies compute them where the weights are. Any other `transform` is given CPU
    tensors, so it may use NumPy.
    """

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        """Turn uniform values in (0, 1) into weights, for a table of this whole shape."""
        raise NotImplementedError(f"{type(self).__name__} must implement transform()")

    def check(self, table: str, shape: tuple[int, int]) -> None:
        """Raise a `UserError` if the policy can't fill this table."""

    def fill(self, out: Tensor, region: Region, seed: int) -> None:
        """Write `region`'s weights into `out`, [rows, cols] on any device, a block at a time."""
        key = key_of(seed, region.table)
        width = region.table_shape[1]
        built_in = type(self).transform.__module__.startswith("recsys.embedding.")
        device = out.device if built_in else torch.device("cpu")
        on_cpu = _VALUES_PER_BLOCK * torch.get_num_threads()
        values = on_cpu if device.type == "cpu" else _VALUES_PER_GPU_BLOCK
        for start, stop in blocks(len(region.rows), len(region.cols), values):
            first = (region.rows.start + start) * width + region.cols.start
            u = uniform_block(key, first, stop - start, len(region.cols), width, device)
            out[start:stop] = self.transform(u, *region.table_shape)

    def of_keys(self, keys: np.ndarray, region: Region, seed: int) -> Tensor:
        """For the ids that a growing table admits: [keys, cols] on the CPU, whatever their rows."""
        u = uniform_rows(key_of(seed, region.table), keys, region.cols)
        return self.transform(u, *region.table_shape)


@cache
def key_of(seed: int, table: str) -> int:
    """The random key of a table's initial weights."""
    return seeding.derive_key(seed, "init", table)


def blocks(rows: int, width: int, values: int = _VALUES_PER_BLOCK) -> Iterator[tuple[int, int]]:
    """Consecutive (start, stop) ranges of rows that hold about `values` numbers each."""
    size = max(1, values // width)
    for start in range(0, rows, size):
        yield start, min(start + size, rows)
