"""Working ahead of a consumer, in one background thread."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def ahead(items: Iterable[T], depth: int = 1) -> Iterator[T]:
    """The same items in the same order, and the same errors."""
    iterator = iter(items)
    pool = ThreadPoolExecutor(1, thread_name_prefix="recsys-prefetch")
    try:
        waiting = deque(pool.submit(next, iterator, _END) for _ in range(depth))
        while (item := waiting.popleft().result()) is not _END:
            waiting.append(pool.submit(next, iterator, _END))
            yield item
    finally:
        # The garbage collector may run this in the pool's own thread, which can't wait for itself.
        pool.shutdown(wait=False, cancel_futures=True)
