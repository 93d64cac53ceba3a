"""The process group and the few collectives that we need beyond TorchRec's.

Everything here also works in a single process with no group.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from recsys.errors import UserError

T = TypeVar("T")

_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_world_size() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def start(device_type: str = "auto") -> torch.device:
    """Join torchrun's group, or make one of a single rank, and return this rank's device.

    Calling it again keeps the group. All ranks must call.
    """
    if device_type == "auto":
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cpu")
    if device_type == "cuda":
        if torch.cuda.device_count() < local_world_size():
            raise UserError(
                f"device=cuda needs a GPU for each of this machine's {local_world_size()} ranks, "
                f"but torch sees {torch.cuda.device_count()}. Use fewer ranks, or device=cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        _share_cores()
    return device


def _share_cores() -> None:
    """Split the machine's cores between its ranks, unless the user chose a number."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    # torchrun sets 1 by itself whenever it starts several ranks on a machine.
    if chosen is None or (chosen == "1" and local_world_size() > 1):
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_world_size()))


def _patient_group() -> Any:
    """A gloo group that waits for slow work, yet fails at once when a peer's process ends."""
    world = dist.group.WORLD
    if world not in _patient_groups:
        _patient_groups[world] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    return _patient_groups[world]


def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order, with no time limit. All ranks must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_patient_group())
    return values


def together(work: Callable[[], T]) -> T:
    """Run `work`, which must not communicate; a `UserError` on any rank is raised on all.

    All ranks must call.
    """
    if world_size() == 1:
        return work()
    _patient_group()
    try:
        result = work()
    except UserError as error:
        gather_objects(str(error))
        raise
    for message in gather_objects(None):
        if message is not None:
            raise UserError(message)
    return result


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, however long it takes, and share its result or `UserError`.

    All ranks must call.
    """
    result: Any = together(work if rank() == 0 else lambda: None)
    return gather_objects(result)[0]


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of all ranks' tensors; differentiable. All ranks must call."""
    return tensor if world_size() == 1 else _SumOverRanks.apply(tensor)


def gather_rows(tensor: Tensor) -> Tensor:
    """All ranks' [B, ...] tensors as [world * B, ...]; differentiable. All ranks must call."""
    return tensor if world_size() == 1 else _GatherRows.apply(tensor)


def gather_uneven(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Every rank's tensor, where their first dimensions may differ. All ranks must call."""
    if world_size() == 1:
        return [tensor]
    ranks = dist.get_world_size(group)
    sizes = torch.empty(ranks, dtype=torch.int64, device=tensor.device)
    dist.all_gather(list(sizes.split(1)), sizes.new_tensor([len(tensor)]), group=group)
    lengths = sizes.tolist()
    padded = tensor.new_zeros(max(1, *lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    pieces = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(pieces, padded, group=group)
    return [piece[:length] for piece, length in zip(pieces, lengths, strict=True)]


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return sum_over_ranks(grad)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        pieces = tensor.new_empty(world_size(), *tensor.shape)
        dist.all_gather(list(pieces), tensor.contiguous())
        return pieces.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return sum_over_ranks(grad).chunk(world_size())[rank()]
