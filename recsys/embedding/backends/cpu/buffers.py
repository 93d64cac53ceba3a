"""Outputs in memory that is used again, since faulting fresh pages in costs more than a lookup."""

import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from recsys.embedding.allocation import huge_memory

_SMALLEST = 1 << 18
_KEPT = 2


class Buffers:
    """A pool of memory for the lookup's outputs."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def empty(self, rows: int, width: int) -> Tensor:
        """An uninitialised float32 matrix. Its memory comes back once no tensor refers to it."""
        size = 4 * rows * width
        if size < _SMALLEST:
            return torch.empty(rows, width, dtype=torch.float32, device="cpu")
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            # Unpooled outputs vary in size from step to step; untouched pages cost nothing.
            memory = huge_memory(size + size // 4)
        array = np.ndarray((rows, width), np.float32, memory)
        weakref.finalize(array, self._give_back, memory)
        return torch.from_numpy(array)

    def _give_back(self, memory: mmap.mmap) -> None:
        if len(self._free) < _KEPT:
            self._free.append(memory)
