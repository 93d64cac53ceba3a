"""Whole-or-nothing writes, with versions and checksums."""

from recsys.storage.checksums import SEAL, Blocks, Seal, checksum, checksum_of_file, checksums_of
from recsys.storage.drafts import (
    Draft,
    discard_drafts,
    drafting,
    remove_whole,
    require_local,
    sync,
    write_whole,
    writing,
)
from recsys.storage.formats import DamagedFileError, Format, reading

__all__ = [
    "SEAL",
    "Blocks",
    "DamagedFileError",
    "Draft",
    "Format",
    "Seal",
    "checksum",
    "checksum_of_file",
    "checksums_of",
    "discard_drafts",
    "drafting",
    "reading",
    "remove_whole",
    "require_local",
    "sync",
    "write_whole",
    "writing",
]
