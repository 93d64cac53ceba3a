"""Which of a stream's files to read next: whole ones, in name order, that are new or have grown."""

import fcntl
import os
import signal
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from recsys.data.progress import tell, warn
from recsys.data.read.files import Listing, find_files, natural_order
from recsys.data.read.files.walk import identity, split_pattern
from recsys.data.read.lines import TextFile
from recsys.errors import SettingError, UserError
from recsys.storage import Address, place_of

POLL_SECONDS = 0.2
QUIET_SECONDS = 2.0
"""When following, a file must stay unchanged for so long."""
CUT_SECONDS = 60.0
"""Or for so long, if it doesn't end as a whole file of its kind does."""
_STORE_SECONDS = 1.0
"""Between two listings of a store, which charges for each."""
_HEAD_BYTES = 2**20
_UNFINISHED = (".part", ".partial", ".filepart", ".temp")
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh")


class Stamp(NamedTuple):
    size: int
    modified: int
    head: int
    """A checksum of the first bytes."""


class Arrival(NamedTuple):
    name: str
    """Below the stream's folder, so that the folder may move."""
    listing: Listing
    stamp: Stamp


def key_of(name: str) -> int:
    return xxh3_64_intdigest(os.fsencode(name)) >> 1


class Arrivals:
    """One rank looks at the folder."""

    def __init__(
        self,
        pattern: str,
        others: list[Path],
        follow: bool,
        taken: Mapping[int, Stamp],
        latest: str = "",
    ) -> None:
        """`others` serve other settings. `taken` is by `key_of` the names up to `latest`."""
        self._pattern, self._others, self._follow = pattern, others, follow
        self._taken, self._latest = dict(taken), latest
        self._keys = {stamp: key for key, stamp in taken.items()}
        self._passed: dict[int, tuple[int, int]] = {}
        """The size and time of files that have been looked into, and are not to be read."""
        self._queue: deque[Path] = deque()
        self._listing, self._root, self._next_look = Listing([]), Path(), 0.0
        self._since: dict[Path, tuple[tuple[int, int], float]] = {}
        self._told: set[str] = set()

    @property
    def is_waiting_for_one(self) -> bool:
        """Whether a file is there, and not yet known to be whole."""
        return bool(self._queue)

    def resumed(self, name: str) -> Arrival:
        """The file that a run had begun."""
        self._look()
        if not (path := self._root / name).is_file():
            raise UserError(
                f"The run stopped in the middle of {path}, which is gone. Put it back, or put an "
                "empty file in its place to go on without the rest of its rows."
            )
        arrival, then = self._arrival(path), self._taken[key_of(name)]
        if (arrival.stamp.size, arrival.stamp.head) != (then.size, then.head):
            warn(f"{path} has changed. The run goes on after as many rows as it had taken from it.")
        self._taken[key_of(name)], self._keys[arrival.stamp] = arrival.stamp, key_of(name)
        return arrival

    def next(self) -> Arrival | bool:
        """The next file, or else whether one may still come."""
        if not self._queue and time.monotonic() >= self._next_look:
            self._look()
        while self._queue:
            try:
                if not self._is_whole(self._queue[0]):
                    return True
                arrival = self._take(self._queue[0])
            except FileNotFoundError:
                arrival = None  # It has been renamed, or withdrawn.
            except OSError as error:
                raise UserError(f"{self._queue[0]} can't be read: {error.strerror}.") from None
            self._queue.popleft()
            if arrival:
                return arrival
        return self._follow

    def _look(self) -> None:
        began = time.monotonic()
        try:
            self._listing = find_files(self._pattern, "path")
        except (SettingError, FileNotFoundError) as error:
            if not (self._follow or self._taken):
                raise
            if self._taken and not self._next_look and isinstance(error, SettingError):
                warn(str(error.under("data")))
            self._listing = Listing([])
        self._root = split_pattern(place_of(self._pattern))[0]
        for note in self._listing.notes:
            if not self._next_look or "unreadable" in note:
                self._tell_once(note)
        # Anew each time, since a new file may get the inode of one that has been replaced.
        others = set()
        for path in self._others:
            with suppress(OSError):
                others.add(identity(path.resolve().stat()))
        since, self._since = self._since, {}
        for path in self._listing.files:
            if state := self._state_if_new(path, others):
                self._since[path] = (
                    since[path] if since.get(path, [()])[0] == state else (state, began)
                )
        self._queue = deque(self._since)
        # A long listing must not take all of the time.
        least = _STORE_SECONDS * isinstance(self._root, Address)
        self._next_look = began + max(least, 5 * (time.monotonic() - began)) * self._follow

    def _state_if_new(self, path: Path, others: set[tuple[int, int]]) -> tuple[int, int] | None:
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        state, key = (status.st_size, status.st_mtime_ns), key_of(self._name(path))
        known = self._taken.get(key, ())[:2], self._passed.get(key)
        if identity(status) in others or state in known:
            return None
        if path.suffix in _UNFINISHED and not self._pattern.endswith(path.suffix):
            if not self._next_look:
                self._tell_once(f"Passed over as unfinished: {path}.")
            return None
        return state

    def _is_whole(self, path: Path) -> bool:
        if isinstance(path, Address):
            return True  # An object appears all at once.
        status, now = path.stat(), time.monotonic()
        if self._since[path][0] != (state := (status.st_size, status.st_mtime_ns)):
            self._since[path] = state, now
        quiet = now - self._since[path][1]
        if _is_open_for_writing(path):
            if quiet >= QUIET_SECONDS:
                self._tell_once(f"Waiting for {path}, which a process has open for writing.")
            return False
        if not self._follow or quiet < QUIET_SECONDS:
            return not self._follow
        if max(quiet, time.time() - status.st_mtime) < CUT_SECONDS and not _ends_well(path):
            self._tell_once(f"Waiting up to {CUT_SECONDS:g} s for {path}, which seems cut short.")
            return False
        return True

    def _take(self, path: Path) -> Arrival | None:
        name, _, stamp = arrival = self._arrival(path)
        then = self._taken.get(key := key_of(name))
        self._passed[key] = stamp[:2]
        if then is not None and (stamp.size < then.size or _head_of(path, then.size) != then.head):
            warn(f"{path} has been rewritten since it was read, and is not read again.")
            return None
        if then is None and self._was_renamed(stamp):
            tell(f"{path} has been trained on under another name, and is not read again.")
            return None
        del self._passed[key]
        self._taken[key], self._keys[stamp] = stamp, key
        if then is not None:
            if stamp.size == then.size:
                return None
            warn(f"{path} has grown since it was read. Its new rows are trained on now.")
        elif natural_order(name) < natural_order(self._latest):
            warn(f"{path} came after {self._latest}, whose name is later. It is trained on now.")
        else:
            self._latest = name
        return arrival

    def _was_renamed(self, stamp: Stamp) -> bool:
        """A rename keeps the time of writing. Under the old name is nothing, or another file."""
        if (key := self._keys.get(stamp)) is None:
            return False
        olds = (path for path in self._listing.files if key_of(self._name(path)) == key)
        return not any(path.exists() and self._arrival(path).stamp == stamp for path in olds)

    def _arrival(self, path: Path) -> Arrival:
        status, partitions = path.stat(), self._listing.partitions
        stamp = Stamp(status.st_size, status.st_mtime_ns, _head_of(path, status.st_size))
        listing = Listing([path], {path: partitions[path]} if path in partitions else {})
        return Arrival(self._name(path), listing, stamp)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            tell(text)


