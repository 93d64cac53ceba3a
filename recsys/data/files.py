"""Finding input files, and the cache folder that holds what is made from them."""

import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pooch
from filelock import FileLock

from recsys.errors import SettingError, UserError, suggest

_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e).*|.*\.(md|crc)", re.IGNORECASE)


def find_files(pattern: str, key: str) -> list[Path]:
    """The files of a path, folder or glob, in natural order. `key` names the setting."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = set()
    for match in matches:
        if match.is_dir():
            files.update(_data_files(match))
        elif match.is_file() and not _NOT_DATA.fullmatch(match.name):
            files.add(match)
    if not files or not pattern:
        raise SettingError(key, pattern, _why_nothing(path))
    return sorted(files, key=lambda file: natural_order(str(file)))


def _data_files(folder: Path) -> list[Path]:
    return [
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(map(_NOT_DATA.fullmatch, file.relative_to(folder).parts))
    ]


def _why_nothing(path: Path) -> str:
    if path.is_dir():
        return "the folder holds no data files"
    if path.exists():
        return "not a regular file; save the data to one first"
    nearby = sorted(file.name for file in path.parent.glob("[!.]*"))
    hint = f" {suggest(path.name, nearby, most=8)}" if nearby else ""
    return f"no such file in {path.parent.absolute()}.{hint}"


def natural_order(text: str) -> tuple[list[Any], str]:
    """A sort key that puts `day_2` before `day_10`."""
    pieces = re.split(r"([0-9]{1,30})", text.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], text


def cache_dir() -> Path:
    return (
        Path(os.environ.get("RECSYS_CACHE_DIR") or pooch.os_cache("recsys")).expanduser().absolute()
    )


def digest_of(value: object) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def content_digest(files: list[Path]) -> str:
    return digest_of([_file_digest(file) for file in files])


def _file_digest(file: Path) -> str:
    """SHA-256, remembered for as long as the file's inode and times stay the same."""
    status = file.stat()
    stamp = (str(file.resolve()), status.st_ino, status.st_size, status.st_ctime_ns)
    note = cache_dir() / "digests" / digest_of([*stamp, status.st_mtime_ns])
    if note.exists() and len(known := note.read_text()) == 64:
        return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    # A file written just now could change again within one tick of the file system's clock.
    if time.time() - status.st_ctime > 2:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill `folder`, unless that was done. It appears whole or not at all."""
    if _is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if _is_whole(folder):
            return folder
        partial = folder.with_suffix(".partial")
        for remains in (partial, folder):
            shutil.rmtree(remains, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            _seal(partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _seal(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    (folder / "sizes.json").write_text(json.dumps(sizes))
    for file in (*files, folder / "sizes.json"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes.json").read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def read_manifest(file: Path, version: int) -> dict[str, Any]:
    """A stored JSON object whose `format` is at most `version`."""
    try:
        stored = json.loads(file.read_text())
        newer = stored["format"] > version
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is missing or damaged: {error}") from None
    if newer:
        raise UserError(
            f"{file} has format {stored['format']}, and this release reads up to format "
            f"{version}. Upgrade recsys to open it."
        )
    return stored
