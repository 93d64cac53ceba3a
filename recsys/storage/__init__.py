"""Whole-or-nothing writes, with versions and checksums, on a disk or in an object store."""

from recsys.storage.atomic import (
    AtomicWrite,
    atomic_write,
    discard_drafts,
    discard_drafts_of,
    remove_whole,
    sync,
    write_whole,
    writing,
)
from recsys.storage.checksums import (
    CHECKSUMS_FILE,
    Blocks,
    ChecksumManifest,
    checksum,
    checksum_of_file,
    checksums_of,
)
from recsys.storage.formats import DamagedFileError, Format, reading
from recsys.storage.paths import Address, resolve_path

__all__ = [
    "CHECKSUMS_FILE",
    "Address",
    "AtomicWrite",
    "Blocks",
    "ChecksumManifest",
    "DamagedFileError",
    "Format",
    "atomic_write",
    "checksum",
    "checksum_of_file",
    "checksums_of",
    "discard_drafts",
    "discard_drafts_of",
    "reading",
    "remove_whole",
    "resolve_path",
    "sync",
    "write_whole",
    "writing",
]
