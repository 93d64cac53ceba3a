"""Keeps gradients that travel as fp16 within its range.

Those of a mean loss mostly lie below fp16's smallest number. Before each exchange the ranks agree
on the largest one, on the device, and scale it to just under fp16's largest.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TARGET = 2.0**15


def _agree_on_scale(grad: Tensor, group: Any) -> Tensor:
    """All ranks must call. A gradient that is not finite stays so, through a scale of 0 or NaN."""
    largest = grad.new_zeros(1)
    if grad.numel():
        largest += torch.linalg.vector_norm(grad, torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return _TARGET / largest.clamp(min=1e-30)


class ScaledGradient:
    """Scales the gradient of one exchange's vectors, on the way from `arrived` back to `sent`."""

    def __init__(self, sent: Tensor, group: Any) -> None:
        self._group = group
        sent.register_hook(lambda grad: grad / self._scale)

    def watch(self, arrived: Tensor) -> Tensor:
        arrived.register_hook(self._scaled)
        return arrived

    def _scaled(self, grad: Tensor) -> Tensor:
        self._scale: Tensor = _agree_on_scale(grad, self._group)
        return grad * self._scale


def average_in_fp16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A hook for `DistributedDataParallel`."""
    values = bucket.buffer()
    scale = _agree_on_scale(values, group)
    halves = (values * (scale / dist.get_world_size(group))).half()

    def restore(_: Any) -> Tensor:
        # This runs on another stream, after the host has let go of `scale`.
        scale.record_stream(torch.cuda.current_stream(scale.device))
        return values.copy_(halves).div_(scale)

    return dist.all_reduce(halves, group=group, async_op=True).get_future().then(restore)
