"""We write only over what we wrote. It is known by its content, since a name may be anyone's."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.errors import UserError
from recsys.storage.checksums import checksum_of_file
from recsys.storage.formats import DamagedFileError, Format
from recsys.storage.moving import arrow_file
from recsys.storage.paths import Address

_SIGNATURE = "user.recsys.xxh3"


def require_ours(
    targets: Iterable[Path], is_ours: Callable[[Path], bool], harm: Callable[[Path], str], way: str
) -> None:
    """Call it before replacing or deleting `targets`. `harm` says what would happen to one."""
    for target in targets:
        if target.exists() and not is_ours(target):
            raise UserError(
                f"{harm(target)}. It exists already, and is not known to be recsys's own. "
                f"Move it, or {way}."
            )


def stored_json(path: Path, form: Format, *keys: str) -> dict[str, Any]:
    """The content of a file that `form` wrote with these keys. For any other it is empty."""
    with suppress(DamagedFileError):
        if path.is_file() and holds(path, rb'\A\{\s*"format": \d+,'):
            content = form.read(path)
            return content if content.keys() >= set(keys) else {}
    return {}


def holds(path: Path, pattern: bytes) -> bool:
    """Whether the pattern is found in a file's first 64 KiB."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(pattern, file.read(2**16)))
    return False


def sign(file: Path) -> None:
    """Note its checksum in an extended attribute, where the file system has those."""
    with suppress(OSError):
        os.setxattr(file, _SIGNATURE, checksum_of_file(file).encode())


def require_our_table(path: Path, schema: pa.Schema) -> None:
    """An earlier output is signed and unchanged, or else has these columns, written by Arrow."""

    def is_ours(file: Path) -> bool:
        with suppress(OSError):
            if not isinstance(file, Address):
                return os.getxattr(file, _SIGNATURE).decode() == checksum_of_file(file)
        if file.suffix.lower() == ".csv":
            header = ",".join('"{}"'.format(name.replace('"', '""')) for name in schema.names)
            return holds(file, rb"\A" + re.escape(f"{header}\n".encode()))
        from pyarrow import parquet

        with suppress(OSError, pa.ArrowException), arrow_file(file) as stream:
            stored = parquet.ParquetFile(stream)
            plain = set(stored.metadata.metadata or ()) == {b"ARROW:schema"}
            by_arrow = plain and stored.metadata.created_by.startswith("parquet-cpp")
            theirs, ours = ([(f.name, f.type.id) for f in s] for s in (stored.schema_arrow, schema))
            return by_arrow and theirs == ours
        return False

    require_ours([path], is_ours, "The output would overwrite {}".format, "choose another name")
