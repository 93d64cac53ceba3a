"""Writing a run's files so that a kill or a power cut leaves the old content or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recsys.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into one message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from None


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            draft.write_text(text, encoding="utf-8")
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
