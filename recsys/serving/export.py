"""The export folder, opened: verified, mapped, and with no further need of its path."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recsys.data.encode.encoder import Encoder
from recsys.errors import UserError
from recsys.serving.weight_file import WeightFile
from recsys.storage import SEAL, DamagedFileError, Format, Seal, checksum

FORMAT = Format(2)
"""Format 1 had no checksums and no graph."""
MANIFEST = "model.json"
WEIGHTS = "model.safetensors"
GRAPH = "model.onnx"
ENCODER = "encoder"
VECTORS, NORMS, INDEX = "item-vectors.npy", "item-norms.npy", "items.faiss"
CONTENTS = {MANIFEST, WEIGHTS, GRAPH, ENCODER, VECTORS, NORMS, INDEX, SEAL, f"{WEIGHTS}.blocks"}


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: dict[str, Any]
    encoder: Encoder
    weights: WeightFile
    identity: str
    """A checksum of its checksums. Format 1 has one of its files' sizes and times."""


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / WEIGHTS).is_file()


@contextmanager
def reading_export(folder: Path, verify_all: bool = False) -> Iterator[Export]:
    """The block may open further files of it; all that it opens are of one and the same export.

    There is no communication, no pickle and no import of anything that the folder names.
    """
    if not is_export(folder):
        raise UserError(
            f"{folder} is not an export: it has no {MANIFEST}. "
            "Make one with `recsys export RUN FOLDER`."
        )
    with _unchanged(folder), _one_message(folder):
        manifest = FORMAT.read(folder / MANIFEST)
        if sealed := manifest["format"] > 1:
            (seal := Seal.of(folder)).verify()
            content: object = seal.checksums
        else:
            content = _stamp(folder / WEIGHTS)[1:]
        weights = WeightFile(folder / WEIGHTS, sealed, verify_all)
        encoder = Encoder.load(folder / ENCODER, verified=sealed)
        yield Export(folder, manifest, encoder, weights, checksum(repr(content).encode())[:12])


@contextmanager
def _one_message(folder: Path) -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        raise UserError(f"{error} Copy the export again, or export the run again.") from None
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise UserError(f"{folder} is damaged ({problem}). Export the run again.") from None


@contextmanager
def _unchanged(folder: Path) -> Iterator[None]:
    def stamps() -> list[tuple[int, ...]]:
        return [_stamp(folder / name) for name in (MANIFEST, WEIGHTS, ENCODER)]

    before = stamps()
    try:
        yield
    finally:
        if stamps() != before:
            raise UserError(f"{folder} was replaced while it was being opened. Try again.")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
