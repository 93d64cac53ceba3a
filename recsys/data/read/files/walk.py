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
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from recsys.data.read.files.table_formats import LOG_FOLDERS
from recsys.storage import Address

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


def split_pattern(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The longest start of `path` that is a folder, and the names after it."""
    root = next((it for it in (path, *path.parents) if _is_folder(it)), Path())
    return root, path.parts[len(root.parts) :]


class Walk:
    """The files below `root` that match `pattern`, which has a glob for each level."""

    def __init__(self, root: Path, pattern: tuple[str, ...]) -> None:
        self.files: list[Path] = []
        self.passed: dict[str, list[Path]] = defaultdict(list)
        """What was passed over, by the reason."""
        self.logs: list[Path] = []
        """The folders that are named like the log of a table."""
        self._root = root
        self._pattern = pattern
        self._seen: set[object] = set()
        # What lies behind fewer links comes first, so a file is known by its own name if it can be.
        self._waiting = [(0, natural_order(""), root, self._with_skips({0}))]
        while self._waiting:
            links, _, path, places = heapq.heappop(self._waiting)
            try:
                self._visit(path, places, links)
            except OSError as error:
                broken = error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)
                self.passed["broken links" if broken else "unreadable"].append(path)

    def _visit(self, path: Path, places: frozenset[int], links: int) -> None:
        """`places` are the levels of the pattern that a name inside `path` may match."""
        status = path.stat()
        is_folder = stat.S_ISDIR(status.st_mode)
        key = (identity(status), places if is_folder else None)
        if not is_folder and len(self._pattern) not in places:
            return
        if key in self._seen or (is_folder and links and self._leads_up(path)):
            self.passed["reached twice"].append(path)
        elif is_folder:
            self._enter(path, places, links)
        elif not stat.S_ISREG(status.st_mode):
            self.passed["not regular files"].append(path)
        elif not status.st_size:
            self.passed["empty"].append(path)
        else:
            self.files.append(path)
        self._seen.add(key)

    def _enter(self, folder: Path, places: frozenset[int], links: int) -> None:
        for path in folder.iterdir():
            is_folder = _is_folder(path)
            if is_folder and path.name in LOG_FOLDERS:
                self.logs.append(path)
            why = _why_not_data(path.name, is_folder)
            steps = self._steps(path.name, places)
            if not is_folder and (isinstance(path, Address) or os.path.exists(path)):  # noqa: PTH110
                steps = [step for step in steps if step[1] == len(self._pattern)]
            # A glob such as `_part*` asks for the kind of name that would be passed over.
            reached = {
                place
                for glob, place in steps
                if why is None or why == _why_not_data(glob, is_folder)
            }
            if reached:
                is_link = not isinstance(path, Address) and os.path.islink(path)  # noqa: PTH114
                order = (links + is_link, natural_order(str(path)))
                heapq.heappush(self._waiting, (*order, path, self._with_skips(reached)))
            elif steps and why:
                self.passed[why].append(path)

    def _steps(self, name: str, places: frozenset[int]) -> list[tuple[str, int]]:
        """Each glob that takes `name`, with the place in the pattern that it leads to."""
        steps = []
        for place in places:
            glob = self._pattern[place] if place < len(self._pattern) else "**"
            if glob == "**":
                steps.append((glob, place))
            elif name == glob or fnmatchcase(name, glob):
                steps.append((glob, place + 1))
        return steps

    def _with_skips(self, places: set[int]) -> frozenset[int]:
        """`**` may stand for no folder at all."""
        for place, glob in enumerate(self._pattern):
            if glob == "**" and place in places:
                places.add(place + 1)
        return frozenset(places)

    def _leads_up(self, folder: Path) -> bool:
        """Whether a link leads above itself, which would bring in all that lies beside the data."""
        target = folder.resolve()
        return any(it.resolve().is_relative_to(target) for it in (folder.parent, self._root))


def _is_folder(path: Path) -> bool:
    """Not where that may not be asked."""
    return path.is_dir() if isinstance(path, Address) else os.path.isdir(path)  # noqa: PTH112


def _why_not_data(name: str, is_folder: bool) -> str | None:
    # A folder such as `_day=3` holds a column.
    if is_folder and (name[0] not in "._" or re.match(r"_.*=", name)) and name != "lost+found":
        return None
    return next((why for why, names in _NOT_DATA.items() if names.fullmatch(name)), None)
