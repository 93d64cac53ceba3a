"""The watchdog, which ends all ranks and names the cause when one raises, dies or hangs.

A failure travels round a ring on the gloo group: each rank sends the next one message, the cause
or an empty one at its normal end. A broken connection shows that the sender has died.

A hang shows in the heartbeats that all ranks write to the launcher's store. A rank is *silent* if
its heartbeat has stopped, and *stuck* if it stays in one timed activity.
"""

import json
import os
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from recsys.distributed.ranks import gloo_group, rank, world_size
from recsys.errors import UserError

HEARTBEAT_SECONDS, WARNING_SECONDS, _GRACE_SECONDS = 2.0, 40.0, 5.0
_MONITORS_ON_A_MACHINE, _MOST_NAMED = 2, 3
_TAG, _MESSAGE_BYTES, _MISTAKE = 0x5EC5, 4096, "UserError: "

_activities = [("starting", False)]


@contextmanager
def activity(name: str, timed: bool = False) -> Iterator[None]:
    """Name what this rank is doing, such as `saving`. Unless `timed`, it may take any time."""
    _activities.append((name, timed))
    try:
        yield
    finally:
        _activities.pop()


@contextmanager
def watch_ranks(hang_seconds: float | None = 300.0) -> Iterator[None]:
    """When a rank raises or dies within the block, end the others promptly with the cause.

    A `UserError` is raised on all ranks; for any other cause the others print it and exit with
    status 1. So do they once a rank has hung for `hang_seconds`. All ranks must enter.
    """
    if world_size() == 1:
        yield
        return
    watchdog, cause = _Watchdog(hang_seconds), ""
    try:
        yield
    except UserError as error:
        cause = f"{_MISTAKE}{error}"
        raise
    except (Exception, KeyboardInterrupt) as error:
        # A collective's error is the symptom of a peer's failure, whose cause is on its way.
        if isinstance(error, RuntimeError) and watchdog.received.wait(2) and watchdog.cause:
            if watchdog.cause.startswith(_MISTAKE):
                raise UserError(watchdog.cause.removeprefix(_MISTAKE)) from None
            raise SystemExit(watchdog.report()) from None
        cause = f"rank {rank()} raised {type(error).__name__}: {error}"
        raise
    finally:
        watchdog.close(cause)


class _Heartbeat(NamedTuple):
    number: int
    host: str
    activity: str
    place: str
    seconds: float
    """In the activity, if that is timed."""
    monitors: bool
    """Whether the rank reads all ranks' heartbeats."""


