"""Memory for a shard's arrays, by place."""

import contextlib
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from recsys.embedding.spec import ArraySpec
from recsys.errors import UserError

_HUGE_PAGE = 2 << 20


def allocate(array: ArraySpec, device: torch.device, directory: Path) -> Tensor:
    """Zeros in `device`, `host` or `disk`."""
    if array.place in ("host", "disk"):
        # Not pinned: torch would round a table's size up to a power of two. Touched rows are.
        device = torch.device("cpu")
    if array.place == "disk" and array.bytes:
        memory = _file_memory(array.bytes, directory)
    elif array.bytes >= _HUGE_PAGE and device.type == "cpu":
        memory = huge_memory(array.bytes)
    else:
        return torch.zeros(array.shape, dtype=array.dtype, device=device)
    return torch.frombuffer(memory, dtype=array.dtype).view(array.shape)


def huge_memory(size: int) -> mmap.mmap:
    """Zeroed RAM, in huge pages where the system has them: random rows then rarely miss the TLB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _file_memory(size: int, directory: Path) -> mmap.mmap:
    # The file has no name, so the system frees it when the process ends, however that happens.
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            # A sparse file would turn a full disk into a bus error in the middle of training.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                for start in range(0, size, _HUGE_PAGE):
                    file.write(bytes(min(_HUGE_PAGE, size - start)))
                file.flush()
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise UserError(
            f"Can't make a file of {size / 2**30:.2f} GiB in {directory} for a table placed on "
            f"disk: {error.strerror}. Free some room, or set placement.directory to another folder."
        ) from None
    memory.madvise(mmap.MADV_RANDOM)
    return memory
