"""Running the jobs of a preparation: in this process, or on a pool of this machine's."""

import importlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil
import pyarrow as pa

from recsys.data.progress import Report
from recsys.errors import UserError
from recsys.memory import most_ram

Job = TypeVar("Job")
Result = TypeVar("Result")
_Extents = tuple[tuple[int, int], ...]
_WORKER_BYTES, _OWN_BYTES = 2**30, 2 * 2**30
_ALIGNMENT = 64


class Executor:
    """Runs jobs one after the other, in this process."""

    def __init__(self, report: Report = lambda stage, share: None) -> None:
        self.report = report
        self.scratch: Path | None = None
        """A folder on this machine, for what is handed to the workers."""

    def map(
        self, stage: str, work: Callable[[Job], Result], jobs: Iterable[Job], count: int
    ) -> Iterator[Result]:
        """Results and errors in the order of the `count` jobs, each of which may run twice.

        `work` may hold large arrays: the workers of a machine share one copy, and only read it.
        """
        self.report(stage, 0)
        for done, result in enumerate(self._map(work, jobs) if count > 1 else map(work, jobs), 1):
            self.report(stage, done / count)
            yield result

    def _map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        return map(work, jobs)

    def start(self) -> None:
        """Have the workers get ready, while this process does something else."""

    def close(self) -> None:
        """End what still runs."""


def in_order(
    futures: Iterator[Any],
    most: int,
    wait: Callable[[Any], Result],
    cancel: Callable[[Any], object],
) -> Iterator[Result]:
    """The results of `futures`, of which at most so many are submitted at a time."""
    waiting = deque(islice(futures, most))
    try:
        while waiting:
            result = wait(waiting.popleft())
            waiting.extend(islice(futures, 1))
            yield result
    finally:
        for future in waiting:
            cancel(future)


class LocalExecutor(Executor):
    """Runs jobs on a pool of this machine's processes."""

    def __init__(self, report: Report, workers: int | None) -> None:
        super().__init__(report)
        self._wanted = workers

    @cached_property
    def _workers(self) -> int:
        from joblib import cpu_count  # It knows of a container's quota.

        if multiprocessing.current_process().daemon:  # Python allows it no children.
            return 1
        room = min(psutil.virtual_memory().available, most_ram() - _OWN_BYTES) // _WORKER_BYTES
        return int(self._wanted or max(1, min(cpu_count(), room)))

    @cached_property
    def _pool(self) -> ProcessPoolExecutor:
        # Unlike those of `multiprocessing`, its processes don't run the user's script again.
        from joblib.externals.loky.backend import get_context

        theirs, self._lifeline = multiprocessing.Pipe(duplex=False)
        return ProcessPoolExecutor(self._workers, get_context("loky"), _begin, (theirs,))

    def start(self) -> None:
        for _ in range(self._workers if self._workers > 1 else 0):
            self._pool.submit(_import_jobs)

    def _map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        if self._workers == 1:
            yield from map(work, jobs)
            return
        with tempfile.NamedTemporaryFile(prefix="recsys-", dir=self.scratch) as shared:
            extents = _store(work, shared)
            futures = (self._pool.submit(_run, shared.name, extents, job) for job in jobs)
            try:
                yield from in_order(futures, 4 * self._workers, Future.result, Future.cancel)
            except BrokenExecutor:
                raise UserError(
                    f"One of the {self._workers} processes that prepare the data was killed, "
                    "perhaps for lack of memory. Start again, with a lower prepare.workers if so: "
                    "what has been parsed is kept."
                ) from None

    def close(self) -> None:
        if pool := self.__dict__.pop("_pool", None):
            self._lifeline.close()
            pool.shutdown()


def _store(work: object, file: IO[bytes]) -> _Extents:
    """Arrays lie apart from the pickle, which comes last, so that workers can map them."""
    extents = []

    def append(content: memoryview | bytes) -> None:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        extents.append((file.tell(), file.write(content)))

    append(pickle.dumps(work, 5, buffer_callback=lambda buffer: append(buffer.raw())))
    file.flush()
    return tuple(extents)


@lru_cache(1)
def _load(file: str, extents: _Extents) -> Any:
    with pa.memory_map(file) as mapped:
        content = mapped.read_buffer()
    *buffers, pickled = (content.slice(*extent) for extent in extents)
    return pickle.loads(pickled, buffers=buffers)


def _run(file: str, extents: _Extents, job: object) -> Any:
    return _load(file, extents)(job)


def _import_jobs() -> None:
    importlib.import_module("recsys.data.preparation.pipeline")
    pa.array([])  # The first one imports pandas, where that is installed.


def _begin(lifeline: Connection) -> None:
    """A worker leaves signals to its parent, and ends once that closes the pipe or dies."""

    def watch() -> None:
        with suppress(EOFError):
            lifeline.recv()
        os._exit(1)

    pa.set_cpu_count(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
