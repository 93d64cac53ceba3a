"""The folder of one log's pieces in the cache. It holds no more than the last preparation used."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from recsys.data.cache import cache_dir, digest_of, holding, remove_entry
from recsys.data.read.files.walk import split_pattern
from recsys.storage import place_of, write_whole
from recsys.storage.lease import Held
from recsys.storage.moving import in_parallel

SHELVES = "pieces"
KEPT_DAYS = 14
# Raised whenever a job would leave another file, to leave old pieces unused.
_REVISION = 2
_LABEL = "label.json"


class ShelfLabel(NamedTuple):
    log: str = ""
    used: float = 0.0
    """When a preparation last began or ended."""
    entry: str = ""
    """The fingerprint of the last data set that was made of the pieces."""

    @classmethod
    def of(cls, folder: Path) -> "ShelfLabel":
        with suppress(OSError, json.JSONDecodeError, UnicodeError, TypeError):
            return cls(*json.loads((folder / _LABEL).read_bytes()))
        return cls()


class Shelf:
    def __init__(self, folder: Path, log: str = "") -> None:
        self._folder, self._log = folder, log
        self._kept = {_LABEL}

    @classmethod
    def of_log(cls, pattern: str) -> "Shelf":
        """One for a file, or for all globs that start in one folder."""
        root, rest = split_pattern(path := place_of(pattern))
        log = str((path if rest and path.is_file() else root).resolve())
        return cls(cache_dir() / SHELVES / digest_of(log), log)

    def place(self, *key: object) -> Path:
        """Of the file that depends on `key` alone, which JSON can hold."""
        return self._folder / digest_of([_REVISION, key])

    def keep(self, file: Path) -> None:
        """For later preparations."""
        self._kept.add(file.name)

    @contextmanager
    def held(self) -> Iterator[None]:
        """By one job at a time, so that none removes what another reads."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with holding(self._folder):
            self._label(ShelfLabel.of(self._folder).entry)
            _remove_old(self._folder.parent)
            yield

    def tidy(self, entry: str) -> None:
        """Once that data set has been made."""
        unused = [file for file in self._folder.iterdir() if file.name not in self._kept]
        in_parallel(lambda file: file.unlink(missing_ok=True), unused)
        self._label(entry)

    def _label(self, entry: str) -> None:
        write_whole(self._folder / _LABEL, json.dumps(ShelfLabel(self._log, time.time(), entry)))


def _remove_old(shelves: Path) -> None:
    def is_old(folder: Path) -> bool:
        return folder.is_dir() and time.time() - ShelfLabel.of(folder).used > KEPT_DAYS * 86400

    for folder in filter(is_old, list(shelves.glob("[!.]*"))):
        with suppress(Held), holding(folder, wait=False):
            if is_old(folder):
                remove_entry(folder)
