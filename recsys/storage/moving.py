"""Moving files to and from a store, many requests at a time."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, cast

import pyarrow as pa

from recsys.storage.paths import Address

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8
PART_BYTES = 2**24


def in_parallel(work: Callable[[T], R], items: Iterable[T], at_once: int = AT_ONCE) -> list[R]:
    """Map `work` over `items` in threads. An error cancels what has not begun."""
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


def arrow_file(path: Path) -> pa.NativeFile:
    """Open for reading, wherever it lies."""
    if isinstance(path, Address):
        return pa.PythonFile(path.open("rb"), "r")
    return pa.OSFile(bytes(path))


def upload(file: Path, target: Address, fenced: bool = True) -> None:
    """The object appears whole or not at all. Only a name of this job's own needs no fence."""
    if file.stat().st_size <= 4 * PART_BYTES:
        return (target.write_bytes if fenced else target.put)(file.read_bytes())
    if fenced:
        target.pass_fence()
    target.store.ask(f"write {target}", lambda fs: fs.put_file(str(file), str(target)))


def upload_folder(
    folder: Path, target: Address, last: str | None = None, fenced: bool = True
) -> None:
    """The file named `last` goes once all others are there."""
    names = [it.relative_to(folder).as_posix() for it in folder.rglob("*") if it.is_file()]
    for some in ([it for it in names if it != last], [it for it in names if it == last]):
        in_parallel(lambda name: upload(folder / name, target / name, fenced), some)


def download(files: Mapping[Path, Path]) -> None:
    """Copy each file, which may be local too, to the path beside it."""
    ranges = []
    for source, target in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Address):
            target.write_bytes(b"")
            size = (pinned := source.pinned()).stat().st_size
            starts = range(0, size, PART_BYTES)
            ranges += [(pinned, target, at, min(at + PART_BYTES, size)) for at in starts]
        else:
            shutil.copy2(source, target)
    in_parallel(lambda it: _fetch(*it), ranges)


def delete_all(objects: Iterable[Path]) -> None:
    """For objects whose names are never used again, so that the fence need be passed only once."""
    if listed := cast(list[Address], list(objects)):
        listed[0].pass_fence()
        in_parallel(Address.delete, listed)


def _fetch(source: Address, target: Path, start: int, stop: int) -> None:
    with target.open("r+b") as file:
        file.seek(start)
        file.write(source.read_range(start, stop))
