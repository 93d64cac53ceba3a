"""Finding a set's files as its publisher ships them: packed, compressed or in a subfolder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from recsys.data.cache import build_once, cache_dir, content_digest
from recsys.errors import UserError

_ENDINGS = (".zip", ".tar.gz", ".tgz", ".tar")
_MOST_NESTED = 2
_SEVERAL = ".several"
"""Added to a name that more than one of an archive's files had."""


def is_archive(path: Path) -> bool:
    """Whether it is a file that is named like an archive."""
    return path.name.endswith(_ENDINGS) and path.is_file()


def find_file(place: Path, *names: str) -> Path | None:
    """The first of `names`, plain or with `.gz`, in a folder or an archive, or one level down."""
    for folders in _levels(place):
        found = {it: file for it, folder in folders.items() if (file := _file_in(folder, names))}
        if len(found) > 1:
            problem = f"holds the set more than once: in {', '.join(it.name for it in found)}"
            raise UserError(f"{place} {problem}. Name one of them as data.folder.")
        for origin, file in found.items():
            if file.suffix == _SEVERAL:
                way = "Unpack it, and name the folder that you mean as data.folder."
                raise UserError(f"{origin} holds several files named {file.stem}. {way}")
            return file
    return None


def _file_in(folder: Path, names: Sequence[str]) -> Path | None:
    for name in names:
        plain = name.removesuffix(".gz")
        for spelling in (name + _SEVERAL, name, plain, f"{plain}.gz"):
            if (folder / spelling).is_file():
                return folder / spelling
    return None


def unpack(archive: Path, folder: Path, depth: int = 1) -> None:
    """Its files, and those of the archives in it, without their folders."""
    try:
        with archive.open("rb") as stream:
            for name, content in _members(stream, archive.name):
                if (file := folder / PurePosixPath(name).name).is_dir():
                    continue
                if file.exists():
                    Path(f"{file}{_SEVERAL}").touch()
                with file.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                if is_archive(file) and depth < _MOST_NESTED:
                    unpack(file, folder, depth + 1)
                    file.unlink()
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise UserError(f"{archive} cannot be unpacked: {error}") from None


def _levels(place: Path) -> Iterator[dict[Path, Path]]:
    """Folders by their origin. Archives come last, since they are first unpacked into the cache."""
    within = sorted(place.iterdir()) if place.is_dir() else []
    yield {place: place} if place.is_dir() else {}
    yield {it: it for it in within if it.is_dir()}
    yield {it: _unpacked(it) for it in (place, *within) if is_archive(it)}


def _unpacked(archive: Path) -> Path:
    entry = cache_dir() / "downloads" / content_digest([archive])
    return build_once(entry, lambda folder: unpack(archive, folder))


def _members(stream: IO[bytes], name: str) -> Iterator[tuple[str, IO[bytes]]]:
    if name.endswith(".zip"):
        with zipfile.ZipFile(stream) as zipped:
            files = (member for member in zipped.infolist() if not member.is_dir())
            yield from ((member.filename, zipped.open(member)) for member in files)
    else:
        with tarfile.open(fileobj=stream) as tarred:
            for member in tarred:
                if member.isfile() and (content := tarred.extractfile(member)):
                    yield member.name, content
