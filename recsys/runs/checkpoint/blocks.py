"""Tensors as checksummed blocks of raw bytes. A block at a time is all the extra memory needed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from recsys.errors import UserError
from recsys.runs.checkpoint.manifest import (
    Checkpoint,
    DamagedCheckpointError,
    StoredBox,
    data_file,
)
from recsys.runs.checkpoint.parts import PartWriter
from recsys.storage import checksum

# Small enough to stay in the processor's cache between the copy and the checksum.
BLOCK_BYTES = 4 << 20


def block_rows_of(rows: Tensor) -> int:
    return max(1, BLOCK_BYTES // max(1, math.prod(rows.shape[1:]) * rows.element_size()))


def write_blocks(file: BinaryIO | PartWriter, rows: Tensor, box: StoredBox) -> None:
    """Append the next of a box's rows, which may be strided, on any device or backed by a file."""
    for first in range(0, len(rows), box.block_rows):
        data = _bytes_of(rows[first : first + box.block_rows].cpu().contiguous())
        box.checksums.append(checksum(data))
        file.write(data)


@dataclass(frozen=True)
class Block:
    """Some rows of a stored chunk. A scalar counts as one row."""

    folder: Path
    file: BufferedReader
    key: str
    chunk: StoredBox
    dtype: torch.dtype
    first: int
    """Counted from the chunk's first row."""
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.chunk.sizes[1:])

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.read_into(tensor)
        return tensor

    def read_into(self, target: Tensor) -> None:
        direct = target.is_cpu and target.is_contiguous() and target.dtype == self.dtype
        if not direct:
            target.copy_(self.read())
            return
        data = _bytes_of(target)
        path = data_file(self.folder, self.chunk.rank)
        with _reading(path):
            self.file.seek(self.chunk.start + self.first * (len(data) // self.rows))
            whole = self.file.readinto(data) == len(data)
        if not whole:
            raise DamagedCheckpointError(self.folder, f"{path.name} is cut short")
        if checksum(data) != self.chunk.checksums[self.first // self.chunk.block_rows]:
            problem = f"{self.key} in {path.name} fails its checksum"
            raise DamagedCheckpointError(self.folder, problem)


def blocks(
    checkpoint: Checkpoint, key: str, chunk: StoredBox, start: int = 0, stop: int | None = None
) -> Iterator[Block]:
    """The blocks that hold the chunk's rows `start` to `stop`. Read each as it comes."""
    rows = chunk.sizes[0] if chunk.sizes else 1
    dtype = stored_dtype(checkpoint, key)
    step = chunk.block_rows
    path = data_file(checkpoint.folder, chunk.rank)
    # One open file for all of them, since the system reads ahead for each open file.
    with _reading(path), checkpoint.open_data(chunk.rank) as file:
        for first in range(start - start % step, rows if stop is None else stop, step):
            yield Block(checkpoint.folder, file, key, chunk, dtype, first, min(step, rows - first))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except OSError as error:
        raise DamagedCheckpointError(path.parent, f"{path.name}: {error.strerror}") from None


def stored_dtype(checkpoint: Checkpoint, key: str) -> torch.dtype:
    # Not getattr: it would import a module of torch that the manifest names.
    dtype = vars(torch).get(checkpoint.tensors[key].dtype)
    if not isinstance(dtype, torch.dtype):
        raise DamagedCheckpointError(checkpoint.folder, f"{key} has no known dtype")
    return dtype


def _bytes_of(tensor: Tensor) -> memoryview:
    # A single element is contiguous with any stride, and `view` insists on 1.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
