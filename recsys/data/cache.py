"""The cache folder, which holds what is made from input files, and its keys."""

import hashlib
import json
import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import pooch

from recsys.data.progress import tell, warn
from recsys.storage import (
    CHECKSUMS_FILE,
    Address,
    AtomicWrite,
    Blocks,
    ChecksumManifest,
    DamagedFileError,
    checksum_of_file,
    discard_drafts_of,
    remove_whole,
    resolve_path,
)
from recsys.storage.lease import Held, Lease
from recsys.storage.migrations import unsealed_sizes
from recsys.storage.moving import delete_all, in_parallel, upload_folder
from recsys.storage.stores import StoreError

_DIGEST = "[0-9a-f]{16}|[0-9a-f]{20}"
_RUNS = "runs"
_SILENT_SECONDS = 5
_ALWAYS_READ_BYTES = 16 * 2**20


def cache_dir() -> Path:
    """`$RECSYS_CACHE_DIR`, or the user's cache folder."""
    return resolve_path(os.environ.get("RECSYS_CACHE_DIR") or pooch.os_cache("recsys")).absolute()


def digest_of(value: object) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def content_digest(files: list[Path]) -> str:
    """One digest of the files' bytes, in order."""
    return digest_of(in_parallel(lambda file: _remembered(file, _sha256), files))


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def has_digest(file: Path) -> bool:
    """Whether `content_digest` needn't read this large file."""
    return (cache_dir() / "digests" / digest_of([_sha256.__name__, *_version(file)])).exists()


def _remembered(file: Path, compute: Callable[[Path], str], ours: bool = False) -> str:
    """A large file is read again only once its inode, size or times have changed."""
    if isinstance(file, Address):
        return _of_object(file, file.stat().version, compute)
    status = file.stat()
    # A file written just now could change again within one tick of the file system's clock.
    settled = ours or time.time() - status.st_ctime > 2
    if status.st_size <= _ALWAYS_READ_BYTES or not settled:
        return compute(file)
    return str(noted([compute.__name__, *_version(file)], lambda: compute(file)))


def _version(file: Path) -> list[object]:
    if isinstance(file, Address):
        return [str(file), file.stat().version]
    status = file.stat()
    return [file.name, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns]


@lru_cache(2**17)
def _of_object(file: Path, version: str, compute: Callable[[Path], str]) -> str:
    return str(noted([compute.__name__, str(file), version], lambda: compute(file)))


def noted(key: object, compute: Callable[[], Any], folder: str = "digests") -> Any:
    """A small value that JSON can hold, computed unless the cache has it under `key`."""
    note = cache_dir() / folder / digest_of(key)
    with suppress(OSError, json.JSONDecodeError, UnicodeError):
        return json.loads(note.read_bytes())
    value = compute()
    with suppress(OSError, StoreError):  # The cache may be read-only.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(value))
    return value


def note_use(run: Path) -> None:
    """Let `recsys cache` know of a run, whose own folder says which data it needs."""
    path = str(run.resolve())
    noted(path, lambda: path, _RUNS)


def runs_noted() -> list[Path]:
    """The run folders that have said that they use the cache."""
    runs = []
    for note in sorted((cache_dir() / _RUNS).glob("[0-9a-f]" * 20)):
        with suppress(OSError, json.JSONDecodeError, UnicodeError):
            runs.append(resolve_path(json.loads(note.read_bytes())))
    return runs


def verify(folder: Path) -> None:
    """Raise `DamagedFileError` unless an entry is as it was made.

    In a store only sizes are compared, and checksums by whoever fetches the files.
    """
    if isinstance(folder, Address):
        found = {it.relative_to(folder).as_posix(): it.stat().st_size for it in folder.rglob("*")}
        for name, size in ChecksumManifest.of(folder).sizes.items():
            if found.get(name) != size:
                raise DamagedFileError(folder / name, f"it should have {size:,} bytes")
        return
    try:
        seal = ChecksumManifest(folder, json.loads(unsealed_sizes(folder).read_bytes()), {})
    except (OSError, ValueError):
        seal = ChecksumManifest.of(folder)
    seal.verify(lambda file: _remembered(file, checksum_of_file))


def is_whole(folder: Path) -> bool:
    """Whether a cache entry exists and passes its checksums."""
    try:
        verify(folder)
    except DamagedFileError:
        return False
    return True


@contextmanager
def holding(folder: Path, wait: bool = True) -> Iterator[None]:
    """For whoever makes or removes the entry. Without `wait`, it raises `Held` if another does."""
    lease, tell_at = Lease(folder), time.monotonic() + _SILENT_SECONDS
    while True:
        try:
            lease.acquire()
            break
        except Held as holder:
            if not wait:
                raise
            if time.monotonic() >= tell_at:
                tell_at = math.inf
                tell(f"Waiting for another job ({holder}), which is making {folder}.")
            time.sleep(0.05 + random.random() / 4)
    try:
        yield
    finally:
        lease.release()


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill `folder`, unless that was done. It appears whole or not at all."""
    if is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with holding(folder):
        try:
            verify(folder)
            return folder
        except DamagedFileError as error:
            if (folder / CHECKSUMS_FILE if isinstance(folder, Address) else folder).exists():
                warn(f"{error} It is made again.")
        discard_drafts_of(folder)
        if folder.exists():  # Its name is the digest of what is being made.
            _remove(folder)
        draft = AtomicWrite.of(folder)
        try:
            draft.path.mkdir()
            build(draft.path)
            _publish(draft)
        finally:
            draft.discard()
    return folder


def is_entry(folder: Path) -> bool:
    """Whether the cache made it. In a store, the name is all that a killed upload has."""
    marks = folder / CHECKSUMS_FILE, folder / "label.json", unsealed_sizes(folder)
    is_named = bool(re.fullmatch(_DIGEST, folder.name)) and folder.is_dir()
    return is_named and (isinstance(folder, Address) or any(it.is_file() for it in marks))


def remove_entry(folder: Path) -> None:
    """Any other folder is left as it is."""
    if is_entry(folder):
        _remove(folder)


def _remove(folder: Path) -> None:
    if isinstance(folder, Address):
        (folder / CHECKSUMS_FILE).unlink()
        delete_all(folder.rglob("*"))
    else:
        remove_whole(folder)


def _publish(draft: AtomicWrite) -> None:
    if not isinstance(draft.target, Address):
        ChecksumManifest.put_on(
            draft.path, checksum_of=lambda it: _remembered(it, checksum_of_file, ours=True)
        )
        return draft.publish()
    ChecksumManifest.put_on(draft.path)
    for array in list(draft.path.glob("*.bin")):
        Blocks.write_for(array)  # For a machine that fetches only some of it.
    upload_folder(draft.path, draft.target, last=CHECKSUMS_FILE)
