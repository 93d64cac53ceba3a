"""The export folder, opened: verified, mapped, and with no further need of its path."""

import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.journal import with_stored
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.errors import UserError
from recsys.recommender.recommender import FILE as RECOMMENDER
from recsys.recommender.recommender import Recommender
from recsys.serving.deltas import FOLDER as DELTAS
from recsys.serving.deltas import Delta, DeltaIndex
from recsys.serving.weights import StoredTable, WeightFile
from recsys.storage import (
    CHECKSUMS_FILE,
    Address,
    Blocks,
    ChecksumManifest,
    DamagedFileError,
    Format,
    checksum,
    migrations,
    writing,
)
from recsys.storage.local import local_dir
from recsys.storage.moving import download
from recsys.storage.ownership import require_ours, stored_json
from recsys.storage.versions import POINTER, current, is_version

FORMAT = Format(3, migrations.export)
MANIFEST = "model.json"
WEIGHTS = "model.safetensors"
GRAPH = "model.onnx"
ENCODER = "encoder"
VECTORS, NORMS, INDEX = "item-vectors.npy", "item-norms.npy", "items.faiss"
_UNLISTED = rf"{CHECKSUMS_FILE}|{ENCODER}|{DELTAS}(/(index\.json|\d+\.npz|\.partial-.*))?"
_USUAL_FILES = (
    rf"model\.(json|onnx|safetensors(\.blocks)?)|{VECTORS}|{NORMS}|{INDEX}|{RECOMMENDER}"
    rf"|{ENCODER}/(encoder\.json|[\w.-]+\.(arrow|npy|blocks))"
)
_MOST_READ_BYTES = 2**22
"""A file of the encoder up to this size is read, since there are too many to watch."""
_MOST_BYTES_AT_ONCE = 2**32
_SMALL_FILE_BYTES = 2**24
"""A file of the encoder up to this size has one checksum, and is verified at once in any case."""

Stamps = dict[Path, tuple[int, int, int, int]]
"""Each file's size, inode and times of change."""


class OverwrittenError(UserError):
    """A mapped file of an open export has been written to."""


