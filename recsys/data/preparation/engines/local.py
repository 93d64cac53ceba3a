"""Jobs on a pool of this machine's processes."""

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

import psutil
import pyarrow as pa

from recsys.data.preparation.engines.engine import Engine, Job, Result, in_order
from recsys.errors import UserError
from recsys.memory import most_ram

_WORKER_BYTES, _OWN_BYTES = 2**30, 2 * 2**30
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_ALIGNMENT = 64

_Extents = tuple[tuple[int, int], ...]


class LocalEngine(Engine):
    def __init__(self, workers: int | None) -> None:
        self._wanted = workers

    @cached_property
    def _workers(self) -> int:
        from joblib import cpu_count  # It knows of a container's quota.

        if multiprocessing.current_process().daemon:  # Python allows it no children.
            return 1
        room = min(psutil.virtual_memory().available, most_ram() - _OWN_BYTES) // _WORKER_BYTES
        return int(self._wanted or max(1, min(cpu_count(), room)))

    @cached_property
    def _pool(self) -> Any:
        # Unlike those of `multiprocessing`, its workers don't run the user's script again.
        from joblib.externals.loky import ProcessPoolExecutor

        return ProcessPoolExecutor(
            self._workers, initializer=_begin, initargs=(os.getpid(),), env=_ONE_THREAD
        )

    def start(self) -> None:
        for _ in range(self._workers if self._workers > 1 else 0):
            self._pool.submit(_import_jobs)

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], scratch: Path | None = None
    ) -> Iterator[Result]:
        if self._workers == 1:
            yield from map(work, jobs)
            return
        with tempfile.TemporaryDirectory(prefix="recsys-", dir=scratch) as folder:
            with (shared := Path(folder, "work")).open("wb") as file:
                extents = _store(work, file)
            tickets = (self._pool.submit(_run, str(shared), extents, job) for job in jobs)
            try:
                yield from in_order(tickets, 4 * self._workers, Future.result, Future.cancel)
            except BrokenExecutor:
                raise UserError(
                    f"One of the {self._workers} processes that prepare the data was killed, "
                    "perhaps for lack of memory. Start again, with a lower prepare.workers if so: "
                    "the finished pieces are kept."
                ) from None

    def close(self) -> None:
        if pool := self.__dict__.pop("_pool", None):
            pool.shutdown(kill_workers=True)


def _store(work: object, file: IO[bytes]) -> _Extents:
    """Arrays lie apart from the pickle, which comes last, so that workers can map them."""
    extents = []

    def append(content: memoryview | bytes) -> None:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        extents.append((file.tell(), file.write(content)))

    append(pickle.dumps(work, 5, buffer_callback=lambda buffer: append(buffer.raw())))
    return tuple(extents)


@lru_cache(1)
def _load(file: str, extents: _Extents) -> Any:
    with pa.memory_map(file) as mapped:
        content = mapped.read_buffer()
    *buffers, pickled = (content.slice(*extent) for extent in extents)
    return pickle.loads(pickled, buffers=buffers)


def _run(file: str, extents: _Extents, job: object) -> object:
    return _load(file, extents)(job)


def _import_jobs() -> None:
    importlib.import_module("recsys.data.preparation.job")
    pa.array([])  # The first one imports pandas, where that is installed.


def _begin(parent: int) -> None:
    """A worker leaves signals to its parent, and doesn't outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    # The pool would take a job that needs more memory than the first for a leak, and start over.
    sys.modules["joblib.externals.loky.process_executor"].__dict__["_MAX_MEMORY_LEAK_SIZE"] = 2**62
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
