"""One holder at a time, on any shared file system. It needs no lock, only exclusive creation.

A holder has a file `<stem>.lease-<n>`, which it rewrites every few seconds. On the holder's own
machine its process says whether it lives; elsewhere, whether the file keeps changing.
"""

import glob
import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

BEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0


class Held(Exception):
    """By whom, in a few words."""


class Lease:
    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._file: Path | None = None
        self._released = threading.Event()
        self.is_lost = False
        """Whether another has taken over, because this process was stalled."""

    def acquire(self) -> None:
        """Raises `Held`. Finding that a holder on another machine has died takes a while."""
        old = self._files()
        for file in old:
            if holder := self._living_holder(file):
                raise Held(holder)
        number = max((int(file.name.rpartition("-")[2]) for file in old), default=0) + 1
        file = self._stem.with_name(f"{self._stem.name}.lease-{number}")
        try:
            with file.open("x") as stream:
                stream.write(self._record(0))
        except FileExistsError:
            raise Held("one that started just now") from None
        if set(self._files()) - {file, *old}:
            file.unlink()
            raise Held("one that started just now")
        for dead in old:
            dead.unlink(missing_ok=True)
        self._file, self._released, self.is_lost = file, threading.Event(), False
        threading.Thread(target=self._renew, args=(file, self._released), daemon=True).start()

    def check(self) -> bool:
        """Whether it is still held, as of now."""
        self.is_lost = self._file is None or self._files() != [self._file]
        return not self.is_lost

    def release(self) -> None:
        self._released.set()
        if self._file is not None and not self.is_lost:
            with suppress(OSError):
                self._file.unlink()
        self._file = None

    def _files(self) -> list[Path]:
        return list(self._stem.parent.glob(f"{glob.escape(self._stem.name)}.lease-[0-9]*"))

    def _record(self, beat: int) -> str:
        process, folder = psutil.Process(), self._stem.parent.stat().st_ino
        mine = {"host": socket.gethostname(), "pid": process.pid, "began": _start_of(process)}
        return json.dumps(mine | {"machine": _machine(), "folder": folder, "beat": beat}).ljust(512)

    def _renew(self, file: Path, released: threading.Event) -> None:
        beat = 0
        while not released.wait(BEAT_SECONDS):
            beat += 1
            try:
                with file.open("r+") as stream:  # It must not make the file again.
                    stream.write(self._record(beat))
            except FileNotFoundError:
                self.is_lost = not released.is_set()
                return
            except OSError:
                continue

    def _living_holder(self, file: Path) -> str | None:
        first, deadline = None, time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            try:
                record: Any = json.loads(file.read_bytes())
            except FileNotFoundError:
                return None
            except ValueError:
                record = None  # It is being written, or its writer was killed.
            if record is not None:
                who = f"process {record['pid']} on {record['host']}"
                if record["machine"] == _machine():
                    # A copy of the folder has the file too.
                    return (
                        who
                        if record["folder"] == file.parent.stat().st_ino and _lives(record)
                        else None
                    )
                if (first := first or record) != record:
                    return who
            time.sleep(min(0.2, BEAT_SECONDS))
        return None


def _machine() -> str:
    """The same wherever process numbers mean the same."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"  # noqa: PTH116


def _start_of(process: psutil.Process) -> int:
    """Since the boot, which no change of the clock moves."""
    return round(100 * (process.create_time() - psutil.boot_time()))


def _lives(record: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(record["pid"])
        same = abs(_start_of(process) - record["began"]) <= 200
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
