"""Files and folders that appear whole or not at all, their versions and their checksums.

Whatever is stored is first written under a hidden name beside its target, and renamed once it is
on the disk. So a kill or a power cut leaves the old content or the new.
"""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from recsys.errors import UserError

_DRAFT = ".partial-"


class DamagedFileError(UserError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"{self.path} is damaged or missing: {self.problem}."


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into one message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from None


@dataclass(frozen=True)
class Draft:
    """A file or folder on its way to `target`. Several processes may fill one."""

    target: Path
    path: Path

    @classmethod
    def of(cls, target: Path) -> "Draft":
        """Nothing is at `path` yet. It is unique: a killed job may still write to an older one."""
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        return cls(target, target.parent / f"{_prefix(target.name)}{uuid.uuid4().hex[:16]}")

    def publish(self) -> None:
        """Take the place of a file, of an empty folder or of nothing."""
        with writing(self.target):
            for path in (*self.path.rglob("*"), self.path):
                sync(path)
            self.path.replace(self.target)
            sync(self.target.parent)

    def discard(self) -> None:
        _delete(self.path)


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder to, which becomes `target` if the block succeeds."""
    draft = Draft.of(target)
    try:
        yield draft.path
        draft.publish()
    finally:
        draft.discard()


def write_whole(path: Path, text: str) -> None:
    with drafting(path) as draft, writing(path):
        draft.write_text(text, encoding="utf-8")


def remove_whole(path: Path) -> None:
    """Delete a folder so that no part of it is ever seen under its name."""
    draft = Draft.of(path)
    with writing(path):
        path.rename(draft.path)
    draft.discard()


def discard_drafts(folder: Path, name: str | None = None) -> None:
    """Delete what killed jobs left in `folder`: all drafts, or those of one name."""
    for path in folder.glob(f"{glob.escape(_prefix(name)) if name else _DRAFT}*"):
        _delete(path)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prefix(name: str) -> str:
    # At four bytes a character, this stays within a file name's 255.
    return f"{_DRAFT}{name[:50]}-"


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@dataclass(frozen=True)
class Format:
    """The version of one kind of stored thing. A release reads its own and all earlier ones."""

    version: int

    def require_readable(self, found: object, source: str | Path) -> None:
        if type(found) is not int or not 1 <= found <= self.version:
            raise UserError(
                f"{source} has format {found!r}, and this release reads formats up to "
                f"{self.version}. Upgrade recsys to open it."
            )

    def write(self, path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
        """Store a JSON object, with the version under `format`. Dataclasses become objects."""
        stamped = {"format": self.version, **content}
        write_whole(path, json.dumps(stamped, indent=indent, default=vars) + "\n")

    def read(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except PermissionError as error:
            raise UserError(f"Could not read {path}: {error.strerror}.") from None
        except OSError as error:
            raise DamagedFileError(path, error.strerror or str(error)) from None
        except ValueError:
            raise DamagedFileError(path, "it is not JSON") from None
        found = content.get("format") if isinstance(content, dict) else None
        if type(found) is not int or found < 1:
            raise DamagedFileError(path, "it names no format")
        self.require_readable(found, path)
        return content


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksums_of(folder: Path) -> dict[str, str]:
    """The checksum of every file below `folder`, by its relative path."""
    checksums = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest = xxhash.xxh3_64()
        with path.open("rb") as file:
            while data := file.read(1 << 20):
                digest.update(data)
        checksums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return checksums
