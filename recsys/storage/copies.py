"""This machine's copies of what lies in a store. The least recently used make room for new ones."""

import fcntl
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recsys.errors import UserError, require
from recsys.storage.atomic import atomic_write, discard_drafts, remove_whole
from recsys.storage.checksums import checksum
from recsys.storage.local import local_dir
from recsys.storage.moving import download
from recsys.storage.paths import Address

_BOUND, _USUAL_GB = "RECSYS_LOCAL_GB", "16"
_MOST_HELD = 4
_held: dict[Path, int] = {}
"""A shared lock on each of the copies that this process asked for last keeps them from going."""


def most_local_bytes() -> int:
    """How many bytes of copies this machine may keep."""
    text, size = os.environ.get(_BOUND) or _USUAL_GB, math.nan
    with suppress(ValueError):
        size = float(text)
    require(0 < size < math.inf, _BOUND, text, "must be a number of gigabytes, above 0.")
    return int(size * 2**30)


def local_copy(
    key: object,
    size: int,
    fill: Callable[[Path], None],
    is_whole: Callable[[Path], bool] = Path.is_dir,
) -> Path:
    """The folder of about `size` bytes that `fill` has filled, now or for an earlier caller."""
    folder = local_dir() / "copies" / checksum(repr(key).encode())
    with _on_this_disk(folder.parent):
        folder.parent.mkdir(exist_ok=True)
        with locked(folder.parent):
            if not (folder.is_dir() and is_whole(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                _make_room(folder.parent, size)
                with atomic_write(folder) as staging:
                    staging.mkdir()
                    fill(staging)
            os.utime(folder)
            _hold(folder)
    return folder


def local_files(
    key: object, objects: Sequence[Path], is_whole: Callable[[Path], bool] = Path.is_dir
) -> Path:
    """Copy objects into one local folder, unless it has these versions of them already."""
    found: dict[str, Any] = {it.name: it.stat() for it in objects}
    versions = sorted((name, status.version) for name, status in found.items())
    size = sum(status.st_size for status in found.values())
    return local_copy(
        (key, versions), size, lambda to: download({it: to / it.name for it in objects}), is_whole
    )


def local_file(path: Path) -> Path:
    """Return a file on this machine: `path` itself, or a copy of the object."""
    return local_files(str(path), [path]) / path.name if isinstance(path, Address) else path


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Against other threads too. Without `wait`, it raises `BlockingIOError`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
        yield
    finally:
        os.close(descriptor)


def _hold(folder: Path) -> None:
    if folder in _held:
        os.close(_held.pop(folder))
    _held[folder] = os.open(folder, os.O_RDONLY)
    fcntl.flock(_held[folder], fcntl.LOCK_SH)
    if len(_held) > _MOST_HELD:
        os.close(_held.pop(next(iter(_held))))


def _make_room(copies: Path, needed: int) -> None:
    discard_drafts(copies)
    oldest_first = sorted(copies.iterdir(), key=lambda it: it.stat().st_mtime_ns)
    sizes = {it: sum(file.stat().st_size for file in it.rglob("*")) for it in oldest_first}
    for folder in oldest_first:
        if sum(sizes.values()) + needed > most_local_bytes():
            with suppress(BlockingIOError), locked(folder, wait=False):
                remove_whole(folder)
                del sizes[folder]


@contextmanager
def _on_this_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not keep a copy in {folder}: {error.strerror or error}. TMPDIR chooses that "
            f"disk, and {_BOUND} how much of it is used."
        ) from None
