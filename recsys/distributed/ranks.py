"""This rank's place, and the objects and mistakes that ranks share. One process needs no torch."""

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from recsys.errors import UserError

T = TypeVar("T")

_gloo_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_thread = threading.local()


def joined() -> Any:
    """Return `torch.distributed` if this process is in a group, and otherwise None."""
    dist: Any = sys.modules.get("torch.distributed")
    return dist if hasattr(dist, "is_initialized") and dist.is_initialized() else None


def rank() -> int:
    """Return this process's rank, which is 0 without a group."""
    return dist.get_rank() if (dist := joined()) else 0


def world_size() -> int:
    """Return the number of ranks, which is 1 without a group."""
    return dist.get_world_size() if (dist := joined()) else 1


def local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def say(text: str) -> None:
    """Print from rank 0 alone."""
    if rank() == 0:
        print(text, flush=True)


def warn(text: str) -> None:
    """Print a warning from rank 0 alone."""
    if rank() == 0:
        print(f"Warning: {text}", file=sys.stderr, flush=True)


def gloo_group() -> Any:
    """Return this thread's gloo group, which waits for slow work but fails when a peer ends."""
    return getattr(_thread, "group", None) or named_gloo_group("main")


def named_gloo_group(purpose: str) -> Any:
    """Return the gloo group for `purpose`, making it on first use. All ranks must call."""
    dist = joined()
    groups = _gloo_groups.setdefault(dist.group.WORLD, {})
    if purpose not in groups:
        groups[purpose] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    return groups[purpose]


def use_in_this_thread(group: Any) -> None:
    """Set this thread's `gloo_group`, so that its collectives don't pair with another thread's."""
    _thread.group = group


def gather_objects(value: T) -> list[T]:
    """Gather every rank's value, in rank order, with no time limit. All ranks must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    joined().all_gather_object(values, value, group=gloo_group())
    return values


def gather_on_rank_zero(value: T) -> list[T]:
    """Gather every rank's value on rank 0; the others get an empty list. All ranks must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() * (rank() == 0)
    joined().gather_object(value, values or None, dst=0, group=gloo_group())
    return values


def broadcast(value: T, source: int) -> T:
    """Return the value of the rank `source`, with no time limit. All ranks must call."""
    values = [value]
    if world_size() > 1:
        joined().broadcast_object_list(values, source, group=gloo_group())
    return values[0]


def together(work: Callable[[], T]) -> T:
    """Run `work`, which must not communicate, and raise any rank's `UserError` on all ranks.

    All ranks must call.
    """
    if world_size() == 1:
        return work()
    gloo_group()  # Making it has a time limit, so that comes before any slow work.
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
