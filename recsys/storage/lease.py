"""One holder at a time, on any file system or store. It needs no lock, only exclusive creation.

A holder has a file `<stem>.lease-<n>`, which it rewrites every few seconds. On the holder's own
machine its process says whether it lives; elsewhere, whether the file keeps changing.
"""

import glob
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from recsys.storage.paths import Address
from recsys.storage.stores import StoreError

BEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0


class Held(Exception):
    """By whom, in a few words."""


class Lease:
    """An exclusive claim that lasts while its holder keeps renewing it."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._file: Path | None = None
        self._token = uuid.uuid4().hex
        self._released, self._writing = threading.Event(), threading.Lock()
        self.is_lost = False
        """Whether another has taken over, because this process was stalled."""

    def acquire(self) -> None:
        """Raises `Held`. Finding that a holder on another machine has died takes a while."""
        old = self._files()
        for file in old:
            if holder := self._living_holder(file):
                raise Held(holder)
        number = max(map(_number_of, old), default=0) + 1
        file = self._stem.with_name(f"{self._stem.name}.lease-{number}")
        try:
            _create(file, self._record(0))
        except FileExistsError:
            raise Held("one that started just now") from None
        if set(self._files()) - {file, *old}:
            _remove(file)
            raise Held("one that started just now")
        for dead in old:
            _remove(dead)
        self._file, self._released, self.is_lost = file, threading.Event(), False
        threading.Thread(target=self._renew, args=(file, self._released), daemon=True).start()

    def check(self) -> bool:
        """Whether it is still held, as of now."""
        self.is_lost = self._file is None or not self._is_mine(self._file)
        return not self.is_lost

    def release(self) -> None:
        self._released.set()
        with self._writing, suppress(OSError, StoreError):
            if self._file is not None and self.check():
                _remove(self._file)
        self._file = None

    def _is_mine(self, file: Path) -> bool:
        """Numbers start again once a lease has been released, so the name doesn't tell."""
        with suppress(FileNotFoundError):
            newest = max(self._files(), key=_number_of, default=None)
            return newest == file and self._token.encode() in file.read_bytes()
        return False

    def _files(self) -> list[Path]:
        return list(self._stem.parent.glob(f"{glob.escape(self._stem.name)}.lease-[0-9]*"))

    def _record(self, beat: int) -> str:
        process, folder = psutil.Process(), _identity(self._stem.parent)
        mine = {"host": socket.gethostname(), "pid": process.pid, "began": _start_of(process)}
        mine |= {"machine": _machine(), "folder": folder, "token": self._token}
        return json.dumps(mine | {"beat": beat}).ljust(512)

    def _renew(self, file: Path, released: threading.Event) -> None:
        beat = 0
        while not released.wait(BEAT_SECONDS):
            beat += 1
            with self._writing, suppress(OSError, StoreError):
                if not released.is_set() and self.check():
                    _rewrite(file, self._record(beat))

    def _living_holder(self, file: Path) -> str | None:
        first, deadline = None, time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            try:
                record: Any = json.loads(file.read_bytes())
            except FileNotFoundError:
                return None
            except (json.JSONDecodeError, UnicodeError):
                record = None  # It is being written, or its writer was killed.
            if record is not None:
                who = f"process {record['pid']} on {record['host']}"
                if record["machine"] == _machine():
                    # A copy of the folder has the file too.
                    return (
                        who
                        if record["folder"] == _identity(file.parent) and _lives(record)
                        else None
                    )
                if (first := first or record) != record:
                    return who
            time.sleep(min(0.2, BEAT_SECONDS))
        return None


def _number_of(file: Path) -> int:
    return int(file.name.rpartition("-")[2])


def _identity(folder: Path) -> object:
    return str(folder) if isinstance(folder, Address) else folder.stat().st_ino


def _create(file: Path, record: str) -> None:
    if not isinstance(file, Address):
        with file.open("x") as stream:
            stream.write(record)
        return
    file.create(record.encode())
    with suppress(FileExistsError):
        file.create(record.encode() + b" ")
        file.delete()
        raise StoreError(
            f"{file.bucket} ignores conditional writes, so it can't keep a second job out. "
            "Upgrade the store, or use another."
        )


def _rewrite(file: Path, record: str) -> None:
    if isinstance(file, Address):
        # Should this bring it back, it is harmless: its successor has a higher number.
        return file.put(record.encode())
    with file.open("r+") as stream:
        stream.write(record)


def _remove(file: Path) -> None:
    file.delete() if isinstance(file, Address) else file.unlink(missing_ok=True)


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
