"""Writing each rank's boxes, in two stages: only the first needs the tensors to stand still."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, Literal

import psutil
import torch
from torch import Tensor

from recsys import distributed
from recsys.checkpoint.load import LocalShards, bytes_of
from recsys.checkpoint.manifest import StoredBox, StoredTensor, data_file
from recsys.checkpoint.parts import PartWriter
from recsys.embedding.allocation import huge_memory
from recsys.sharding import Cluster
from recsys.sharding.cluster import GIB
from recsys.storage import Address, checksum, sync, writing

BLOCK_BYTES = 4 << 20
"""Small enough to stay in the processor's cache between the copy and the checksum."""
_ALIGNMENT = 64


class SaveBuffer:
    """A rank's room for copies. It is kept, since fresh memory is slower to get than to fill."""

    def __init__(self, most_gb: float | None) -> None:
        """Without a limit, it takes up to a quarter of the rank's share of the free RAM."""
        self._most = None if most_gb is None else int(most_gb * GIB)
        self._memory = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """So many bytes, or all that it may have in whole units of `_ALIGNMENT`."""
        if self._most is None:
            cluster = Cluster.current(torch.device("cpu"))
            unused = cluster.rank_bytes - psutil.Process().memory_info().rss
            self._most = max(
                0, min(unused, psutil.virtual_memory().available // cluster.node_size) // 4
            )
        if (size := min(size, self._most - self._most % _ALIGNMENT)) > len(self._memory):
            self._memory = torch.empty(0, dtype=torch.uint8)
            self._memory = torch.frombuffer(
                huge_memory(min(size + size // 8, self._most)), dtype=torch.uint8
            )
        return self._memory[:size]


class Saving:
    """Once it is made, the tensors may change. All ranks must make one, and `finish` it."""

    def __init__(self, state: Mapping[str, LocalShards], folder: Path, buffer: SaveBuffer) -> None:
        """What `buffer` can't hold is written at once."""
        self._path = data_file(folder, distributed.rank())
        self._parts = PartWriter(self._path) if isinstance(self._path, Address) else None
        self._shapes = {key: list(parts.shape) for key, parts in state.items()}
        self._boxes: list[tuple[str, str, StoredBox]] = []
        self._copies: list[tuple[StoredBox, Tensor]] = []
        mine = _share_of(state)
        distributed.together(lambda: self._begin(mine, buffer))

    def finish(self) -> dict[str, StoredTensor]:
        """Rank 0 gets the index. It may be called from another thread."""
        distributed.together(self._write_copies)
        index: dict[str, StoredTensor] = {}
        for shapes, boxes in distributed.gather_on_rank_zero((self._shapes, self._boxes)):
            for key, dtype, box in boxes:
                index.setdefault(key, StoredTensor(shapes[key], dtype, [])).chunks.append(box)
        return dict(sorted(index.items()))

    def _begin(self, mine: list[tuple[str, tuple[int, ...], Tensor]], buffer: SaveBuffer) -> None:
        left = sum(_aligned(tensor.nbytes) for _, _, tensor in mine)
        room, start = buffer.take(left), 0
        with writing(self._path), self._opened("wb") as file:
            for key, offsets, tensor in mine:
                rows = torch.atleast_1d(tensor.detach())
                height = max(1, BLOCK_BYTES // max(1, rows[:1].nbytes))
                box = StoredBox([*offsets], [*tensor.shape], distributed.rank(), start, height, [])
                self._boxes.append((key, str(tensor.dtype).removeprefix("torch."), box))
                # The file is written from front to back, so the buffer holds its end.
                blocks = math.ceil(max(0, left - len(room)) / max(1, rows[:height].nbytes))
                now, later = rows[: blocks * height], rows[blocks * height :]
                _write_blocks(file, now, box)
                copy = room[: later.nbytes].view(later.dtype).view(later.shape).copy_(later)
                self._copies.append((box, copy))
                room, left = room[_aligned(later.nbytes) :], left - _aligned(rows.nbytes)
                start += rows.nbytes

    def _write_copies(self) -> None:
        with writing(self._path):
            with self._opened("ab") as file:
                for box, copy in self._copies:
                    _write_blocks(file, copy, box)
            self._parts.close() if self._parts else sync(self._path)

    def _opened(self, mode: Literal["wb", "ab"]) -> AbstractContextManager[BinaryIO | PartWriter]:
        return nullcontext(self._parts) if self._parts else self._path.open(mode)


def _write_blocks(file: BinaryIO | PartWriter, rows: Tensor, box: StoredBox) -> None:
    """Append the next of a box's rows, which may be strided, on any device or backed by a file."""
    for first in range(0, len(rows), box.block_rows):
        data = bytes_of(rows[first : first + box.block_rows].cpu().contiguous())
        box.checksums.append(checksum(data))
        file.write(data)


def _share_of(state: Mapping[str, LocalShards]) -> list[tuple[str, tuple[int, ...], Tensor]]:
    """A box that several ranks hold goes to the one that has the least to write."""
    held = {(key, at): box for key, parts in state.items() for at, box in parts.boxes.items()}
    holders: dict[tuple[str, tuple[int, ...], int], list[int]] = {}
    for rank, its in enumerate(distributed.gather_objects([(*it, held[it].nbytes) for it in held])):
        for box in its:
            holders.setdefault(box, []).append(rank)
    loads, mine = [0] * distributed.world_size(), []
    for (key, at, size), ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += size
        mine += [(key, at, held[key, at])] if writer == distributed.rank() else []
    return mine


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
