"""The one walk behind folders, globs and links.

A folder is a pattern that has been matched to its end, so both meet the same rule: what the user
spelled out is read, and what was merely found is read unless it is plainly not data.
"""

import errno
import heapq
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from recsys.data.readers.files.table_formats import LOG_FOLDERS

_PROSE = r"(\.(txt|rst|html?|pdf|rtf))?"
_NOT_DATA = {
    "hidden or unfinished": re.compile(
        r"[._].*|~\$.*|.*(~|\.tmp|\.inprogress|\.crdownload|\._COPYING_)|lost\+found"
    ),
    "not data": re.compile(
        rf"(?i:([^.]*[-_ ])?readme([-_ ][^.]*|\.[a-z]{{2}}(?=\.))?{_PROSE})"
        rf"|(?i:(licen[cs]e|copying){_PROSE})"
        rf"|(LICEN[CS]E[-_](\.\d|[^.])*|NOTICE|CHANGELOG)(?i:{_PROSE})"
        r"|(?i:.*\.(md|crc|md5|sha1|sha256)|thumbs\.db|desktop\.ini)"
    ),
}


def natural_order(text: str) -> tuple[list[Any], str]:
    """A sort key that puts `day_2` before `day_10`."""
    pieces = re.split(r"([0-9]{1,30})", text.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], text


def identity(status: os.stat_result) -> tuple[int, int]:
    """The same for every name of one file."""
    return status.st_dev, status.st_ino


def is_known(question: Callable[[], bool]) -> bool:
    """Ask a path a question such as `is_dir`, and take a refusal for a no."""
    with suppress(OSError):
        return question()
    return False


def split_pattern(path: Path) -> tuple[Path, tuple[str, ...]]:
    """Split `path` into its longest start that is a folder, and the names after that."""
    root = next((it for it in (path, *path.parents) if is_known(it.is_dir)), Path())
    return root, path.parts[len(root.parts) :]


class Walk:
    """Finds the files below `root` that match `pattern`, which has a glob for each level."""

    def __init__(self, root: Path, pattern: tuple[str, ...]) -> None:
        self.files: list[Path] = []
        self.passed: dict[str, list[Path]] = defaultdict(list)
        """What was passed over, by the reason."""
        self.logs: list[Path] = []
        """The folders that are named like the log of a table."""
        self._root = root
        self._seen: set[object] = set()
        # What lies behind fewer links comes first, so a file is known by its own name if it can be.
        self._waiting = [(0, natural_order(""), root, frozenset([pattern]))]
        while self._waiting:
            links, _, path, patterns = heapq.heappop(self._waiting)
            try:
                self._visit(path, patterns, links)
            except OSError as error:
                broken = error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)
                self.passed["broken links" if broken else "unreadable"].append(path)

    def _visit(self, path: Path, patterns: frozenset[tuple[str, ...]], links: int) -> None:
        """`patterns` are what is left to match inside `path`. An empty one takes everything."""
        status = path.stat()
        is_folder = stat.S_ISDIR(status.st_mode)
        key = (identity(status), patterns if is_folder else None)
        if key in self._seen or (is_folder and links and self._leads_up(path)):
            self.passed["reached twice"].append(path)
        elif is_folder:
            self._enter(path, patterns, links)
        elif not stat.S_ISREG(status.st_mode):
            self.passed["not regular files"].append(path)
        elif not status.st_size:
            self.passed["empty"].append(path)
        else:
            self.files.append(path)
        self._seen.add(key)

    def _enter(self, folder: Path, patterns: frozenset[tuple[str, ...]], links: int) -> None:
        for path in folder.iterdir():
            is_folder = is_known(path.is_dir)
            if is_folder and path.name in LOG_FOLDERS:
                self.logs.append(path)
            why = _why_not_data(path.name, is_folder)
            steps = [step for pattern in patterns for step in _steps(path.name, pattern)]
            if not is_folder and is_known(path.exists):
                steps = [(glob, rest) for glob, rest in steps if not rest]
            # A glob such as `_part*` asks for the kind of name that would be passed over.
            left = [rest for glob, rest in steps if why in (None, _why_not_data(glob, is_folder))]
            if left:
                order = (links + is_known(path.is_symlink), natural_order(str(path)))
                heapq.heappush(self._waiting, (*order, path, frozenset(left)))
            elif steps and why:
                self.passed[why].append(path)

    def _leads_up(self, folder: Path) -> bool:
        """Whether a link leads above itself, which would bring in all that lies beside the data."""
        target = folder.resolve()
        return any(it.resolve().is_relative_to(target) for it in (folder.parent, self._root))


def _steps(name: str, pattern: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each glob at the start of `pattern` that takes `name`, with what is then left to match."""
    if pattern in ((), ("**",)):
        yield "**", ()
    elif pattern[0] == "**":
        yield "**", pattern
        yield from _steps(name, pattern[1:])  # It may stand for no folder at all.
    elif name == pattern[0] or fnmatchcase(name, pattern[0]):
        yield pattern[0], pattern[1:]


def _why_not_data(name: str, is_folder: bool) -> str | None:
    # A folder such as `_day=3` holds a column.
    if is_folder and (name[0] not in "._" or re.match(r"_.*=", name)) and name != "lost+found":
        return None
    return next((why for why, names in _NOT_DATA.items() if names.fullmatch(name)), None)
