"""The cache folder, which holds what is made from input files, and its keys."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import pooch
from filelock import FileLock

from recsys.storage import discard_drafts, drafting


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
        discard_drafts(folder.parent, folder.name)
        shutil.rmtree(folder, ignore_errors=True)
        with drafting(folder) as draft:
            draft.mkdir()
            build(draft)
            _note_sizes(draft)
    return folder


def _note_sizes(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    (folder / "sizes.json").write_text(json.dumps(sizes))


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes.json").read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
