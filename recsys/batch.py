"""One rank's slice of a global batch."""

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
class _Tensors:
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
            if isinstance(value, Tensor | KeyedJaggedTensor | _Tensors):
                yield field.name, value


@dataclass
class SequenceBatch(_Tensors):
    """Sequences of events, oldest first, end to end in [blocks, `features.BLOCK`]."""

    places: Tensor
    """int64: each event's item, as a row of `items`; without those, of the global batch."""
    positions: Tensor
    """int64: how many events of its sequence come before each."""
    times: Tensor
    """float64 seconds; NaN in a sequence whose times are not known."""
    last: Tensor
    """For each user vector that is wanted, its latest event, counted flat; -1 if it has none."""
    waits: Tensor
    """float64 seconds from each event to the next, or to the request; NaN if that has no time."""
    longest: int
    """No sequence has more events."""
    items: "Batch | None" = None
    offset: int = 0
    """The events of the ranks before this one."""


@dataclass
class SoftmaxTargets(_Tensors):
    """This rank's share of a step's examples, each of which picks its item out of C candidates.

    The candidates are the first C rows of the global batch.
    """

    log_q: Tensor
    """[C] float32: the log of each one's chance to be a candidate."""
    targets: Tensor
    """[examples] int64."""
    weights: Tensor
    """[examples] float32, which add up to 1 over all ranks."""
    total: int
    """The examples of all ranks."""
    first_row: int = 0
    """Where examples are rows of the global batch: the first of this rank's."""


@dataclass
class Batch(_Tensors):
    """B rows, the same number on every rank.

    Rank r holds positions `offset` to `offset + B` of the global batch, where `offset = r * B`.
    Real rows come first in that order; the rest is padding, with empty bags and zeros elsewhere.
    """

    ids: KeyedJaggedTensor
    """int64 table rows, keyed as `Features.ids`."""
    numbers: Tensor
    """[B, numbers] float32, transformed and finite."""
    labels: Tensor
    """[B, tasks] float32; NaN where a row has no label for one of several tasks."""
    weights: Tensor
    """[B] float32 sample weights; 0 for padding."""
    mask: Tensor
    """[B] bool; True for real rows."""
    total_rows: int
    """Real rows in the global batch."""
    total_weight: float
    """The sum of `weights` over the global batch."""
    offset: int = 0
    key: int = 0
    """A function of (seed, step), for randomness such as dropout. See `recsys.seeding`."""
    groups: Tensor | None = None
    """[B] int64, equal where the raw values of `Features.group` are equal."""
    users: Tensor | None = None
    """[B] int64 positions in the catalog of users; -1 for padding and for strangers."""
    items: Tensor | None = None
    """[B] int64 positions in the catalog of items; -1 for padding, a hash below it if unknown."""
    labelled: tuple[tuple[int, float], ...] = ()
    """Empty unless labels are missing. For each task, its global rows and their weight."""
    past: SequenceBatch | None = None
    """What a sequence model reads."""
    choices: SoftmaxTargets | None = None
    """In training, where candidates are drawn from the catalog."""
    keys: np.ndarray | None = None
    """The values of `ids`, on the host, while those of growing tables are keys and not yet rows."""

    @property
    def examples(self) -> int:
        """The log's rows that the global batch trains on."""
        return self.total_rows if self.choices is None else self.choices.total

    def uploaded(self, device: torch.device) -> Self:
        """On `device`, by a copy that doesn't make the host wait for a GPU."""
        if device.type == "cuda" and self.mask.is_cpu:
            return self.pin_memory().to(device, non_blocking=True)
        return self if self.mask.device == device else self.to(device)

    def totals_of(self, task: int) -> tuple[int, float]:
        """`total_rows` and `total_weight`, of the rows that have this task's label."""
        return self.labelled[task] if self.labelled else (self.total_rows, self.total_weight)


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
    if not torch.is_inference_mode_enabled():  # Where a change in place leaves no trace.
        new._seen_on_host = largest, _versions(new)
    return new


def _find_largest(ids: KeyedJaggedTensor) -> list[int] | None:
    values, counts = ids.values().long().numpy(), np.array(ids.length_per_key(), np.int64)
    lengths = ids.lengths().numpy().reshape(len(counts), ids.stride())
    if (
        lengths.min(initial=0) < 0
        or (lengths.sum(1) != counts).any()
        or counts.sum() != len(values)
    ):
        return None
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
