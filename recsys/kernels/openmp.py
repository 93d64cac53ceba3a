"""torch's own thread pool, which our kernels use too, and keeping it from spinning in vain.

An idle thread of libgomp spins for milliseconds, which makes a step a sixth faster on free cores.
Where another process wants one, it holds the very core that its teammate is waiting for. libgomp
stops spinning while it has more threads than there are CPUs, so a sleeping team is the switch.
That changes when work is done, and never how it is split or what comes of it.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
"""`(function, argument, threads, 0)`; None where torch has no OpenMP."""
if start_team is not None:
    start_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    start_team.restype = None

_SECONDS_BETWEEN_LOOKS = 0.1
_CROWDED, _FREE = 0.3, 0.15
"""Seconds that our threads wait for a core in each second: 0.05 when alone, 0.6 beside a hog."""
_MOST_SLEEPERS = 64
"""More could exceed a container's limit on threads, on a host that has other cores to offer."""
_IDLE_SECONDS = 2.0


def seconds_without_a_core() -> float:
    """Of all this process's threads so far, where Linux tells."""
    waited = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            waited += int((thread / "schedstat").read_bytes().split()[1])
    return waited / 1e9


class Spinning:
    """Makes idle OpenMP threads sleep where they would take a core from others."""

    def __init__(self) -> None:
        self._looked, self._waited = time.monotonic(), seconds_without_a_core()
        self._dismissed = threading.Event()
        self._dismissed.set()

    def adapt(self, threads: int) -> None:
        """Call it often, with the size of the working team."""
        now, before = time.monotonic(), self._looked
        if now < before + _SECONDS_BETWEEN_LOOKS:
            return
        self._looked, waited = now, seconds_without_a_core()
        share, self._waited = (waited - self._waited) / (now - before), waited
        chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
        if share < _FREE:
            self.resume()
        elif share > _CROWDED and self._dismissed.is_set() and not chosen:
            size = 2 + max(0, len(os.sched_getaffinity(0)) - threads)
            if size <= _MOST_SLEEPERS:
                self._dismissed = dismissed = threading.Event()
                threading.Thread(target=self._sleep, args=(size, dismissed), daemon=True).start()

    def resume(self) -> None:
        self._dismissed.set()

    def _sleep(self, size: int, dismissed: threading.Event) -> None:
        """A team lasts as long as the thread that started it. `free(NULL)` is its only work."""
        assert start_team is not None
        start_team(ctypes.cast(ctypes.CDLL(None).free, ctypes.c_void_p), None, size, 0)
        while not dismissed.wait(_IDLE_SECONDS):
            if time.monotonic() > self._looked + _IDLE_SECONDS:
                dismissed.set()


SPINNING = Spinning()
