"""Whole-or-nothing writes, with versions and checksums, on a disk or in an object store."""

from recsys.storage.atomic import (
    Draft,
    discard_drafts,
    discard_drafts_of,
    drafting,
    remove_whole,
    sync,
    write_whole,
    writing,
)
from recsys.storage.checksums import SEAL, Blocks, Seal, checksum, checksum_of_file, checksums_of
from recsys.storage.formats import DamagedFileError, Format, reading
from recsys.storage.paths import Address, place_of

__all__ = [
    "SEAL",
    "Address",
    "Blocks",
    "DamagedFileError",
    "Draft",
    "Format",
    "Seal",
    "checksum",
    "checksum_of_file",
    "checksums_of",
    "discard_drafts",
    "discard_drafts_of",
    "drafting",
    "place_of",
    "reading",
    "remove_whole",
    "sync",
    "write_whole",
    "writing",
]
