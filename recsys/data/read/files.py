"""Finding input files."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recsys.errors import SettingError, suggest

_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e).*|.*\.(md|crc)", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    """What a path, folder or glob stands for."""

    files: list[Path]
    """In natural order."""
    partitions: dict[Path, dict[str, str]] = field(default_factory=dict)
    """The columns that folder names give a file, where it has any."""
    notes: list[str] = field(default_factory=list)
    """Lines for the user, about what was passed over."""


def find_files(pattern: str, key: str, released: bool = False) -> Listing:
    """`key` names the setting. `released` asks for the rule that runs of format 1 were read by."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return Listing([path])
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = set()
    for match in matches:
        if match.is_dir():
            files.update(_data_files(match))
        elif match.is_file() and not _NOT_DATA.fullmatch(match.name):
            files.add(match)
    if not files or not pattern:
        raise SettingError(key, pattern, _why_nothing(path))
    return Listing(sorted(files, key=lambda file: natural_order(str(file))))


def _data_files(folder: Path) -> list[Path]:
    return [
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(map(_NOT_DATA.fullmatch, file.relative_to(folder).parts))
    ]


def _why_nothing(path: Path) -> str:
    if path.is_dir():
        return "the folder holds no data files"
    if path.exists():
        return "not a regular file; save the data to one first"
    nearby = sorted(file.name for file in path.parent.glob("[!.]*"))
    hint = f" {suggest(path.name, nearby, most=8)}" if nearby else ""
    return f"no such file in {path.parent.absolute()}.{hint}"


def natural_order(text: str) -> tuple[list[Any], str]:
    """A sort key that puts `day_2` before `day_10`."""
    pieces = re.split(r"([0-9]{1,30})", text.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], text
