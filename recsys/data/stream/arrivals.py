"""Which of a stream's files to read next: whole ones, in name order, that are new or have grown."""

import fcntl
import os
import re
import signal
import time
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from recsys.data.progress import tell, warn
from recsys.data.readers.files import Listing, find_files
from recsys.data.readers.files.walk import identity, split_pattern
from recsys.data.readers.lines import TextFile, UnreadableError
from recsys.data.stream.contents import UNKNOWN, Contents, Match, Stamp, key_of
from recsys.errors import SettingError, UserError
from recsys.storage import Address, resolve_path
from recsys.storage.versions import current

POLL_SECONDS = 0.2
QUIET_SECONDS = 2.0
"""When following, a file must stay unchanged for so long."""
CUT_SECONDS = 60.0
"""Or for so long, if it doesn't end as a whole file of its kind does."""
_STORE_SECONDS = 1.0
"""Between two listings of a store, which charges for each."""
_UNFINISHED = (".part", ".partial", ".filepart", ".temp")
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh")
_POSTED = re.compile(r"events-\d{12}\.jsonl")
"""A file of `recsys serve --events`. It is no copy of another, even if it begins alike."""
_OUR_FOLDERS = (("config.yaml", "plan.json"), ("model.json", "encoder/encoder.json"))
"""The files that mark a run, and an export."""


class Arrival(NamedTuple):
    """A file that a stream has yet to read, in whole or in part."""

    name: str
    """Below the stream's folder, so that the folder may move."""
    listing: Listing
    match: Match
    problem: str = ""
    """Why it can't be read."""


