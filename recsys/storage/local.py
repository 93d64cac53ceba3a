"""A folder on this machine, for what can't lie in a store."""

import os
import tempfile
from pathlib import Path

from recsys.errors import UserError
from recsys.storage.paths import Address


def local_dir() -> Path:
    """This user's private folder for temporary files."""
    folder = Path(tempfile.gettempdir(), f"recsys-local-{os.getuid()}")
    try:
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
    except OSError as error:
        raise UserError(f"Could not use {folder}: {error.strerror or error}. Set TMPDIR.") from None
    return folder


def on_a_disk(folder: Path) -> Path:
    """The folder itself, or this machine's in place of a store's."""
    return local_dir() if isinstance(folder, Address) else folder