class _Watchdog:
    """One rank's threads for the ring and the heartbeats. They may end the process."""

    def __init__(self, hang_seconds: float | None) -> None:
        self.cause, self.received = "", threading.Event()
        self._limit, self._group, self._main = hang_seconds, gloo_group(), threading.get_ident()
        self._closed, self._sent = threading.Event(), threading.Lock()
        self._silence: dict[int, tuple[_Heartbeat, float]] = {}
        self._warned = False
        self._threads: list[threading.Thread] = []
        shared: Any = dist.distributed_c10d._get_default_store()
        self._start(self._beat, shared.clone())  # The main thread may wait on its own connection.
        self._start(self._receive)

    def report(self) -> int:
        """Print the cause that another rank sent, and return the exit status for it."""
        _write(f"Rank {rank()} is stopping: {self.cause.removeprefix(_MISTAKE)}")
        return 2 if self.cause.startswith(_MISTAKE) else 1

    def close(self, cause: str) -> None:
        """Send this rank's own failure, if it has one, and wait briefly for its neighbours."""
        self._closed.set()
        self._start(self._send, cause or self.cause)
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        """In a thread of its own, since a peer or the store may hang and never answer."""
        thread = threading.Thread(target=work, args=arguments, name="recsys-watchdog", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _send(self, cause: str) -> None:
        text = cause.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        if self._sent.acquire(blocking=False):
            with suppress(RuntimeError):  # The next rank may be the one that died.
                message = torch.frombuffer(bytearray(text), dtype=torch.uint8)
                dist.send(message, (rank() + 1) % world_size(), self._group, _TAG)

    def _receive(self) -> None:
        previous = (rank() - 1) % world_size()
        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, previous, self._group, _TAG)
            self.cause = message.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self.cause = f"rank {previous} died (it was killed, ran out of memory or lost its link)"
        self.received.set()
        if self.cause:
            self._start(self._send, self.cause)
            # A rank that waits in a collective for a peer that is still there never gets an error.
            if not self._closed.wait(_GRACE_SECONDS):
                os._exit(self.report())

    def _beat(self, store: Any) -> None:
        """Time is counted in heartbeats, so that a job that is suspended whole sees no hang."""
        store.set_timeout(timedelta(seconds=WARNING_SECONDS))
        keys = [f"recsys/heartbeat/{other}" for other in range(world_size())]
        monitors = int(os.environ.get("LOCAL_RANK", rank())) < _MONITORS_ON_A_MACHINE
        number, last, seconds, host = 0, None, 0.0, socket.gethostname()
        with suppress(RuntimeError):  # The store has gone with its launcher, and so will this rank.
            while not number or not self._closed.wait(HEARTBEAT_SECONDS):
                name, timed = now = _activities[-1]
                seconds = seconds + HEARTBEAT_SECONDS if timed and now is last else 0.0
                number, last = number + 1, now
                beat = _Heartbeat(number, host, name, _place_of(self._main), seconds, monitors)
                store.set(keys[rank()], json.dumps(beat))
                if monitors and store.check(keys):
                    self._check([_Heartbeat(*json.loads(it)) for it in store.multi_get(keys)])
            store.delete_key(keys[rank()])

    def _check(self, beats: list[_Heartbeat]) -> None:
        """The first monitor that isn't silent speaks. The others end the job a little later."""
        for other, beat in enumerate(beats):
            last, seconds = self._silence.get(other, (None, 0.0))
            self._silence[other] = beat, (seconds + HEARTBEAT_SECONDS) * (beat == last)
        soon = min(WARNING_SECONDS, self._limit or WARNING_SECONDS)
        silent = {other: its for other, (_, its) in self._silence.items() if its >= soon / 2}
        seconds = max(silent.values() or [beat.seconds for beat in beats])
        first = next(other for other, it in enumerate(beats) if it.monitors and other not in silent)
        delay = 0 if first == rank() else 3 * HEARTBEAT_SECONDS
        if seconds < soon:
            self._warned = False
        elif self._limit is not None and seconds >= self._limit + delay:
            end = f"Ending the job, at hang_seconds={self._limit:g}."
            _write(f"Error: {_describe_hang(beats, list(silent), seconds)} {end}")
            os._exit(1)
        elif first == rank() and not self._warned:
            self._warned = True
            end = f" The job ends at hang_seconds={self._limit:g}." if self._limit else ""
            _write(f"Warning: {_describe_hang(beats, list(silent), seconds)}{end}")


def _place_of(thread: int) -> str:
    """The thread's innermost line of the package or of the user's own code."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    lines = [(Path(frame.f_code.co_filename), line, frame.f_code.co_name) for frame, line in frames]

    def is_telling(file: Path) -> bool:
        if file.name.startswith("<"):  # Such as Python's frozen modules.
            return False
        if file.is_relative_to(Path(__file__).parents[1]):
            return file.parent != Path(__file__).parent
        return not file.is_relative_to(sys.prefix) and not file.is_relative_to(sys.base_prefix)

    file, line, function = next((it for it in lines if is_telling(it[0])), lines[0])
    return f"{file.name}:{line} in {function}"


def _describe_hang(beats: list[_Heartbeat], silent: list[int], seconds: float) -> str:
    if silent:
        return " ".join(
            f"Rank {other} on {beats[other].host} has been silent for {seconds:.0f} s. It was last "
            f"{beats[other].activity}, at {beats[other].place}."
            for other in silent[:_MOST_NAMED]
        )
    places = defaultdict(list)
    for other, beat in enumerate(beats):
        places[f"{beat.activity}, at {beat.place}"].append(f"{other} on {beat.host}")
    lines = [f"The job has not moved for {seconds:.0f} s."]
    for place, ranks in sorted(places.items(), key=lambda item: len(item[1])):
        more = f" and {len(ranks) - 1} more are" if ranks[1:] else " is"
        lines.append(f"Rank {ranks[0]}{more} {place}.")
    return " ".join(lines)


def _write(text: str) -> None:
    sys.stderr.write(f"{text}\n")
    sys.stderr.flush()
