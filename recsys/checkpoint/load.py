"""Loading boxes of tensors from the stored boxes that overlap them.

`torch.distributed.checkpoint` is not used: its storage pickles the metadata and every tensor, has
no checksums and copies whole shards.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from recsys import distributed
from recsys.checkpoint.manifest import Checkpoint, DamagedCheckpointError, StoredBox, data_file
from recsys.errors import UserError
from recsys.storage import Address, checksum
from recsys.storage.moving import AT_ONCE, in_parallel

_BLOCKS_A_TASK = 16


@dataclass
class LocalShards:
    """The boxes of one tensor that this rank holds, by their offsets. It may hold none."""

    shape: tuple[int, ...]
    boxes: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def whole(cls, tensor: Tensor) -> "LocalShards":
        return cls(tuple(tensor.shape), {(0,) * tensor.dim(): tensor.detach()})


def load_tensors(state: Mapping[str, LocalShards], checkpoint: Checkpoint) -> None:
    """Fill the boxes in place, however the tensors were cut when saved. All ranks must call."""
    check_shapes(state, checkpoint)
    tasks = (
        task
        for key, parts in state.items()
        for offsets, target in parts.boxes.items()
        for task in _reads(checkpoint, key, offsets, target)
    )
    threads = AT_ONCE if isinstance(checkpoint.folder, Address) else torch.get_num_threads()
    read_together(lambda: in_parallel(operator.call, list(tasks), threads))


def load_whole(keys: Iterable[str], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Load whole tensors into new ones on the CPU. All ranks must call."""
    tensors = {
        key: torch.empty(checkpoint.tensors[key].shape, dtype=stored_dtype(checkpoint, key))
        for key in keys
    }
    load_tensors({key: LocalShards.whole(tensor) for key, tensor in tensors.items()}, checkpoint)
    return tensors


def read_box(checkpoint: Checkpoint, key: str, box: Sequence[slice] = ()) -> Tensor:
    """Read a tensor, or slices of its first dimensions, into a new one, on this rank alone."""
    spans = [range(size) for size in checkpoint.tensors[key].shape]
    spans[: len(box)] = [span[cut] for span, cut in zip(spans, box, strict=False)]
    target = torch.empty([len(span) for span in spans], dtype=stored_dtype(checkpoint, key))
    for read in _reads(checkpoint, key, tuple(span.start for span in spans), target):
        read()
    return target


def stored_dtype(checkpoint: Checkpoint, key: str) -> torch.dtype:
    """The dtype of a checkpoint's tensor."""
    # Not getattr: it would import a module of torch that the manifest names.
    if not isinstance(dtype := vars(torch).get(checkpoint.tensors[key].dtype), torch.dtype):
        raise DamagedCheckpointError(checkpoint.folder, f"{key} has no known dtype")
    return dtype


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    # A single element is contiguous with any stride, and `view` insists on 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def check_shapes(state: Mapping[str, LocalShards], checkpoint: Checkpoint) -> None:
    """Raise unless the checkpoint has each tensor, in the same shape."""
    for key, parts in state.items():
        if key not in checkpoint.tensors:
            raise UserError(f"The checkpoint {checkpoint.folder} has no tensor {key}.")
        if list(parts.shape) != (shape := checkpoint.tensors[key].shape):
            raise UserError(
                f"{key} has shape {shape} in {checkpoint.folder}, but {list(parts.shape)} here."
            )


def read_together(read: Callable[[], object]) -> None:
    """Run `read`, and raise the lowest rank's `UserError` on all ranks. All ranks must call.

    Unlike `together` it keeps the error's class, so that all pass over a damaged checkpoint.
    """

    def attempt() -> UserError | None:
        try:
            read()
        except UserError as error:
            return error
        return None

    # `together` makes the process group, which has a time limit, before the slow work.
    for error in distributed.gather_objects(distributed.together(attempt)):
        if error is not None:
            raise error


def _reads(
    checkpoint: Checkpoint, key: str, offsets: tuple[int, ...], target: Tensor
) -> Iterator[Callable[[], None]]:
    """Tasks that together fill `target`, the box at `offsets`. No two read the same block."""
    for box in checkpoint.tensors[key].chunks:
        here, there = [], []
        for at, size, stored_at, stored_size in zip(
            offsets, target.shape, box.offsets, box.sizes, strict=True
        ):
            low = max(at, stored_at)
            high = max(low, min(at + size, stored_at + stored_size))
            here.append(slice(low - at, high - at))
            there.append(slice(low - stored_at, high - stored_at))
        if not (overlap := torch.atleast_1d(target[tuple(here)])).numel():
            continue
        rows, *columns = there or [slice(0, 1)]
        span = _BLOCKS_A_TASK * box.block_rows
        cuts = range(rows.start - rows.start % span + span, rows.stop, span)
        for first, last in pairwise([rows.start, *cuts, rows.stop]):
            place = overlap[first - rows.start : last - rows.start]
            yield partial(_fill_rows, place, checkpoint, key, box, first, columns)


def _fill_rows(
    target: Tensor,
    checkpoint: Checkpoint,
    key: str,
    box: StoredBox,
    start: int,
    columns: list[slice],
) -> None:
    """Fill `target` with a stored box's rows from `start` on. A scalar counts as one row."""
    dtype, (height, *width) = stored_dtype(checkpoint, key), box.sizes or [1]
    name, stop = data_file(checkpoint.folder, box.rank).name, start + len(target)
    # One open file for all blocks, since the system reads ahead for each open file.
    with checkpoint.open_data(box.rank) as file:
        for first in range(start - start % box.block_rows, stop, box.block_rows):
            shape = (min(box.block_rows, height - first), *width)
            low, high = max(start, first), min(stop, first + box.block_rows)
            place = target[low - start : high - start]
            direct = (place.shape, place.dtype) == (shape, dtype) and place.is_cpu
            block = place if direct and place.is_contiguous() else torch.empty(shape, dtype=dtype)
            file.seek(box.start + first * math.prod(width) * dtype.itemsize)
            if file.readinto(data := bytes_of(block)) != len(data):
                raise DamagedCheckpointError(checkpoint.folder, f"{name} is cut short")
            if checksum(data) != box.checksums[first // box.block_rows]:
                raise DamagedCheckpointError(
                    checkpoint.folder, f"{key} in {name} fails its checksum"
                )
            if block is not place:
                place.copy_(block[low - first : high - first, *columns])
