"""From a setting's path to its files, their partition columns, and what was passed over."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote_to_bytes

from recsys.data.readers.files.table_formats import delta_files, delta_tables, logs_above
from recsys.data.readers.files.walk import Walk, identity, is_known, natural_order, split_pattern
from recsys.errors import SettingError, UserError, require, suggest
from recsys.storage import Address, resolve_path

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
    delta_tables: Sequence[Path] = ()
    """Those that some of the files belong to."""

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


def find_files(pattern: str, key: str) -> Listing:
    """List the data files that a path, a folder or a glob stands for. `key` names the setting."""
    require(bool(pattern), key, pattern, "name a file, a folder or a glob")
    path = resolve_path(pattern)
    root, rest = split_pattern(path)
    if rest and is_known(path.is_file):
        found = _listed(root, [path.pinned() if isinstance(path, Address) else path])
    elif rest and (is_known(path.is_symlink) or is_known(path.exists)):
        found = Listing([])
    else:
        found = _walked(root, rest)
    if not found.files:
        given = str(path) if isinstance(path, Address) else pattern
        raise SettingError(key, given, " ".join([_why_nothing(path), *found.notes]))
    found.files.sort(key=lambda file: natural_order(str(file)))
    return found


def has_files(path: Path) -> bool:
    """Whether `path` exists, or is a glob that matches some data."""
    return path.exists() or bool(Walk(*split_pattern(path)).files)


def _walked(root: Path, pattern: tuple[str, ...]) -> Listing:
    walk, whole = Walk(root, pattern), _absolute(root)
    files = {whole / file.relative_to(root): file for file in walk.files}
    folders = {folder for path in {it.parent for it in files} for folder in (path, *path.parents)}
    logs = [*logs_above(whole), *(whole / log.relative_to(root) for log in walk.logs)]
    partitions: dict[Path, dict[str, str]] = {}
    tables = delta_tables(log for log in logs if log.parent in folders)
    for table in tables:
        live = delta_files(table)
        for path in [it for it in files if table in it.parents and it not in live]:
            walk.passed["no longer in the Delta table"].append(files.pop(path))
        # The walk misses what was written since, and what has the name of a hidden file.
        for path in [it for it in live if not pattern and it not in files and whole in it.parents]:
            if not path.is_file():
                raise UserError(f"The Delta table {table} lists {path}, which is not there.")
            files[path] = root / path.relative_to(whole)
        partitions |= {files[path]: live[path] for path in live.keys() & files.keys()}
    notes = [f"Passed over as {why}: {_some(them)}." for why, them in sorted(walk.passed.items())]
    found = _listed(root, list(files.values()))
    for file, values in partitions.items():
        found.partitions[file] = found.partitions.get(file, {}) | values
    return replace(found, notes=notes, delta_tables=tables)


def _absolute(path: Path) -> Path:
    return path if isinstance(path, Address) else Path(os.path.abspath(path))  # noqa: PTH100


def _listed(root: Path, files: list[Path]) -> Listing:
    """With columns from `name=value` folders below `root`, and from those right above it."""
    upwards = reversed(_absolute(root).parts)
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
    return Listing(files, partitions)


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
    if is_known(path.exists):
        return "not a regular file; save the data to one first."
    if is_known(path.is_symlink):
        return f"a link to {path.readlink()}, which leads to no file."
    nearby = sorted(file.name for file in root.glob("[!.]*"))
    hint = f" {suggest(rest[0], nearby, most=8)}" if nearby else ""
    return f"no such file in {root.absolute()}.{hint}"
