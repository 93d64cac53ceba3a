"""A shard on paper: its arrays and their bytes. Planning and allocation both follow it."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch

from recsys.embedding.init.policy import Region
from recsys.embedding.options import MANAGED, Place, TableOptions
from recsys.optim.rule import Stored

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class ArraySpec:
    """The shape, dtype and place of one of a shard's arrays."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    place: Place
    declared: Stored = field(default_factory=Stored)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ShardSpec:
    """A region of a table and its options, from which its arrays follow."""

    region: Region
    options: TableOptions
    device_type: str

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.region.rows), len(self.region.cols)

    def arrays(self) -> dict[str, ArraySpec]:
        """`weight`, and then what the rule stores, in its order."""
        placement, dtype, rule = self.options.placement, self.options.dtype, self.options.rule
        arrays = {
            "weight": ArraySpec(self.shape, _DTYPES[dtype.weights], self._real(placement.weights))
        }
        for name, stored in rule.stored_arrays().items() if rule else ():
            asked = placement.states.get(stored.beside or name, placement.state)
            arrays[name] = ArraySpec(
                self.shape[:1] if stored.per_row else self.shape,
                stored.dtype or _DTYPES[dtype.states.get(name, dtype.state)],
                self._real(asked, stored.per_row),
                stored,
            )
        return arrays

    def bytes_by_place(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for array in self.arrays().values():
            if array.place == "managed_cached":
                sizes["managed"] += array.bytes
                sizes["device"] += self._cache_bytes()
            else:
                sizes[array.place] += array.bytes
        return dict(sizes)

    def _real(self, place: Place, per_row: bool = False) -> Place:
        """A CPU has only RAM and disk, and FBGEMM keeps states of one value a row on the GPU."""
        if self.device_type == "cpu":
            return "disk" if place == "disk" else "device"
        return "device" if per_row and place in MANAGED else place

    def _cache_bytes(self) -> int:
        """FBGEMM's row cache: a row and two int64 for each slot, an int32 for each table row."""
        rows, cols = self.shape
        slots = math.ceil(int(rows * self.options.placement.cache_fraction) / 32) * 32
        return slots * (4 * cols + 16) + 4 * rows
