"""The export folder, opened: verified, mapped, and with no further need of its path."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from recsys.data.encode.encoder import Encoder
from recsys.data.encode.mapped_files import MappedFiles
from recsys.errors import UserError
from recsys.serving.deltas import FOLDER as DELTAS
from recsys.serving.deltas import Delta, DeltaIndex
from recsys.serving.weight_file import WeightFile
from recsys.storage import SEAL, Address, DamagedFileError, Format, Seal, checksum, writing
from recsys.storage.local import local_dir
from recsys.storage.moving import download
from recsys.storage.versions import current

FORMAT = Format(2)
"""Format 1 had no checksums and no graph."""
MANIFEST = "model.json"
WEIGHTS = "model.safetensors"
GRAPH = "model.onnx"
ENCODER = "encoder"
VECTORS, NORMS, INDEX = "item-vectors.npy", "item-norms.npy", "items.faiss"
CONTENTS = {
    MANIFEST,
    WEIGHTS,
    GRAPH,
    ENCODER,
    VECTORS,
    NORMS,
    INDEX,
    SEAL,
    f"{WEIGHTS}.blocks",
    DELTAS,
}
_MOST_BYTES_AT_ONCE = 2**32
_SMALL_FILE_BYTES = 2**24
"""A file of the encoder up to this size has one checksum, and is verified at once in any case."""


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: dict[str, Any]
    encoder: Encoder
    weights: WeightFile
    identity: str
    """A checksum of its checksums. Format 1 has one of its files' sizes and times."""
    notes: Sequence[str] = ()
    """Where not all of it has been verified, a sentence that says so."""
    index: DeltaIndex | None = None
    """The deltas that have been applied, where the export takes any."""


def is_export(folder: Path) -> bool:
    files = current(folder)
    return (files / MANIFEST).is_file() or (files / WEIGHTS).is_file()


def copy_export(folder: Path, target: Path) -> None:
    """With the deltas that it has by then."""
    source = current(folder).resolve()
    files = [it for it in source.rglob("*") if it.is_file() and it.parent != source / DELTAS]
    download({it: target / it.relative_to(source) for it in files})
    if (source / DELTAS).exists():
        DeltaIndex.read(source).copy(source, target)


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
    with _on_this_machine(folder) as folder, _unchanged(folder), _one_message(folder):
        manifest = FORMAT.read(folder / MANIFEST)
        sealed = manifest["format"] > 1
        export = _sealed(folder, manifest, verify_all) if sealed else _unsealed(folder, manifest)
        if manifest.get("deltas"):
            export = with_deltas(replace(export, index=DeltaIndex(export.identity)), folder)
        yield export


@contextmanager
def _on_this_machine(folder: Path) -> Iterator[Path]:
    """A mapped file needs no name, so a store's export is fetched only for as long as it opens."""
    if not isinstance(folder, Address):
        yield current(folder)
        return
    while True:
        files = current(folder)
        with tempfile.TemporaryDirectory(prefix="export-", dir=local_dir()) as copy:
            try:
                with _one_message(folder), writing(Path(copy)):
                    copy_export(files, Path(copy))
            except UserError:
                if current(folder) == files:
                    raise
            if current(folder) != files:
                continue  # It was replaced meanwhile.
            try:
                yield Path(copy)
            except UserError as error:
                raise UserError(str(error).replace(copy, str(folder))) from None
            return


def with_deltas(export: Export, folder: Path) -> Export:
    """With those that `folder`, which holds it or a copy of it, has gained. They are read whole."""
    if export.index is None:
        return export
    with _one_message(folder):
        index, applied = DeltaIndex.read(folder), export.index.deltas
        if (index.base, index.deltas[: len(applied)]) != (export.index.base, applied):
            raise DamagedFileError(folder / DELTAS, "its deltas follow another export")
        if index == export.index:
            return export
        numbers = range(len(applied), len(index.deltas))
        new = reduce(Delta.then, (Delta.from_bytes(index.content(folder, it)) for it in numbers))
    weights, grown = copy(export.weights), export.encoder.transforms.grown
    weights.newer = weights.newer.then(replace(new, keys={}))
    encoder = export.encoder.with_grown(
        grown | {t: grown[t].changed(*it) for t, it in new.keys.items()}
    )
    manifest = export.manifest | {"item_vectors": False, "step": index.deltas[-1].step}
    return Export(
        export.folder, manifest, encoder, weights, _short_checksum(index), export.notes, index
    )


def identity_of(folder: Path) -> str:
    """Of a sealed export, without its deltas."""
    return _short_checksum(Seal.of(folder).checksums)


def put_seal_on(folder: Path) -> None:
    files = (folder / ENCODER).iterdir()
    large = [it for it in files if it.suffix != ".json" and it.stat().st_size > _SMALL_FILE_BYTES]
    Seal.put_on(folder, [WEIGHTS, *(f"{ENCODER}/{file.name}" for file in large)])


def _sealed(folder: Path, manifest: dict[str, Any], verify_all: bool) -> Export:
    seal = Seal.of(folder)
    seal.verify()
    blocks = seal.blocks()
    tables = MappedFiles({folder / WEIGHTS: blocks.pop(folder / WEIGHTS)})
    ids, notes = MappedFiles(blocks), []
    if verify_all or sum(seal.sizes.values()) <= _MOST_BYTES_AT_ONCE:
        tables.verify_all()
        ids.verify_all()
    else:
        notes.append(f"{folder} is large, so each block of it is verified when it is first needed.")
    encoder, weights = Encoder.load(folder / ENCODER, ids), WeightFile(folder / WEIGHTS, tables)
    return Export(folder, manifest, encoder, weights, _short_checksum(seal.checksums), notes)


def _unsealed(folder: Path, manifest: dict[str, Any]) -> Export:
    encoder, weights = Encoder.load(folder / ENCODER), WeightFile(folder / WEIGHTS, MappedFiles())
    identity = _short_checksum(_stamp(folder / WEIGHTS)[1:])
    note = f"{folder} is of format 1, which has no checksums to verify. Export the run again."
    return Export(folder, manifest, encoder, weights, identity, [note])


def _short_checksum(content: object) -> str:
    return checksum(repr(content).encode())[:12]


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
