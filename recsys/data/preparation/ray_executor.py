"""Jobs as the tasks of a Ray cluster, which places them, and runs those of a lost worker again."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recsys.data.cache import cache_dir
from recsys.data.preparation.executor import Executor, Job, Result, in_order
from recsys.data.progress import Report
from recsys.errors import UserError

_PATIENCE_SECONDS = 30
_RETRIES = 3
_FEWEST_OPEN = 256
"""Waiting tasks are what makes a cluster grow."""


class RayExecutor(Executor):
    """Runs each job as a task of one CPU."""

    def __init__(self, report: Report, address: str | None, workers: int | None) -> None:
        super().__init__(report)
        if find_spec("ray") is None:
            raise UserError("prepare.engine=ray needs Ray: pip install 'recsys[ray]'")
        self._address, self._workers = address, workers
        self._is_ours = False
        """Whether the connection is, or that of the user's script."""

    @cached_property
    def _ray(self) -> Any:
        # Kills for memory have a count of their own, with no limit. Ray reads it as it loads.
        os.environ.setdefault("RAY_task_oom_retries", str(_RETRIES))
        import ray

        if ray.is_initialized():
            return ray
        address = self._address or os.environ.get("RAY_ADDRESS") or "auto"
        before = signal.getsignal(signal.SIGTERM)
        try:
            if given := re.fullmatch(r"([\w.-]+):(\d+)", address):
                # Ray would try a wrong address for many minutes.
                socket.create_connection((given[1], int(given[2])), _PATIENCE_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError) as error:
            where = "on this machine" if address == "auto" else f"at {address}"
            raise UserError(
                f"prepare.engine=ray: could not join a Ray cluster {where}. Start one with "
                f"`ray start --head`, or set prepare.address to its HOST:PORT. The cause: {error}"
            ) from None
        finally:
            if before is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, before)  # Ray sets its own.
        self._is_ours = True
        return ray

    def start(self) -> None:
        _ = self._ray

    def _map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        ray = self._ray
        task, shared = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run), ray.put(work)
        here = str(Path.cwd()), str(cache_dir())
        most = self._workers or max(_FEWEST_OPEN, 4 * int(ray.cluster_resources().get("CPU", 0)))
        futures = (task.remote(*here, shared, job) for job in jobs)
        try:
            yield from in_order(futures, most, ray.get, self._cancel)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise UserError(
                f"Ray gave up on a shard of the data: {str(error).strip().splitlines()[0]} "
                "Start again: what has been parsed is kept."
            ) from None

    def _cancel(self, task: Any) -> None:
        if self._ray.is_initialized():
            self._ray.cancel(task)

    def close(self) -> None:
        if self._is_ours:
            self._is_ours = False
            self._ray.shutdown()


def _run(folder: str, cache: str, work: Callable[[Job], Result], job: Job) -> Result:
    """Paths mean what they do where the job comes from."""
    with suppress(OSError):
        os.chdir(folder)
    os.environ["RECSYS_CACHE_DIR"] = cache
    return work(job)
