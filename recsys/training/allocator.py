"""The process's allocator, set for a loop that frees and allocates the same large tensors."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_KEPT_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory instead of returning it and faulting it in again each step.

    A user who has tuned the allocator through the environment keeps those settings.
    """
    tuned = "GLIBC_TUNABLES" in os.environ or any(
        name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
