"""A checkpoint's folder and the JSON manifest that describes it. Nothing in it is a pickle."""

import json
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

from recsys.errors import UserError
from recsys.runs.checkpoint.parts import open_parts
from recsys.runs.progress import Progress
from recsys.storage import Address, DamagedFileError, Format, checksum, checksums_of, migrations
from recsys.storage.copies import local_copy
from recsys.storage.moving import download

FORMAT = Format(3, migrations.checkpoint)
MANIFEST = "manifest.json"
ENCODER = "encoder"


class DamagedCheckpointError(UserError):
    """Bytes are missing or are not the ones that were written."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(folder, problem)

    def __str__(self) -> str:
        return f"The checkpoint {self.args[0]} is damaged: {self.args[1]}."


@dataclass(frozen=True)
class StoredBox:
    """A box of a tensor, stored row by row, little-endian, at byte `start` of a rank's file."""

    offsets: list[int]
    sizes: list[int]
    rank: int
    start: int
    block_rows: int
    checksums: list[str]
    """One for each block of `block_rows` rows, so that a part can be read and checked alone."""


@dataclass(frozen=True)
class StoredTensor:
    shape: list[int]
    dtype: str
    chunks: list[StoredBox]


@dataclass(frozen=True)
class Checkpoint:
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
        """What maps raw values to rows, on this machine and checked against its checksums."""
        if not isinstance(stored := self.files / ENCODER, Address):
            return self._checked(stored)
        files = {it.name: it for it in stored.iterdir() if it.name in self.encoder_checksums}
        key = sorted((name, it.stat().version) for name, it in files.items())
        size = sum(it.stat().st_size for it in files.values())

        def fetch(folder: Path) -> None:
            download({it: folder / name for name, it in files.items()})

        def is_whole(folder: Path) -> bool:
            return checksums_of(folder) == self.encoder_checksums

        return self._checked(local_copy((key, self.encoder_checksums), size, fetch, is_whole))

    def open_data(self, rank: int) -> BufferedReader:
        path = data_file(self.files, rank)
        return open_parts(path, self.part_bytes) if self.part_bytes else path.open("rb")

    def _checked(self, encoder: Path) -> Path:
        try:
            found = checksums_of(encoder)
        except OSError as error:
            raise DamagedCheckpointError(self.folder, str(error)) from None
        for name, expected in self.encoder_checksums.items():
            if found.get(name) != expected:
                problem = "fails its checksum" if name in found else "is missing"
                raise DamagedCheckpointError(self.folder, f"{ENCODER}/{name} {problem}")
        return encoder

    def write_manifest(self) -> None:
        content = {name: value for name, value in vars(self).items() if name != "folder"}
        FORMAT.write(self.folder / MANIFEST, {"checksum": _checksum_of_json(content), **content})

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        def verify(stored: dict[str, Any]) -> None:
            if stored.get("checksum") != _checksum_of_json(_content_of(stored)):
                raise DamagedCheckpointError(folder, f"{MANIFEST} fails its checksum")

        try:
            content = _content_of(FORMAT.read(folder / MANIFEST, verify))
        except DamagedFileError as error:
            raise DamagedCheckpointError(folder, f"{MANIFEST}: {error.problem}") from None
        try:
            content["progress"] = Progress.from_json(content["progress"])
            content["tensors"] = {
                key: StoredTensor(t["shape"], t["dtype"], [StoredBox(**c) for c in t["chunks"]])
                for key, t in content["tensors"].items()
            }
            return cls(folder, **content)
        except (KeyError, TypeError, AttributeError):
            raise DamagedCheckpointError(folder, f"{MANIFEST} is not a manifest") from None


def data_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:d}.bin"


def _content_of(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if key not in ("format", "checksum")}


def _checksum_of_json(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True, default=vars).encode())
