"""What an init policy is."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from recsys import seeding
from recsys.kernels.random import uniform_block

_VALUES_PER_BLOCK = 1 << 16
"""Small enough for a policy's intermediate tensors to stay in the processor's cache."""


@dataclass(frozen=True)
class Region:
    """Part of a table, in the whole table's coordinates."""

    table: str
    table_shape: tuple[int, int]
    rows: range
    cols: range


@dataclass(frozen=True)
class Init:
    """A table's first weights, as a function of (seed, table, row, column).

    They are computed on the CPU, so that they are identical on every plan and device.
    """

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        """Turn uniform values in (0, 1) into weights, for a table of this whole shape."""
        raise NotImplementedError(f"{type(self).__name__} must implement transform()")

    def check(self, table: str, shape: tuple[int, int]) -> None:
        """Raise a `UserError` if the policy can't fill this table."""

    def fill(self, out: Tensor, region: Region, seed: int) -> None:
        """Write `region`'s weights into `out`, [rows, cols] on any device, a block at a time."""
        key = seeding.derive_key(seed, "init", region.table)
        width = region.table_shape[1]
        for start, stop in blocks(*out.shape):
            first = (region.rows.start + start) * width + region.cols.start
            u = uniform_block(key, first, stop - start, len(region.cols), width)
            out[start:stop] = self.transform(u, *region.table_shape)


def blocks(rows: int, width: int, values: int = _VALUES_PER_BLOCK) -> Iterator[tuple[int, int]]:
    """Consecutive (start, stop) ranges of rows that hold about `values` numbers each."""
    size = max(1, values // width)
    for start in range(0, rows, size):
        yield start, min(start + size, rows)
