"""A signal to stop as a request that all ranks obey together, at the next safe moment."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys import distributed
from recsys.batch import Batch
from recsys.embedding.transfer import upload
from recsys.training.checkpoint_manager import CheckpointManager

# Launchers and shells often deliver one keypress twice.
_ECHO_SECONDS = 1.0
BATCHES_BETWEEN_VOTES = 16
# submitit ends a job with SIGUSR2, and torchrun forwards the SIGHUP of a closed terminal.
_SIGNALS = (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Vote(NamedTuple):
    """What all ranks agree on, once a step."""

    loss: float
    signal: int
    save_overdue: bool


class Stopped(Exception):
    """All ranks have agreed to obey a signal, whose number is the argument."""


class Stopping:
    """While entered, a signal only enters the next vote. A second Ctrl-C interrupts at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.checkpoints: CheckpointManager | None = None
        """Whose clock and failures, which one rank sees at any time, enter the vote too."""
        self._number = 0
        self._first = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Stopping":
        self._number = 0
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hand_on(self, number: int) -> None:
        """Once the run is saved, submitit's own handler may requeue the job."""
        if number == signal.SIGUSR2 and callable(handler := self._previous.get(signal.SIGUSR2)):
            handler(number, None)

    def start_vote(self, loss: Tensor | None = None) -> Callable[[], Vote]:
        """The loop's one collective. Signals and clocks differ between ranks; this does not."""
        manager = self.checkpoints
        mine = [0.0, manager.is_overdue(), manager.is_in_trouble()] if manager else [0.0, 0.0, 0.0]
        mine += [self._number == number for number in _SIGNALS]
        summed = None
        if distributed.world_size() > 1:
            votes = upload(torch.tensor(mine, dtype=torch.float64), self._device)
            if loss is not None:
                votes[0] = loss.detach()
            summed = distributed.start_sum(votes)

        def count() -> Vote:
            if summed is None and loss is not None:
                mine[0] = loss.item()
            total, overdue, trouble, *counts = mine if summed is None else summed().tolist()
            if trouble and manager:
                manager.raise_trouble()
            number = next((it for it, count in zip(_SIGNALS, counts, strict=True) if count), 0)
            return Vote(total / distributed.world_size(), number, overdue > 0)

        return count

    def until_stopped(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A long evaluation must not use up the seconds that a launcher allows for saving."""
        for index, batch in enumerate(batches, start=1):
            if index % BATCHES_BETWEEN_VOTES == 0 and (number := self.start_vote()().signal):
                raise Stopped(number)
            yield batch

    def _handle(self, number: int, frame: object) -> None:
        for descriptor in (1, 2) if number == signal.SIGHUP else ():
            try:
                os.write(descriptor, b"")
            except OSError:  # The terminal is gone, and printing must not stop the save.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if not self._number:
            self._number, self._first = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._first + _ECHO_SECONDS:
            raise KeyboardInterrupt
