"""A checkpoint's folder and the JSON manifest that describes it. Nothing in it is a pickle."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

from recsys.checkpoint.parts import open_parts
from recsys.checkpoint.progress import Progress
from recsys.errors import UserError
from recsys.storage import (
    Address,
    DamagedFileError,
    Format,
    checksum,
    checksums_of,
    migrations,
    reading,
)
from recsys.storage.copies import local_files

FORMAT = Format(3, migrations.checkpoint)
MANIFEST = "manifest.json"
ENCODER = "encoder"


class DamagedCheckpointError(UserError):
    """Bytes are missing or are not the ones that were written."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(folder, problem)

    def __str__(self) -> str:
        return f"The checkpoint {self.args[0]} is damaged: {self.args[1]}."


@contextmanager
def _reading(folder: Path, path: Path) -> Iterator[None]:
    """Turn a failure to read one of a checkpoint's files into damage of the whole."""
    try:
        with reading(path):
            yield
    except DamagedFileError as error:
        raise DamagedCheckpointError(folder, f"{path.name}: {error.problem}") from None


@dataclass(frozen=True)
class StoredBox:
    """A box of a tensor, stored row by row, little-endian, at byte `start` of a rank's file."""

    offsets: list[int]
    sizes: list[int]
    rank: int
    start: int
    block_rows: int
    checksums: list[str]
    """One for each block of `block_rows` rows, so that a block can be read and checked alone."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's shape and dtype, and where its chunks lie."""

    shape: list[int]
    dtype: str
    chunks: list[StoredBox]


@dataclass(frozen=True)
class Checkpoint:
    """A saved step: its folder, and what its manifest says."""

    folder: Path
    progress: Progress
    identity: dict[str, Any]
    """The settings and data that the run cannot change."""
    values: dict[str, Any]
    """The model's state that is not a tensor."""
    tensors: dict[str, StoredTensor]
    encoder_checksums: dict[str, str]
    attempt: str = ""
    """If it was written to a store: the folder in `folder` that has all but the manifest."""
    part_bytes: int = 0
    """If so, the size of the parts into which each rank's file is cut."""

    @property
    def files(self) -> Path:
        return self.folder / self.attempt

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def refit_of(self) -> int | None:
        """If it is a refit's: the step of the measured checkpoint from which that began."""
        return self.identity.get("refit.of")

    @property
    def run(self) -> Path:
        return self.folder.resolve().parents[1 if self.refit_of is None else 2]

    @property
    def encoder_folder(self) -> Path:
        """The folder of the encoder, on this machine and checked against its checksums."""
        folder, wanted = self.files / ENCODER, self.encoder_checksums
        if isinstance(folder, Address):
            files = [it for it in folder.iterdir() if it.name in wanted]
            folder = local_files(wanted, files, lambda copy: checksums_of(copy) == wanted)
        with _reading(self.folder, folder):
            found = checksums_of(folder)
        for name, expected in wanted.items():
            if found.get(name) != expected:
                problem = "fails its checksum" if name in found else "is missing"
                raise DamagedCheckpointError(self.folder, f"{ENCODER}/{name} {problem}")
        return folder

    @contextmanager
    def open_data(self, rank: int) -> Iterator[BufferedReader]:
        with _reading(self.folder, path := data_file(self.files, rank)):
            file = open_parts(path, self.part_bytes) if self.part_bytes else path.open("rb")
            with file:
                yield file

    def write_manifest(self) -> None:
        """Write `manifest.json`, with its checksum."""
        content = {name: value for name, value in vars(self).items() if name != "folder"}
        content["checksum"] = _checksum_of({"format": FORMAT.version, **content})
        FORMAT.write(self.folder / MANIFEST, content)

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read and verify a checkpoint's manifest."""

        def verify(stored: dict[str, Any]) -> None:
            if stored.get("checksum") != _checksum_of(stored):
                raise DamagedCheckpointError(folder, f"{MANIFEST} fails its checksum")

        with _reading(folder, folder / MANIFEST):
            content = FORMAT.read(folder / MANIFEST, verify)
        try:
            del content["format"], content["checksum"]
            content["progress"] = Progress.from_json(content["progress"])
            content["tensors"] = {
                key: StoredTensor(t["shape"], t["dtype"], [StoredBox(**c) for c in t["chunks"]])
                for key, t in content["tensors"].items()
            }
            return cls(folder, **content)
        except (KeyError, TypeError, AttributeError):
            raise DamagedCheckpointError(folder, f"{MANIFEST} is not a manifest") from None


def data_file(folder: Path, rank: int) -> Path:
    """The file of the tensors that one rank saved."""
    return folder / f"rank-{rank:d}.bin"


def _checksum_of(manifest: dict[str, Any]) -> str:
    # From format 3 on it covers the format, or a damaged digit would set off a migration.
    apart = ("checksum", "format") if manifest["format"] < 3 else ("checksum",)
    content = {key: value for key, value in manifest.items() if key not in apart}
    return checksum(json.dumps(content, sort_keys=True, default=vars).encode())
