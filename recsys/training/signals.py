"""SIGTERM and Ctrl-C as a request to stop at the next safe moment."""

import signal
import threading
import time
from typing import Any

# Launchers and shells often deliver one keypress twice.
_ECHO_SECONDS = 1.0


class StopRequest:
    """While entered, a signal only sets `number`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._first = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequest":
        self.number = 0
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if not self.number:
            self.number, self._first = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._first + _ECHO_SECONDS:
            raise KeyboardInterrupt
