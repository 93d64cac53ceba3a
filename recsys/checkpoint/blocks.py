"""Tensors as checksummed blocks of raw bytes. A block at a time is all the extra memory needed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from recsys.checkpoint.manifest import (
    Checkpoint,
    DamagedCheckpointError,
    StoredBox,
    data_file,
)
from recsys.checkpoint.parts import PartWriter
from recsys.errors import UserError
from recsys.storage import checksum

# Small enough to stay in the processor's cache between the copy and the checksum.
BLOCK_BYTES = 4 << 20


def block_rows_of(rows: Tensor) -> int:
    """How many of a tensor's rows make one block."""
    return max(1, BLOCK_BYTES // max(1, math.prod(rows.shape[1:]) * rows.element_size()))


def write_blocks(file: BinaryIO | PartWriter, rows: Tensor, box: StoredBox) -> None:
    """Append the next of a box's rows, which may be strided, on any device or backed by a file."""
    for first in range(0, len(rows), box.block_rows):
        data = _bytes_of(rows[first : first + box.block_rows].cpu().contiguous())
        box.checksums.append(checksum(data))
        file.write(data)


def read_rows(
    checkpoint: Checkpoint, key: str, box: StoredBox, start: int = 0, stop: int | None = None
) -> Tensor:
    """Read the rows `start` to `stop` of a stored box into a new tensor on the CPU."""
    shape = ((box.sizes[0] if stop is None else stop) - start, *box.sizes[1:])
    rows = torch.empty(shape, dtype=stored_dtype(checkpoint, key))
    fill_rows(rows, checkpoint, key, box, start)
    return rows


def fill_rows(
    target: Tensor,
    checkpoint: Checkpoint,
    key: str,
    box: StoredBox,
    start: int,
    columns: Sequence[slice] = (),
) -> None:
    """Fill `target` with a stored box's rows from `start` on. A scalar counts as one row."""
    dtype, (height, *width) = stored_dtype(checkpoint, key), box.sizes or [1]
    path, stop = data_file(checkpoint.folder, box.rank), start + len(target)
    # One open file for all blocks, since the system reads ahead for each open file.
    with _reading(path), checkpoint.open_data(box.rank) as file:
        for first in range(start - start % box.block_rows, stop, box.block_rows):
            shape = (min(box.block_rows, height - first), *width)
            low, high = max(start, first), min(stop, first + box.block_rows)
            place = target[low - start : high - start]
            direct = (place.shape, place.dtype) == (shape, dtype) and place.is_cpu
            block = place if direct and place.is_contiguous() else torch.empty(shape, dtype=dtype)
            file.seek(box.start + first * math.prod(width) * dtype.itemsize)
            if file.readinto(data := _bytes_of(block)) != len(data):
                raise DamagedCheckpointError(checkpoint.folder, f"{path.name} is cut short")
            if checksum(data) != box.checksums[first // box.block_rows]:
                problem = f"{key} in {path.name} fails its checksum"
                raise DamagedCheckpointError(checkpoint.folder, problem)
            if block is not place:
                place.copy_(block[low - first : high - first, *columns])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except OSError as error:
        raise DamagedCheckpointError(path.parent, f"{path.name}: {error.strerror}") from None


def stored_dtype(checkpoint: Checkpoint, key: str) -> torch.dtype:
    """The dtype of a checkpoint's tensor."""
    # Not getattr: it would import a module of torch that the manifest names.
    dtype = vars(torch).get(checkpoint.tensors[key].dtype)
    if not isinstance(dtype, torch.dtype):
        raise DamagedCheckpointError(checkpoint.folder, f"{key} has no known dtype")
    return dtype


def _bytes_of(tensor: Tensor) -> memoryview:
    # A single element is contiguous with any stride, and `view` insists on 1.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