class MappedWatch:
    """Notices writes to an export's mapped files. A rename or a removal does them no harm."""

    def __init__(self) -> None:
        self._files: list[tuple[Path, int, tuple[int, ...]]] = []

    def add(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._files.append((path, descriptor, _stamp(descriptor)))

    def written(self) -> list[Path]:
        return [path for path, descriptor, stamp in self._files if _stamp(descriptor) != stamp]

    def require_unwritten(self) -> None:
        """Call it before reading, since a shortened file ends the process, and again after."""
        for path in self.written():
            raise OverwrittenError(
                f"{path} was written over while its export was open. Load the export again, "
                "and next time replace it by a rename or with `recsys export --replace`."
            )


class _Files(MappedFiles):
    def __init__(self, watch: MappedWatch, unverified: Mapping[Path, Blocks] | None = None) -> None:
        super().__init__(unverified)
        # An encoder may wait long for the collector, and must not keep replaced weights on disk.
        self._watch = weakref.ref(watch)

    def bytes_of(self, path: Path) -> pa.Buffer:
        if path.name != WEIGHTS and path.stat().st_size <= _MOST_READ_BYTES:
            with pa.OSFile(bytes(path)) as file:
                return file.read_buffer()
        if watch := self._watch():
            watch.add(path)
        return super().bytes_of(path)


@dataclass(frozen=True)
class Export:
    """An open export: its manifest, its encoder and its mapped weights."""

    folder: Path
    manifest: dict[str, Any]
    encoder: Encoder
    weights: WeightFile
    identity: str
    """A checksum of its checksums. Without those, of its weights' size and time."""
    notes: Sequence[str] = ()
    """Where not all of it has been verified, a sentence that says so."""
    index: DeltaIndex | None = None
    """The deltas that have been applied, where the export takes any."""
    watch: MappedWatch = field(default_factory=MappedWatch)
    recommender: Recommender | None = None

    def tables(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, StoredTable]:
        """The stored tables with these names, which must have these shapes."""
        int8 = self.manifest["int8"]
        return {name: self.weights.table(name, it, name in int8) for name, it in shapes.items()}


def is_export(folder: Path) -> bool:
    """Tell whether a folder holds an export, even a damaged one."""
    files = current(folder)
    return (files / MANIFEST).is_file() or (files / WEIGHTS).is_file()


def manifest_of(folder: Path) -> dict[str, Any]:
    """Read an export's manifest. It is empty for any other folder."""
    return stored_json(current(folder) / MANIFEST, FORMAT, "model", "int8")


def require_replaceable(folder: Path, setting: str) -> None:
    """Refuse a folder unless it is absent, empty, or an export, even damaged, and nothing else."""
    files, listed = current(folder), dict[str, int]()
    with suppress(UserError):
        listed = ChecksumManifest.of(files).sizes
    own = [_UNLISTED, *map(re.escape, listed)] if WEIGHTS in listed else []
    own = own or [_UNLISTED, _USUAL_FILES] * bool(manifest_of(folder))
    pattern = re.compile("|".join(own))

    def is_ours(path: Path) -> bool:
        if path != files and files in path.parents and files != folder:
            return bool(pattern.fullmatch(path.relative_to(files).as_posix()))
        name = path.relative_to(folder).as_posix()
        # A version that `current.json` doesn't name is what a killed job left in a store.
        if is_version(name.partition("/")[0]):
            return True
        return bool(pattern.fullmatch(name)) if files == folder else name == POINTER

    found = folder.rglob("*") if folder.is_dir() else [folder]
    way = "name a new or an empty folder"
    require_ours(found, is_ours, lambda it: f"There is {it}, which {setting} would delete", way)


def copy_export(folder: Path, target: Path) -> None:
    """Copy an export, with the deltas that it has by then."""
    source = current(folder).resolve()
    files = [it for it in source.rglob("*") if it.is_file() and it.parent != source / DELTAS]
    download({it: target / it.relative_to(source) for it in files})
    if (source / DELTAS).exists():
        DeltaIndex.read(source).copy(source, target)


@contextmanager
def reading_export(folder: Path, verify_all: bool = False) -> Iterator[Export]:
    """Open an export. All further files that the block opens are of one and the same export.

    There is no communication, no pickle and no import of anything that the folder names.
    """
    if not is_export(folder):
        raise UserError(
            f"{folder} is not an export: it has no {MANIFEST}. "
            "Make one with `recsys export RUN FOLDER`."
        )
    with _on_this_machine(folder) as folder, _one_message(folder):
        before = file_stamps(folder)
        try:
            yield with_deltas(_open(folder, verify_all), folder)
        finally:
            if file_stamps(folder) != before:
                raise UserError(f"{folder} was replaced while it was being opened. Try again.")


def _open(folder: Path, verify_all: bool) -> Export:
    manifest, watch, notes = FORMAT.read(folder / MANIFEST), MappedWatch(), []
    if manifest["sealed"]:
        (listed := ChecksumManifest.of(folder)).verify()
        blocks, identity = listed.blocks(), _short_checksum(listed.checksums)
        tables = _Files(watch, {folder / WEIGHTS: blocks.pop(folder / WEIGHTS)})
        ids = _Files(watch, blocks)
        if verify_all or sum(listed.sizes.values()) <= _MOST_BYTES_AT_ONCE:
            tables.verify_all()
            ids.verify_all()
        else:
            notes = [f"{folder} is large, so each block of it is verified when it is first needed."]
    else:
        tables, ids, identity = _Files(watch), None, _short_checksum(_stamp(folder / WEIGHTS))
        notes = [f"{folder} has no checksums to verify. Export the run again."]
        # Its encoder maps every file, and there may be more of them than descriptors.
        for file in sorted((folder / ENCODER).glob("*"), key=os.path.getsize)[-64:]:
            watch.add(file)
    for name in (VECTORS, NORMS, INDEX):  # NumPy and FAISS map these.
        if (folder / name).exists():
            watch.add(folder / name)
    encoder, weights = Encoder.load(folder / ENCODER, ids), WeightFile(folder / WEIGHTS, tables)
    index = DeltaIndex(identity) if manifest.get("deltas") else None
    recommender = Recommender.read(folder / RECOMMENDER) if manifest.get("recommender") else None
    return Export(folder, manifest, encoder, weights, identity, notes, index, watch, recommender)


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
    """Apply the deltas that `folder`, the export's or a copy's, has gained. They are read whole."""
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
    weights.newer = weights.newer.then(replace(new, keys={}, events=[]))
    encoder = export.encoder.with_grown(
        grown | {t: grown[t].changed(*it) for t, it in new.keys.items()}
    )
    if new.events:
        fitted = encoder.transforms
        encoder = encoder.with_state(with_stored(fitted.state, fitted.schema, new.events))
    manifest = export.manifest | {"item_vectors": False, "step": index.deltas[-1].step}
    changed = replace(export, manifest=manifest, encoder=encoder, weights=weights)
    return replace(changed, identity=_short_checksum(index), index=index)


def identity_of(folder: Path) -> str:
    """Return the checksum that names an export, without its deltas."""
    return _short_checksum(ChecksumManifest.of(folder).checksums)


def write_checksums(folder: Path) -> None:
    """Write the checksums of an export's files, block by block for the large ones."""
    files = (folder / ENCODER).iterdir()
    large = [it for it in files if it.suffix != ".json" and it.stat().st_size > _SMALL_FILE_BYTES]
    ChecksumManifest.put_on(folder, [WEIGHTS, *(f"{ENCODER}/{file.name}" for file in large)])


def file_stamps(folder: Path, of_deltas: bool = False) -> Stamps:
    """Look at an export's files, or at its deltas. Empty for a folder that is vanishing."""
    with suppress(OSError):
        if is_export(files := current(folder)):  # Any other folder may be a huge tree.
            paths: Iterable[Path] = (it for it in files.rglob("*") if it.parent != files / DELTAS)
            paths = (files / DELTAS).glob("[!.]*") if of_deltas else paths
            found = {path: path.stat() for path in paths if path.is_file()}
            return {
                p: (s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for p, s in found.items()
            }
    return {}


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


def _stamp(file: Path | int) -> tuple[int, ...]:
    try:
        status = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns
