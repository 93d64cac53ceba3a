"""Files and folders that appear whole or not at all.

Whatever is stored is first written under a hidden name beside its target, and renamed once it is
on the disk. So a kill or a power cut leaves the old content or the new. What is meant for a store
is written to a temporary folder, and uploaded.
"""

import ctypes
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from recsys.errors import UserError
from recsys.storage.local import local_dir
from recsys.storage.moving import upload
from recsys.storage.paths import Address
from recsys.storage.versions import publish_version

_STAGING = ".partial-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into one message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from None


@dataclass(frozen=True)
class AtomicWrite:
    """A file or folder on its way to `target`. Several processes may fill one."""

    target: Path
    path: Path

    @classmethod
    def of(cls, target: Path) -> "AtomicWrite":
        """Nothing is at `path` yet. It is unique: a killed job may still write to an older one."""
        folder, name = _staged_as(target)
        with writing(target):
            folder.mkdir(parents=True, exist_ok=True)
        return cls(target, folder / f"{_prefix(name)}{uuid.uuid4().hex[:16]}")

    def publish(self, replacing: bool = False) -> None:
        """Take the place of a file, of an empty folder or of nothing.

        If `replacing`, also that of a full folder, which is left under the staging name.
        """
        with writing(self.target):
            if isinstance(self.target, Address):
                return (publish_version if self.path.is_dir() else upload)(self.path, self.target)
            for path in (*self.path.rglob("*"), self.path):
                sync(path)
            if replacing and self.target.is_dir():
                _exchange(self.path, self.target)
            else:
                self.path.replace(self.target)
            sync(self.target.parent)

    def discard(self) -> None:
        _delete(self.path)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder to, which becomes `target` if the block succeeds."""
    staging = AtomicWrite.of(target)
    try:
        yield staging.path
        staging.publish()
    finally:
        staging.discard()


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file atomically."""
    content = content.encode() if isinstance(content, str) else content
    if isinstance(path, Address):
        return path.write_bytes(content)
    with atomic_write(path) as staging, writing(path):
        staging.write_bytes(content)


def remove_whole(path: Path) -> None:
    """Delete a folder so that no part of it is ever seen under its name."""
    staging = AtomicWrite.of(path)
    with writing(path):
        path.rename(staging.path)
    staging.discard()


def discard_drafts(folder: Path) -> None:
    """Delete what killed jobs left in `folder`."""
    for path in drafts_in(folder):
        _delete(path)


def discard_drafts_of(target: Path) -> None:
    """Delete what interrupted writes of `target` have left."""
    folder, name = _staged_as(target)
    for path in folder.glob(f"{glob.escape(_prefix(name))}*"):
        _delete(path)


def drafts_in(folder: Path) -> list[Path]:
    """The unfinished atomic writes in a folder."""
    return list(folder.glob(f"{_STAGING}*"))


def target_of(staging: Path) -> str:
    """The first 50 characters of its name."""
    return staging.name.removeprefix(_STAGING).rpartition("-")[0]


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(one: Path, other: Path) -> None:
    """Swap two names in one step, or in three renames on a file system that can't, such as NFS."""
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    if ctypes.CDLL(None).renameat2(here, bytes(one), here, bytes(other), exchange):
        aside = other.rename(AtomicWrite.of(other).path)
        try:
            one.rename(other)
        except OSError:
            aside.rename(other)
            raise
        aside.rename(one)


def _staged_as(target: Path) -> tuple[Path, str]:
    if isinstance(target, Address):
        return local_dir(), xxhash.xxh3_64_hexdigest(str(target).encode())
    return target.parent, target.name


def _prefix(name: str) -> str:
    # At four bytes a character, this stays within a file name's 255.
    return f"{_STAGING}{name[:50]}-"


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
