"""Getting speed from a step's device: batches copied ahead, TF32, and the CPU's allocator."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import TypeVar, cast

import torch

from recsys.batch import Batch
from recsys.data.prefetch import ahead
from recsys.errors import require

T = TypeVar("T")
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_KEPT_BYTES = 1 << 30


def on_device(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """On CUDA, pin each batch in another thread, and copy it on a side stream, ahead of its use."""
    if device.type != "cuda":
        yield from batches
        return
    side = torch.cuda.Stream(device)

    def pin(batch: Batch) -> Batch:
        torch.cuda.set_device(side.device)  # A new thread would start a context on GPU 0.
        return batch.pin_memory()

    def copy(batch: Batch) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.stream(side):
            return batch.to(device, non_blocking=True), side.record_event()

    for (batch, copied), _ in with_next(map(copy, ahead(map(pin, batches)))):
        compute = torch.cuda.current_stream(device)
        compute.wait_event(copied)
        batch.record_stream(compute)
        yield batch


def with_next(items: Iterable[T]) -> Iterator[tuple[T, T | None]]:
    """Each item with the one after it; the last with None."""
    return cast("Iterator[tuple[T, T | None]]", pairwise(chain(items, [None])))


def chosen_precision(name: str, device: torch.device) -> str:
    """Settle `auto`, and refuse `tf32` where the device would compute in fp32 all the same."""
    problem = _why_no_tf32(device)
    require(
        name != "tf32" or not problem, "trainer.precision", name, f"{problem}. Use fp32 or bf16."
    )
    return ("fp32" if problem else "tf32") if name == "auto" else name


def _why_no_tf32(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "needs CUDA"
    if (gpu := torch.cuda.get_device_properties(device)).major < 8:
        return f"needs a GPU of sm_80 or newer, and {gpu.name} is sm_{gpu.major}{gpu.minor}"
    if os.getenv("NVIDIA_TF32_OVERRIDE") == "0":
        return "is switched off by NVIDIA_TF32_OVERRIDE=0"
    return None


@contextmanager
def tf32() -> Iterator[None]:
    """Round the factors of a GPU's matrix products to TF32, within the block."""
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory instead of returning it and faulting it in again each step.

    A user who has tuned the allocator through the environment keeps those settings.
    """
    tuned = "GLIBC_TUNABLES" in os.environ or any(
        name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
