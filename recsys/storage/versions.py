"""A folder in a store that is replaced in one step.

Each version lies under a name of its own, and `current.json` names the one that counts.
"""

import json
import re
import uuid
from contextlib import suppress
from pathlib import Path

from recsys.storage.moving import delete_all, upload_folder
from recsys.storage.paths import Address

POINTER = "current.json"
_FORMAT = 1
_VERSION = re.compile(r"version-[0-9a-f]{16}")


def current(folder: Path) -> Path:
    """Where the files of `folder` lie: in it, unless it has versions."""
    with suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        if (folder / POINTER).is_file():
            stored = json.loads((folder / POINTER).read_bytes())
            if stored["format"] == _FORMAT and is_version(stored["folder"]):
                return folder / stored["folder"]
    return folder


def is_version(name: str) -> bool:
    """Whether a subfolder's name is that of one of a folder's versions."""
    return bool(_VERSION.fullmatch(name))


def publish_version(files: Path, folder: Address) -> None:
    """All that `folder` held before is deleted afterwards."""
    name = f"version-{uuid.uuid4().hex[:16]}"
    old = [it for it in folder.rglob("*") if it != folder / POINTER]
    folder.pass_fence()
    upload_folder(files, folder / name, fenced=False)
    (folder / POINTER).write_text(json.dumps({"format": _FORMAT, "folder": name}) + "\n")
    delete_all(old)
