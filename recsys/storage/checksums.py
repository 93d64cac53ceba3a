"""Telling that stored bytes are still the ones that were written. All checksums are XXH3-64."""

import hashlib
import os
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from recsys.storage.formats import DamagedFileError, Format, reading

CHECKSUMS_FILE = "checksums.json"
_FORMAT = Format(1)
BLOCK_BYTES = 2**16


def checksum(data: bytes | memoryview) -> str:
    """The checksum of some bytes, in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(data)


def checksum_of_file(path: Path) -> str:
    """The checksum of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def checksums_of(folder: Path) -> dict[str, str]:
    """The checksum of every file below `folder`, by its relative path."""
    return {name: checksum_of_file(folder / name) for name in _files_in(folder)}


def _files_in(folder: Path) -> list[str]:
    return [p.relative_to(folder).as_posix() for p in sorted(folder.rglob("*")) if p.is_file()]


@dataclass(frozen=True)
class ChecksumManifest:
    """A folder's `checksums.json`: the size and checksum of each of its files."""

    folder: Path
    sizes: dict[str, int]
    checksums: dict[str, str]

    @classmethod
    def put_on(
        cls,
        folder: Path,
        by_blocks: Collection[str] = (),
        checksum_of: Callable[[Path], str] = checksum_of_file,
    ) -> None:
        """The files named in `by_blocks` get a size alone, and `Blocks` of their own."""
        for name in by_blocks:
            Blocks.write_for(folder / name)
        names = _files_in(folder)
        sizes = {name: (folder / name).stat().st_size for name in names}
        sums = {name: checksum_of(folder / name) for name in names if name not in by_blocks}
        _FORMAT.write(folder / CHECKSUMS_FILE, {"sizes": sizes, "checksums": sums}, indent=1)

    @classmethod
    def of(cls, folder: Path) -> "ChecksumManifest":
        stored = _FORMAT.read(folder / CHECKSUMS_FILE)
        sizes, checksums = stored.get("sizes"), stored.get("checksums")
        if not (isinstance(sizes, dict) and isinstance(checksums, dict)):
            raise DamagedFileError(folder / CHECKSUMS_FILE, "it lists no files")
        return cls(folder, sizes, checksums)

    def blocks(self) -> dict[Path, "Blocks"]:
        """For each file that `verify` checks by its size alone."""
        paths = (self.folder / name for name in self.sizes if name not in self.checksums)
        return {path: Blocks(path) for path in paths}

    def verify(self, checksum_of: Callable[[Path], str] = checksum_of_file) -> None:
        for name, size in self.sizes.items():
            with reading(path := self.folder / name):
                if (found := path.stat().st_size) != size:
                    raise DamagedFileError(path, f"it has {found:,} bytes instead of {size:,}")
        for name, expected in self.checksums.items():
            with reading(path := self.folder / name):
                if checksum_of(path) != expected:
                    raise DamagedFileError(path, "it fails its checksum")


class Blocks:
    """A file too large to verify at once: `<name>.blocks` has a checksum for each 64 KiB."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path):
            # Read, not mapped, so that verified bytes don't count as the process's memory.
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._expected = np.fromfile(f"{path}.blocks", "<u8")
        self._verified = bytearray(len(self._expected))

    @staticmethod
    def write_for(path: Path) -> None:
        with path.open("rb") as file:
            blocks = iter(partial(file.read, BLOCK_BYTES), b"")
            np.fromiter(map(xxhash.xxh3_64_intdigest, blocks), "<u8").tofile(f"{path}.blocks")

    def verify(self, start: int, length: int) -> None:
        """No block is read twice."""
        for block in range(start // BLOCK_BYTES, -(-(start + length) // BLOCK_BYTES)):
            if not self._verified[block]:
                first = block * BLOCK_BYTES
                found = xxhash.xxh3_64_intdigest(os.pread(self._descriptor, BLOCK_BYTES, first))
                if found != self._expected[block]:
                    problem = f"it fails its checksum from byte {first:,} on"
                    raise DamagedFileError(self._path, problem)
                self._verified[block] = True

    def verify_each(self, starts: np.ndarray, length: int) -> None:
        verified = np.frombuffer(self._verified, bool)
        ends = verified[starts // BLOCK_BYTES] & verified[(starts + length - 1) // BLOCK_BYTES]
        for start in (starts[~ends] if length <= BLOCK_BYTES else starts).tolist():
            self.verify(start, length)

    def verify_all(self) -> None:
        self.verify(0, len(self._verified) * BLOCK_BYTES)
