"""Copies between the host and a GPU, and work on it, that don't make the host wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values`, which are on the host, on `device`."""
    if device.type != "cuda":
        return values.to(device)
    return values.pin_memory().to(device, non_blocking=True)


def wait_for(device: torch.device) -> None:
    """One wait, after which every `Readback` begun so far has arrived."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Readback:
    """A GPU's tensor on its way to the host."""

    def __init__(self, values: Tensor) -> None:
        self._copy = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        self._copy.copy_(values, non_blocking=True)
        self._arrival = torch.cuda.Event()
        self._arrival.record(torch.cuda.current_stream(values.device))

    @property
    def has_arrived(self) -> bool:
        return bool(self._arrival.query())

    def result(self) -> Tensor:
        """Costs nothing if the host has since waited for the GPU, and one wait otherwise."""
        if not self.has_arrived:
            self._arrival.synchronize()
        return self._copy


class SideStream:
    """Runs a GPU's work beside what is queued after it. On a CPU it does nothing.

    Each block first waits for the main stream, so the memory of its earlier results can be reused.
    What a block reads must be kept until `join`.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device) if device.type == "cuda" else None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """The main stream's later work comes after all blocks so far."""
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all, so that a block may use what an earlier one made."""
    return torch.cuda.Stream(device)


class Staging:
    """Moves rows between a GPU and arrays in RAM or on disk, through pinned buffers.

    Written rows are stored when the arrays are next read, by when they have long arrived.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._unstored: list[tuple[Tensor, Tensor, Readback | Tensor]] = []

    def take(self, array: Tensor, rows: Tensor) -> Tensor:
        self.flush()
        pinned = torch.empty(len(rows), *array.shape[1:], dtype=array.dtype, pin_memory=True)
        torch.index_select(array, 0, rows, out=pinned)
        return pinned.to(self._device, non_blocking=True)

    @property
    def is_busy(self) -> bool:
        return bool(self._unstored)

    def put(self, array: Tensor, rows: Tensor, values: Tensor) -> None:
        """Values from the host wait their turn too, since earlier ones may be for the same rows."""
        self._unstored.append((array, rows, values if values.is_cpu else Readback(values)))

    def flush(self) -> None:
        for array, rows, values in self._unstored:
            array.index_copy_(0, rows, values if isinstance(values, Tensor) else values.result())
        self.discard()

    def discard(self) -> None:
        self._unstored.clear()
