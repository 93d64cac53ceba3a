"""Work whose result or mistake all ranks learn of, and messages that appear once."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from recsys.comm.joining import patient_group, rank, world_size
from recsys.errors import UserError

T = TypeVar("T")


def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order, with no time limit. All ranks must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=patient_group())
    return values


def gather_on_rank_zero(value: T) -> list[T]:
    """As `gather_objects`, but the other ranks get an empty list."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() * (rank() == 0)
    dist.gather_object(value, values or None, dst=0, group=patient_group())
    return values


def broadcast(value: T, source: int) -> T:
    """The value of the rank `source`, with no time limit. All ranks must call."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, source, group=patient_group())
    return values[0]


def together(work: Callable[[], T]) -> T:
    """Run `work`, which must not communicate; a `UserError` on any rank is raised on all.

    All ranks must call.
    """
    if world_size() == 1:
        return work()
    patient_group()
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


def say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)


def warn(text: str) -> None:
    if rank() == 0:
        print(f"Warning: {text}", file=sys.stderr, flush=True)
