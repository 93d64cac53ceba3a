"""Finding a set's files as its publisher ships them: packed, compressed or in a subfolder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from recsys.data.cache import build_once, cache_dir, content_digest
from recsys.errors import UserError

_ENDINGS = (".zip", ".tar.gz", ".tgz", ".tar")
_MOST_NESTED = 2


def is_archive(path: Path) -> bool:
    return path.name.endswith(_ENDINGS) and path.is_file()


def find_file(place: Path, *names: str) -> Path | None:
    """The first of `names`, plain or with `.gz`, in a folder or an archive, or one level down."""
    for folder in _folders(place):
        for name in names:
            plain = name.removesuffix(".gz")
            for file in (folder / name, folder / plain, folder / f"{plain}.gz"):
                if file.is_file():
                    return file
    return None


def unpack(archive: Path, folder: Path, depth: int = 1) -> None:
    """Its files, and those of the archives in it, without their folders."""
    try:
        with archive.open("rb") as stream:
            for name, content in _members(stream, archive.name):
                if (file := folder / PurePosixPath(name).name).is_dir():
                    continue
                with file.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                if is_archive(file) and depth < _MOST_NESTED:
                    unpack(file, folder, depth + 1)
                    file.unlink()
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise UserError(f"{archive} cannot be unpacked: {error}") from None


def _folders(place: Path) -> Iterator[Path]:
    """The cheapest first, since an archive is unpacked into the cache only once it is its turn."""
    within = sorted(place.iterdir()) if place.is_dir() else []
    yield from (it for it in (place, *within) if it.is_dir())
    for archive in filter(is_archive, (place, *within)):
        entry = cache_dir() / "downloads" / content_digest([archive])
        yield build_once(entry, lambda folder: unpack(archive, folder))  # noqa: B023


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
