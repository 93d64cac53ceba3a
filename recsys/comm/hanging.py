"""Naming a rank that has stopped or is stuck, and ending the job so that its launcher restarts it.

Every rank has a thread that writes to the launcher's store where its main thread stands. A rank is
*silent* if that thread has stopped too, and *stuck* if it stays in one timed activity.
"""

import json
import os
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from recsys.comm.joining import rank, world_size

BEAT_SECONDS = 2.0
WARNING_SECONDS = 40.0
_WATCHERS_ON_A_MACHINE = 2
_MOST_NAMED = 3


class _Activity(NamedTuple):
    name: str
    timed: bool


_activities = [_Activity("starting", False)]


@contextmanager
def activity(name: str, timed: bool = False) -> Iterator[None]:
    """What this rank is doing, such as `saving`. One that is not `timed` may take any time."""
    _activities.append(_Activity(name, timed))
    try:
        yield
    finally:
        _activities.pop()


class _Beat(NamedTuple):
    number: int
    host: str
    activity: str
    place: str
    seconds: float
    """In the activity, if that is timed."""


class Pulse:
    """All ranks must make one. After `limit` seconds of a hang, it ends the process."""

    def __init__(self, limit: float | None) -> None:
        self._limit, self._main = limit, threading.get_ident()
        shared: Any = dist.distributed_c10d._get_default_store()
        self._store = shared.clone()  # The main thread may wait on its own connection.
        self._store.set_timeout(timedelta(seconds=WARNING_SECONDS))
        self._keys = [f"recsys/pulse/{other}" for other in range(world_size())]
        self._watches = int(os.environ.get("LOCAL_RANK", rank())) < _WATCHERS_ON_A_MACHINE
        self._silence: dict[int, tuple[_Beat, float]] = {}
        self._warned = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="recsys-pulse", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(BEAT_SECONDS)

    def _run(self) -> None:
        """Time is counted in beats, so that a job that is suspended as a whole sees no hang."""
        number, current, seconds = 0, None, 0.0
        try:
            while not number or not self._closed.wait(BEAT_SECONDS):
                now, number = _activities[-1], number + 1
                current, seconds = now, (seconds + BEAT_SECONDS) * (now is current and now.timed)
                beat = _Beat(number, socket.gethostname(), now.name, self._place(), seconds)
                self._store.set(self._keys[rank()], json.dumps([*beat, self._watches]))
                if self._watches and self._store.check(self._keys):
                    self._judge([json.loads(it) for it in self._store.multi_get(self._keys)])
            self._store.delete_key(self._keys[rank()])
        except RuntimeError:
            return  # The store has gone with its launcher, and so will this rank.

    def _place(self) -> str:
        """The innermost line of the package or of the user's own code."""
        frames = traceback.walk_stack(sys._current_frames()[self._main])
        lines = [
            (Path(frame.f_code.co_filename), line, frame.f_code.co_name) for frame, line in frames
        ]

        def is_telling(file: Path) -> bool:
            if file.name.startswith("<"):  # Such as Python's frozen modules.
                return False
            if file.is_relative_to(Path(__file__).parents[1]):
                return file.parent != Path(__file__).parent
            return not file.is_relative_to(sys.prefix) and not file.is_relative_to(sys.base_prefix)

        file, line, function = next((it for it in lines if is_telling(it[0])), lines[0])
        return f"{file.name}:{line} in {function}"

    def _judge(self, heard: list[list[Any]]) -> None:
        beats = [_Beat(*its[:-1]) for its in heard]
        for other, beat in enumerate(beats):
            last, seconds = self._silence.get(other, (None, 0.0))
            self._silence[other] = beat, (seconds + BEAT_SECONDS) * (beat == last)
        soon = min(WARNING_SECONDS, self._limit or WARNING_SECONDS)
        silent = {other: its for other, (_, its) in self._silence.items() if its >= soon / 2}
        seconds = max(silent.values() or [beat.seconds for beat in beats])
        first = next(other for other, its in enumerate(heard) if its[-1] and other not in silent)
        if seconds < soon:
            self._warned = False
        elif self._limit is not None and seconds >= self._limit + 3 * BEAT_SECONDS * (
            first != rank()
        ):
            end = f"Ending the job, at hang_seconds={self._limit:g}."
            _write(f"Error: {_account(beats, list(silent), seconds)} {end}")
            os._exit(1)
        elif first == rank() and not self._warned:
            self._warned = True
            end = f" The job ends at hang_seconds={self._limit:g}." if self._limit else ""
            _write(f"Warning: {_account(beats, list(silent), seconds)}{end}")


def _account(beats: list[_Beat], silent: list[int], seconds: float) -> str:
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
