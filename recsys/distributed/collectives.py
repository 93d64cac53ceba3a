"""The collectives that we need beyond TorchRec's, on tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from recsys.distributed.ranks import gloo_group, rank, world_size


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Sum all ranks' tensors; differentiable. All ranks must call."""
    return tensor if world_size() == 1 else _SumOverRanks.apply(tensor)


def start_sum(tensor: Tensor) -> Callable[[], Tensor]:
    """Begin to sum all ranks' tensors in place; the result waits for it. All ranks must call."""
    work = dist.all_reduce(tensor, async_op=True) if world_size() > 1 else None

    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return tensor

    return wait


def gather_rows(tensor: Tensor) -> Tensor:
    """Join all ranks' [B, ...] tensors as [world * B, ...], differentiably. All ranks must call."""
    return tensor if world_size() == 1 else _GatherRows.apply(tensor)


def gather_uneven(
    tensor: Tensor, group: Any = None, lengths: list[int] | None = None
) -> list[Tensor]:
    """Gather every rank's tensor, where their first dimensions may differ. All ranks must call.

    A caller that knows those `lengths` saves a collective, and a wait for the GPU.
    """
    if world_size() == 1:
        return [tensor]
    ranks = dist.get_world_size(group)
    if lengths is None:
        sizes = torch.empty(ranks, dtype=torch.int64, device=tensor.device)
        dist.all_gather(list(sizes.split(1)), sizes.new_tensor([len(tensor)]), group=group)
        lengths = sizes.tolist()
    padded = tensor.new_zeros(max(1, *lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    tensors = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(tensors, padded, group=group)
    return [its[:length] for its, length in zip(tensors, lengths, strict=True)]


def exchange(outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Send each rank an int64 array on the host, and get each one's, flat. All ranks must call."""
    sizes = [array.size for array in outgoing]
    coming = torch.empty(len(sizes), dtype=torch.int64)
    dist.all_to_all_single(coming, torch.tensor(sizes), group=gloo_group())
    received = torch.empty(int(coming.sum()), dtype=torch.int64)
    sent = torch.from_numpy(np.concatenate(outgoing, axis=None))
    dist.all_to_all_single(received, sent, coming.tolist(), sizes, group=gloo_group())
    return np.split(received.numpy(), coming.numpy().cumsum()[:-1])


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        # torch 2.11 compiles a wrong gradient for a result that was changed in place.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return sum_over_ranks(grad)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        tensors = tensor.new_empty(world_size(), *tensor.shape)
        dist.all_gather(list(tensors), tensor.contiguous())
        return tensors.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return sum_over_ranks(grad).chunk(world_size())[rank()]
