"""Our planners and storage for `torch.distributed.checkpoint`.

It decides which rank writes which box and how old boxes meet new ones. Its own file storage is
not used: that pickles the metadata and every tensor, has no checksums and copies whole shards.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from recsys import comm
from recsys.errors import UserError
from recsys.runs.checkpoint.blocks import blocks, stored_dtype, write_chunk
from recsys.runs.checkpoint.manifest import Checkpoint, StoredTensor, data_file
from recsys.storage import writing

_BLOCKS_A_TASK = 16


@dataclass
class Parts:
    """The boxes of one tensor that this rank holds, by their offsets. It may hold none."""

    shape: tuple[int, ...]
    boxes: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def whole(cls, tensor: Tensor) -> "Parts":
        return cls(tuple(tensor.shape), {(0,) * tensor.dim(): tensor.detach()})


def save_tensors(state: Mapping[str, Parts], folder: Path) -> dict[str, StoredTensor]:
    """Write each box once, on a rank that holds it. All ranks must call; rank 0 gets the index."""
    writer = _BlockWriter(folder)
    planner = _SavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _user_errors_unwrapped():
        dcp.save(dict(state), storage_writer=writer, planner=planner, process_group=_group())
    return writer.index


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
    return comm.patient_group() if comm.world_size() > 1 else None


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


class _SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        state: Mapping[str, Any] = self.state_dict
        items = [
            dcp.WriteItem(
                MetadataIndex(key, offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    dcp.ChunkStorageMetadata(Size(offsets), box.shape),
                    TensorProperties(box.dtype),
                    Size(parts.shape),
                ),
            )
            for key, parts in state.items()
            for offsets, box in parts.boxes.items()
        ]
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return _box(self.state_dict, index)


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


class _Storage:
    """The steps of the storage protocol in which we have nothing to do."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _BlockWriter(_Storage, dcp.StorageWriter):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index: dict[str, StoredTensor] = {}

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        results = []
        path = data_file(self.folder, comm.rank())
        with writing(path), path.open("wb") as file:
            for item in plan.items:
                tensor = planner.resolve_data(item)
                chunk = write_chunk(file, tensor, list(item.index.offset or ()), comm.rank())
                results.append(WriteResult(item.index, tensor.nbytes, chunk))
            file.flush()
            os.fsync(file.fileno())
        return _finished(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        for key, stored in sorted(metadata.state_dict_metadata.items()):
            dtype = str(stored.properties.dtype).removeprefix("torch.")
            self.index[key] = StoredTensor(list(stored.size), dtype, [])
        for of_one_rank in results:
            for result in of_one_rank:
                self.index[result.index.fqn].chunks.append(result.storage_data)


class _BlockReader(_Storage, dcp.StorageReader):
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

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for item in plan.items:
                self._read_item(item, torch.atleast_1d(planner.resolve_tensor(item)), pool)
        return _finished(None)

    def _read_item(self, item: dcp.ReadItem, target: Tensor, pool: ThreadPoolExecutor) -> None:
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
        if len(edges) == 2:
            read(start, stop)
        else:
            list(pool.map(read, edges, edges[1:]))


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
