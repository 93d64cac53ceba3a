"""Loading boxes of tensors through `torch.distributed.checkpoint`, which knows how boxes overlap.

Its own file storage is not used: that pickles the metadata and every tensor, has no checksums and
copies whole shards.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from recsys import comm
from recsys.errors import UserError
from recsys.runs.checkpoint.blocks import blocks, stored_dtype
from recsys.runs.checkpoint.manifest import Checkpoint
from recsys.storage import Address
from recsys.storage.moving import AT_ONCE, in_parallel

_BLOCKS_A_TASK = 16


@dataclass
class Parts:
    """The boxes of one tensor that this rank holds, by their offsets. It may hold none."""

    shape: tuple[int, ...]
    boxes: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def whole(cls, tensor: Tensor) -> "Parts":
        return cls(tuple(tensor.shape), {(0,) * tensor.dim(): tensor.detach()})


def load_tensors(state: Mapping[str, Parts], checkpoint: Checkpoint) -> None:
    """Fill the boxes in place, however the tensors were cut when saved. All ranks must call."""
    check_shapes(state, checkpoint)
    reader, planner = _BlockReader(checkpoint), _LoadPlanner()
    with _user_errors_unwrapped():
        dcp.load(dict(state), storage_reader=reader, planner=planner, process_group=_group())


def load_whole(keys: Iterable[str], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """New tensors on the CPU, of the stored shapes. All ranks must call."""
    tensors = {
        key: torch.empty(checkpoint.tensors[key].shape, dtype=stored_dtype(checkpoint, key))
        for key in keys
    }
    load_tensors({key: Parts.whole(tensor) for key, tensor in tensors.items()}, checkpoint)
    return tensors


def check_shapes(state: Mapping[str, Parts], checkpoint: Checkpoint) -> None:
    for key, parts in state.items():
        if key not in checkpoint.tensors:
            raise UserError(f"The checkpoint {checkpoint.folder} has no tensor {key}.")
        if list(parts.shape) != (shape := checkpoint.tensors[key].shape):
            raise UserError(
                f"{key} has shape {shape} in {checkpoint.folder}, but {list(parts.shape)} here."
            )


def _group() -> Any:
    return comm.gloo_group() if comm.world_size() > 1 else None


@contextmanager
def _user_errors_unwrapped() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as wrapped:
        error, _ = wrapped.failures[min(wrapped.failures)]
        if isinstance(error, UserError):
            raise error from None
        raise error from wrapped


def _box(state: Mapping[str, Any], index: MetadataIndex) -> Tensor:
    return state[index.fqn].boxes[tuple(index.offset or ())]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        self.state_dict = state_dict
        self.stored = metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        state: Mapping[str, Any] = self.state_dict
        items = []
        for key, parts in state.items():
            wanted = [dcp.ChunkStorageMetadata(Size(at), b.shape) for at, b in parts.boxes.items()]
            items += create_read_items_for_chunk_list(key, self.stored[key], wanted)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return _box(self.state_dict, index)


class _BlockReader(dcp.StorageReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.metadata = dcp.Metadata(
            {
                key: dcp.TensorStorageMetadata(
                    TensorProperties(stored_dtype(checkpoint, key)),
                    Size(stored.shape),
                    [
                        dcp.ChunkStorageMetadata(Size(c.offsets), Size(c.sizes))
                        for c in stored.chunks
                    ],
                )
                for key, stored in checkpoint.tensors.items()
            }
        )

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        tasks = [
            task
            for item in plan.items
            for task in self._tasks(item, torch.atleast_1d(planner.resolve_tensor(item)))
        ]
        remote = isinstance(self.checkpoint.folder, Address)
        in_parallel(operator.call, tasks, AT_ONCE if remote else torch.get_num_threads())
        return _finished(None)

    def _tasks(self, item: dcp.ReadItem, target: Tensor) -> list[Callable[[], None]]:
        key, offsets = item.storage_index.fqn, list(item.storage_index.offset or ())
        chunk = next(c for c in self.checkpoint.tensors[key].chunks if c.offsets == offsets)
        start, *corner = item.storage_offsets or [0]
        stop = start + len(target)
        columns = [slice(at, at + size) for at, size in zip(corner, target.shape[1:], strict=True)]

        def read(first: int, last: int) -> None:
            for block in blocks(self.checkpoint, key, chunk, first, last):
                low, high = max(first, block.first), min(last, block.first + block.rows)
                place = target[low - start : high - start]
                if place.shape == block.shape:
                    block.read_into(place)
                else:
                    place.copy_(block.read()[low - block.first : high - block.first, *columns])

        span = _BLOCKS_A_TASK * chunk.block_rows
        edges = [start, *range(start - start % span + span, stop, span), stop]
        return [partial(read, first, last) for first, last in pairwise(edges)]


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
