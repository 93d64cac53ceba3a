"""Work that communicates, in a thread beside the training loop."""

import threading
from collections.abc import Callable

from recsys.distributed.ranks import named_gloo_group, use_in_this_thread, world_size


class Background:
    """Runs one task at a time in a thread with its own gloo group. All ranks must start it."""

    def __init__(self) -> None:
        self._group = named_gloo_group("background") if world_size() > 1 else None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(self, work: Callable[[], object]) -> None:
        """Wait for the last task, and start `work`."""

        def run() -> None:
            use_in_this_thread(self._group)
            try:
                work()
            except BaseException as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=run, name="recsys-background", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait for the task, and raise what it raised."""
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error
