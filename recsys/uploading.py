"""Moving a batch's tensors to a GPU in few copies, with what the host found out of its ids."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

_ALIGNMENT = 256


@dataclass
class Tensors:
    """A dataclass whose tensors move together."""

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Tensors that share a pinned buffer reach a GPU in one copy."""
        if torch.device(device).type != "cuda":
            moved = {name: it.to(device, non_blocking=non_blocking) for name, it in self._data()}
            return replace(self, **moved)
        buffers: dict[int, Tensor] = {}
        used: Counter[int] = Counter()
        for it in self._tensors():
            used[it.untyped_storage().data_ptr()] += it.nbytes + _ALIGNMENT

        def move(tensor: Tensor) -> Tensor:
            address = (storage := tensor.untyped_storage()).data_ptr()
            is_slice = storage.nbytes() > 2 * used[address]  # Of a whole data set, perhaps.
            if is_slice or not (tensor.is_cpu and tensor.is_pinned()):
                return tensor.to(device, non_blocking=non_blocking)
            if address not in buffers:
                whole = torch.empty(0, dtype=torch.uint8).set_(storage)
                buffers[address] = whole.to(device, non_blocking=non_blocking)
            return _within(buffers[address], tensor, int(tensor.storage_offset()), tensor.stride())

        return self._with(move)

    def pin_memory(self) -> Self:
        """What isn't pinned yet is packed into one buffer."""
        sizes = [it.nbytes for it in self._tensors() if not it.is_pinned()]
        *starts, end = accumulate((-(-it // _ALIGNMENT) * _ALIGNMENT for it in sizes), initial=0)
        buffer = torch.empty(end + _ALIGNMENT, dtype=torch.uint8, pin_memory=True)

        def pin(tensor: Tensor) -> Tensor:
            if tensor.is_pinned():
                return tensor
            return _within(buffer, tensor, starts.pop(0) // tensor.itemsize).copy_(tensor)

        return self._with(pin)

    def record_stream(self, stream: torch.Stream) -> None:
        for _, value in self._data():
            value.record_stream(stream)

    def _with(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {}
        for name, it in self._data():
            if isinstance(it, KeyedJaggedTensor):
                changed[name] = _changed_ids(it, change)
            else:
                changed[name] = change(it) if isinstance(it, Tensor) else it._with(change)
        return replace(self, **changed)

    def _tensors(self) -> Iterator[Tensor]:
        """In the order of `_with`."""
        for _, it in self._data():
            if isinstance(it, KeyedJaggedTensor):
                yield from (its for its in _arrays_of(it) if its is not None)
            else:
                yield from [it] if isinstance(it, Tensor) else it._tensors()

    def _data(self) -> Iterator[tuple[str, Any]]:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor | KeyedJaggedTensor | Tensors):
                yield field.name, value


def largest_ids(ids: KeyedJaggedTensor) -> list[int] | None:
    """Each feature's largest id or -1, if the host has seen these ids and their lengths are sound.

    None too if an id is negative.
    """
    return _find_largest(ids) if ids.values().is_cpu else _noted(ids)


def _noted(ids: KeyedJaggedTensor) -> list[int] | None:
    largest, versions = getattr(ids, "_seen_on_host", (None, None))
    return largest if largest and versions == _versions(ids) else None


def _changed_ids(ids: KeyedJaggedTensor, change: Callable[[Tensor], Tensor]) -> KeyedJaggedTensor:
    largest = _noted(ids) or largest_ids(ids)
    arrays = (None if it is None else change(it) for it in _arrays_of(ids))
    new = KeyedJaggedTensor(
        ids.keys(), *arrays, stride=ids.stride(), length_per_key=ids.length_per_key()
    )
    return noting(new, largest)


def noting(ids: KeyedJaggedTensor, largest: list[int] | None) -> KeyedJaggedTensor:
    """`ids`, with the answer of `largest_ids` for as long as they are not changed."""
    if not torch.is_inference_mode_enabled():  # Where a change in place leaves no trace.
        ids._seen_on_host = largest, _versions(ids)
    return ids


def _find_largest(ids: KeyedJaggedTensor) -> list[int] | None:
    values, counts = ids.values().long().numpy(), np.array(ids.length_per_key(), np.int64)
    lengths = ids.lengths().numpy().reshape(len(counts), ids.stride())
    if (
        lengths.min(initial=0) < 0
        or (lengths.sum(1) != counts).any()
        or counts.sum() != len(values)
    ):
        return None
    return largest_of(values, counts)


def largest_of(values: np.ndarray, counts: np.ndarray) -> list[int] | None:
    """Of each run of so many int64 values, or -1. None if any is negative."""
    largest, starts = np.full(len(counts), -1), counts.cumsum() - counts
    # Read as unsigned, a negative id is the largest.
    largest[counts > 0] = np.maximum.reduceat(values.view(np.uint64), starts[counts > 0])
    return None if (largest[counts > 0] < 0).any() else largest.tolist()


def _arrays_of(ids: KeyedJaggedTensor) -> tuple[Tensor, Tensor | None, Tensor]:
    return ids.values(), ids.weights_or_none(), ids.lengths()


def _versions(ids: KeyedJaggedTensor) -> tuple[int, int]:
    return ids.values()._version, ids.lengths()._version


def _within(buffer: Tensor, like: Tensor, first: int, strides: tuple[int, ...] = ()) -> Tensor:
    """Unlike views, these don't count each other's changes in place as their own."""
    tensor = torch.empty(0, dtype=like.dtype, device=buffer.device)
    return tensor.set_(buffer.untyped_storage(), first, like.shape, strides)
