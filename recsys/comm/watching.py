"""Ending all ranks promptly, with the cause, when one of them fails."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from recsys.comm.hanging import Pulse
from recsys.comm.joining import patient_group, rank, world_size
from recsys.errors import UserError

_MISTAKE = "UserError: "


@contextmanager
def watch_ranks(hang_seconds: float | None = 300.0) -> Iterator[None]:
    """When a rank raises or dies within the block, end the others promptly with the cause.

    A `UserError` is raised on all ranks; for any other cause the others print it and exit with
    status 1. So do they once a rank has hung for `hang_seconds`. All ranks must enter.
    """
    if world_size() == 1:
        yield
        return
    watch, pulse = _Watch(), Pulse(hang_seconds)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        # A collective's error is the symptom of a peer's failure, whose cause is on its way.
        if isinstance(error, RuntimeError) and watch.heard.wait(2) and watch.cause:
            if watch.cause.startswith(_MISTAKE):
                raise UserError(watch.cause.removeprefix(_MISTAKE)) from None
            watch.report()
            raise SystemExit(1) from None
        if isinstance(error, UserError):
            watch.tell(f"{_MISTAKE}{error}")
        else:
            watch.tell(f"rank {rank()} raised {type(error).__name__}: {error}")
        raise
    finally:
        pulse.close()
        watch.close()


class _Watch:
    """A ring in which every rank sends the next one message: a cause, or nothing if all is well."""

    _TAG = 0x5EC5
    _BYTES = 4096
    _GRACE_SECONDS = 10

    def __init__(self) -> None:
        self.cause = ""
        self.heard = threading.Event()
        self._group = patient_group()
        self._told = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def tell(self, cause: str) -> None:
        with self._lock, suppress(RuntimeError):  # The next rank may be the one that died.
            if not self._told:
                self._told = True
                text = cause.encode(errors="replace")[: self._BYTES].ljust(self._BYTES, b"\0")
                message = torch.frombuffer(bytearray(text), dtype=torch.uint8)
                dist.send(message, (rank() + 1) % world_size(), self._group, self._TAG)

    def report(self) -> None:
        cause = self.cause.removeprefix(_MISTAKE)
        sys.stderr.write(f"Rank {rank()} is stopping: {cause}\n")
        sys.stderr.flush()

    def close(self) -> None:
        self._closed.set()
        telling = threading.Thread(target=self.tell, args=(self.cause,), daemon=True)
        telling.start()
        for thread in (telling, self._thread):
            thread.join(self._GRACE_SECONDS / 2)

    def _listen(self) -> None:
        previous = (rank() - 1) % world_size()
        message = torch.zeros(self._BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, previous, self._group, self._TAG)
            self.cause = message.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self.cause = f"rank {previous} died (it was killed, ran out of memory or lost its link)"
        if self.cause:  # The next rank may be one that hangs, and never takes it.
            threading.Thread(target=self.tell, args=(self.cause,), daemon=True).start()
        self.heard.set()
        # A rank that waits in a collective for a peer that is still there never gets an error.
        if self.cause and not self._closed.wait(self._GRACE_SECONDS / 2):
            self.report()
            os._exit(2 if self.cause.startswith(_MISTAKE) else 1)
