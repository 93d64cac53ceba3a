"""From a setting's path to its files, their partition columns, and what was passed over."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote_to_bytes

from recsys.data.read.files.released import released_files
from recsys.data.read.files.walk import Walk, identity, natural_order, split_pattern
from recsys.errors import SettingError, require, suggest
from recsys.storage import Address, place_of

_PARTITION = re.compile(r"([^=]*[^=\s][^=]*)=(.*)", re.DOTALL)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Listing:
    """What a path, folder or glob stands for."""

    files: list[Path]
    """In natural order."""
    partitions: dict[Path, dict[str, str]] = field(default_factory=dict)
    """The columns that folder names give a file, where it has any. A missing value is empty."""
    notes: list[str] = field(default_factory=list)
    """Lines for the user, about what was passed over."""
    lengths: dict[Path, int] = field(default_factory=dict)
    """For text files that may grow: how much of each to read. See `TextFile`."""

    def shared_with(self, other: "Listing") -> list[Path]:
        """The files that `other` has too, under whatever name."""
        theirs = {identity(file.stat()) for file in other.files}
        return [file for file in self.files if identity(file.stat()) in theirs]

    def without(self, files: Collection[Path], why: str) -> "Listing":
        gone = set(files)
        return Listing(
            [file for file in self.files if file not in gone],
            {file: values for file, values in self.partitions.items() if file not in gone},
            [*self.notes, f"{why}: {_some(list(files))}."],
        )


def find_files(pattern: str, key: str, released: bool = False) -> Listing:
    """`key` names the setting. `released` asks for the rule that runs of format 1 were read by."""
    require(bool(pattern), key, pattern, "name a file, a folder or a glob")
    path = place_of(pattern)
    root, rest = split_pattern(path)
    files: list[Path]
    notes: list[str] = []
    if isinstance(path, Address) and rest and path.is_file():
        files = [replace(path, listed=path.stat())]
    elif isinstance(path, Address):
        files, notes = _walked(root, rest)
    elif released:
        files = list(released_files(path))
    elif os.path.isfile(path):  # noqa: PTH113
        files = [path]
    elif rest and os.path.lexists(path):
        files = []
    else:
        files, notes = _walked(root, rest)
    if not files:
        raise SettingError(
            key,
            str(path) if isinstance(path, Address) else pattern,
            " ".join([_why_nothing(path), *notes]),
        )
    files.sort(key=lambda file: natural_order(str(file)))
    return Listing(files, {} if released else _partitions(root, files), notes)


def has_files(path: Path) -> bool:
    """Whether `path` exists, or is a glob that matches some data."""
    return path.exists() or bool(Walk(*split_pattern(path)).files)


def _walked(root: Path, pattern: tuple[str, ...]) -> tuple[list[Path], list[str]]:
    walk = Walk(root, pattern)
    passed = sorted(walk.passed.items())
    return walk.files, [f"Passed over as {why}: {_some(them)}." for why, them in passed]


def _partitions(root: Path, files: list[Path]) -> dict[Path, dict[str, str]]:
    """From `name=value` folders below `root`, and those right above, where it is one partition."""
    whole = root if isinstance(root, Address) else Path(os.path.abspath(root))  # noqa: PTH100
    upwards = reversed(whole.parts)
    above = list(takewhile(_PARTITION.fullmatch, upwards))[::-1]
    partitions = {}
    for file in files:
        found = filter(None, map(_PARTITION.fullmatch, [*above, *file.parts[len(root.parts) : -1]]))
        values = {
            _unescaped(it[1]).strip(): "" if it[2] == _HIVE_NULL else _unescaped(it[2])
            for it in found
        }
        if values:
            partitions[file] = values
    return partitions


def _unescaped(text: str) -> str:
    return unquote_to_bytes(os.fsencode(text)).decode(errors="backslashreplace")


def _some(paths: Sequence[Path]) -> str:
    names = sorted(map(str, paths), key=natural_order)
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _why_nothing(path: Path) -> str:
    root, rest = split_pattern(path)
    if not rest:
        return "the folder holds no data files."
    on_disk = not isinstance(path, Address)
    if on_disk and os.path.exists(path):  # noqa: PTH110
        return "not a regular file; save the data to one first."
    if on_disk and os.path.islink(path):  # noqa: PTH114
        return f"a link to {path.readlink()}, which leads to no file."
    nearby = sorted(file.name for file in root.glob("[!.]*"))
    hint = f" {suggest(rest[0], nearby, most=8)}" if nearby else ""
    return f"no such file in {root.absolute()}.{hint}"
