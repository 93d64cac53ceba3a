"""Batches on their way to the device, one step ahead of the compute."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import TypeVar, cast

import torch

from recsys.batch import Batch
from recsys.data.prefetch import ahead

T = TypeVar("T")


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