class Arrivals:
    """One rank looks at the folder."""

    def __init__(self, pattern: str, others: list[Path], follow: bool, known: Contents) -> None:
        """`others` serve other settings."""
        self._pattern, self._others, self._follow, self._known = pattern, others, follow, known
        self.passed: dict[int, tuple[int, int]] = {}
        """By `key_of` their names, the size and time of the files that need no other look."""
        self._begun: tuple[Path, int | None] | None = None
        self._put_off: set[Path] = set()
        self._queue: deque[Path] = deque()
        self._listing, self._root, self._next_look = Listing([]), Path(), 0.0
        self._since: dict[Path, tuple[tuple[int, int], float]] = {}
        self._told: set[str] = set()

    @property
    def is_waiting_for_one(self) -> bool:
        """Whether a file is there, and not yet known to be whole."""
        return bool(self._queue)

    def resume(self, name: str, begun: Stamp) -> None:
        """Put the file that a run had begun first, wherever it is now."""
        self._look()
        named = [path for path in self._queue if key_of(self._name(path)) == begun.name]
        for path in dict.fromkeys([*named, *self._queue]):
            with suppress(FileNotFoundError):
                found = self._arrival(path).match
                if found.extends and found.earlier and found.earlier.digest == begun.digest:
                    # Rows that it has gained come afterwards, or they would change the shuffle.
                    has_grown = not (found.is_copy or found.was_cut or begun.head == UNKNOWN)
                    self._begun = path, begun.length if has_grown else None
                    break
        else:
            self._begun = (named[0], None) if named else None
        if self._begun:
            self._queue.remove(self._begun[0])
            self._queue.appendleft(self._begun[0])
        else:
            warn(
                f"The run stopped in the middle of {self._root / name}, which is gone. It goes on "
                "without the rest of its rows, unless it is put back."
            )

    def next(self) -> Arrival | bool:
        """The next file, or else whether one may still come."""
        if not self._queue and time.monotonic() >= self._next_look:
            self._look()
        while self._queue:
            try:
                if not self._is_whole(self._queue[0]):
                    return True
                if arrival := self._take(self._queue.popleft()):
                    return arrival
            except FileNotFoundError:
                self._queue.popleft()  # It has been renamed, or withdrawn.
            except OSError as error:
                raise UserError(f"A file of {self._root} can't be read: {error}.") from None
        return self._follow

    def _look(self) -> None:
        began = time.monotonic()
        try:
            self._listing = find_files(self._pattern, "path")
        except (SettingError, FileNotFoundError) as error:
            if not (self._follow or self._known.by_name):
                raise
            if self._known.by_name and not self._next_look and isinstance(error, SettingError):
                warn(str(error.under("data")))
            self._listing = Listing([])
        self._root = split_pattern(resolve_path(self._pattern))[0]
        for note in self._listing.notes:
            if not self._next_look or "unreadable" in note:
                self._tell_once(note)
        # Anew each time, since a new file may get the inode of one that has been replaced.
        others = set()
        for path in self._others:
            with suppress(OSError):
                others.add(identity(path.resolve().stat()))
        since, self._since, self._put_off = self._since, {}, set()
        is_ours = cache(_is_ours)
        for path in self._listing.files:
            if not (state := self._state_if_new(path, others)):
                continue
            folders = path.parents[: len(path.parts) - len(self._root.parts) - 1]
            if ours := next(filter(is_ours, reversed(folders)), None):
                self._tell_once(f"Passed over as a run or an export: {ours}.")
            else:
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
        state = _state_of(status)
        if identity(status) in others or state == self.passed.get(key_of(self._name(path))):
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
        if self._since[path][0] != (state := _state_of(status)):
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
        is_begun = self._begun is not None and self._begun[0] == path
        most, self._begun = self._begun[1] if self._begun and is_begun else None, None
        try:
            state = _state_of(path.stat())
            arrival = self._arrival(path, most or self._whole_lines(path, is_begun))
        except FileNotFoundError:
            return None
        stamp, earlier, extends, *_ = arrival.match
        if earlier and not (extends or is_begun or path in self._put_off):
            # If this is a rotated log, what it held is about to turn up under a later name.
            self._put_off.add(path)
            self._queue.append(path)
            return None
        if most:
            self._queue.appendleft(path)
        else:
            self.passed[stamp.name] = state
        self._known.add(stamp, earlier if earlier != stamp else None)
        return arrival

    def _whole_lines(self, path: Path, is_begun: bool) -> int | None:
        """The length without the last line, if this is the newest file and seems cut just now."""
        if self._follow or self._queue or is_begun or isinstance(path, Address):
            return None
        with suppress(PermissionError), path.open("rb") as file:
            status, start = os.fstat(file.fileno()), file.read(4)
            file.seek(max(0, status.st_size - 2**16))
            tail = file.read(status.st_size - file.tell())
            _, end, rest = tail.rpartition(b"\n")
            is_text = not start.startswith((b"PAR1", *_COMPRESSED)) and b"\0" not in tail
            if is_text and end and rest.strip() and time.time() - status.st_mtime < CUT_SECONDS:
                self._tell_once(
                    f"Warning: {path} has just been written, and its last line has no line end. "
                    f"The next job takes that line, once it has one or is {CUT_SECONDS:g} s old."
                )
                return status.st_size - len(rest)
        return None

    def _arrival(self, path: Path, most: int | None = None) -> Arrival:
        """Of the first `most` bytes of its content."""
        name, values = self._name(path), self._listing.partitions.get(path, {})
        partition = key_of(repr(sorted(values.items()))) if values else 0
        if posted := _POSTED.match(path.name):
            partition = key_of(posted[0])
        size, modified = _state_of(path.stat())
        stamp, problem = Stamp(key_of(name), partition, size, UNKNOWN if most else modified), ""
        names = map(key_of, (name, re.sub(r"\.(gz|zst|bz2)$", "", name)))
        namesake = next(filter(None, map(self._known.by_name.get, names)), None)
        try:
            found = self._known.match(path, stamp, namesake, most)
        except UnreadableError as error:
            path.stat()  # It may be gone instead.
            found, problem = self._known.rewritten(stamp, namesake), str(error)
        listing = Listing([path], {path: values} if values else {}, [], {path: found.stamp.length})
        return Arrival(name, listing, found, problem)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            tell(text)


def _state_of(status: os.stat_result) -> tuple[int, int]:
    """A store's times are in whole seconds, so an object's version stands in."""
    return status.st_size, status.st_ctime_ns >> 1 if status.st_dev < 0 else status.st_mtime_ns


def _is_ours(folder: Path) -> bool:
    folder = current(folder)
    return any(all((folder / name).is_file() for name in names) for names in _OUR_FOLDERS)


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease then. It knows only of this machine, and of the user's files."""
    with suppress(PermissionError), path.open("rb") as file:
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
    if not os.access(path, os.R_OK):
        return True  # Reading it will say so.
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
