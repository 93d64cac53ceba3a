"""How a checkpoint comes to count, and stops counting: on a disk, and in an object store."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from recsys.checkpoint import parts
from recsys.checkpoint.manifest import ENCODER, MANIFEST, Checkpoint, DamagedCheckpointError
from recsys.storage import Address, AtomicWrite, discard_drafts, remove_whole, writing
from recsys.storage.local import on_a_disk
from recsys.storage.moving import delete_all, upload_folder

_NAME = re.compile(r"step-[0-9]{9,}")
_DAMAGED = "damaged-manifest.json"


class OnDisk:
    """A staging folder is renamed, so a folder named `step-N` is complete at every moment."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def whole(self) -> list[Path]:
        return [it for it in self._path.glob("step-*") if _NAME.fullmatch(it.name)]

    def begin(self, folder: Path) -> Path:
        """Where the files of `folder` are to be written."""
        staging = AtomicWrite.of(folder).path
        with writing(staging):
            staging.mkdir()
        return staging

    def add_encoder(self, source: Path, names: Iterable[str], files: Path) -> None:
        """By hard links, so that each checkpoint stays whole when another is deleted."""
        shutil.rmtree(target := files / ENCODER, ignore_errors=True)
        target.mkdir()
        for name in names:
            try:
                (target / name).hardlink_to(source / name)
            except OSError:  # Some file systems have none.
                shutil.copyfile(source / name, target / name)

    def publish(self, written: Checkpoint, folder: Path) -> None:
        """`written` lies where `begin` said."""
        written.write_manifest()
        AtomicWrite(folder, written.folder).publish()

    def remove(self, folder: Path) -> None:
        remove_whole(folder)

    def set_aside(self, folder: Path) -> str:
        """Returns what is kept of it."""
        aside = folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}")
        with writing(aside):
            folder.rename(aside)
        return aside.name

    def clean_up(self) -> None:
        """Delete what is half written or half deleted."""
        discard_drafts(self._path)

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Make a temporary folder on a disk, for the encoder's files."""
        return tempfile.TemporaryDirectory(prefix=".partial-encoder-", dir=on_a_disk(self._path))


class InStore(OnDisk):
    """A checkpoint counts while it has a manifest, which is written last and deleted first.

    Each attempt at a step has a folder of its own, so no two jobs ever write or delete one name.
    """

    def whole(self) -> list[Path]:
        return [it for it in super().whole() if (it / MANIFEST).is_file()]

    def begin(self, folder: Path) -> Path:
        return folder / uuid.uuid4().hex[:16]

    def add_encoder(self, source: Path, names: Iterable[str], files: Path) -> None:
        assert isinstance(files, Address)
        upload_folder(source, files / ENCODER, fenced=False)

    def publish(self, written: Checkpoint, folder: Path) -> None:
        attempt = written.folder.name
        replace(
            written, folder=folder, attempt=attempt, part_bytes=parts.PART_BYTES
        ).write_manifest()

    def remove(self, folder: Path) -> None:
        files = [it for it in folder.rglob("*") if it.name != MANIFEST]
        damaged = {it.parent for it in files if it.name == _DAMAGED}
        (folder / MANIFEST).unlink()
        delete_all(it for it in files if damaged.isdisjoint(it.parents))

    def set_aside(self, folder: Path) -> str:
        """Nothing can be moved, so each of its attempts gets the manifest, and is then spared."""
        attempts = _attempts_in(folder)
        for attempt in attempts:
            (attempt / _DAMAGED).write_bytes((folder / MANIFEST).read_bytes())
        (folder / MANIFEST).unlink()
        return ", ".join(f"{folder.name}/{it.name}" for it in attempts) or folder.name

    def clean_up(self) -> None:
        for folder in self._path.glob("step-*"):
            with suppress(DamagedCheckpointError):
                attempts = _attempts_in(folder)
                used = Checkpoint.open(folder).attempt if (folder / MANIFEST).is_file() else None
                delete_all(file for it in attempts if it.name != used for file in it.rglob("*"))


def _attempts_in(folder: Path) -> list[Path]:
    found = [it for it in folder.iterdir() if re.fullmatch("[0-9a-f]{16}", it.name)]
    return [it for it in found if not (it / _DAMAGED).is_file()]