def _head_of(path: Path, size: int) -> int:
    with path.open("rb") as file:
        return xxh3_64_intdigest(file.read(min(size, _HEAD_BYTES))) >> 1


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease then. It knows only of this machine, and of the user's files."""
    with path.open("rb") as file:
        try:
            # A writer that comes now would send SIGIO, which kills.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not _is_remote(path)
    return False


def _is_remote(path: Path) -> bool:
    """NFS and SMB refuse a lease in the same words when there is no writer."""
    device = path.stat().st_dev
    here = f"{os.major(device)}:{os.minor(device)}".encode()
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    kinds = (mount[mount.index(b"-") + 1] for mount in mounts if mount[2] == here)
    return next(kinds, b"").startswith((b"nfs", b"cifs", b"smb"))


def _ends_well(path: Path) -> bool:
    """Text ends with its line, and Parquet with its footer. Compressed files are unpacked."""
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(max(0, path.stat().st_size - 4))
        end = file.read()
    if start.startswith(_COMPRESSED):
        return _unpacks(path)
    return end == b"PAR1" if start == b"PAR1" else end.rstrip(b"\0").endswith((b"\n", b"\r"))


def _unpacks(path: Path) -> bool:
    try:
        deque(TextFile(path).blocks(), maxlen=0)
    except UserError:
        return False
    return True
