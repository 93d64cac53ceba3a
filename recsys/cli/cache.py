"""`recsys cache`: what the cache holds, and removing what no run uses."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from recsys.data.cache import cache_dir, holding, is_entry, remove_entry, runs_noted
from recsys.data.encoder.encoder import FORMAT
from recsys.data.frames import FRAMES
from recsys.data.preparation.shards import SHARDS, CacheLabel
from recsys.data.schema_inference.describe import aligned
from recsys.errors import UserError
from recsys.runs.data_note import DataNote
from recsys.storage import discard_drafts_of, writing
from recsys.storage.atomic import drafts_in, target_of
from recsys.storage.lease import Held
from recsys.storage.stores import NoBucketError, StoreError

_KINDS = ("prepared", "synthetic", "downloads", FRAMES, SHARDS)


@dataclass(frozen=True)
class _Entry:
    folder: Path
    size: int
    made: datetime
    runs: list[Path]
    """Those that exist, and were trained on it, or on the last data set that was made of it."""

    @property
    def is_unused(self) -> bool:
        """A download is never made again for nothing, so it stays."""
        return not self.runs and self.folder.parent.name != "downloads"

    def line(self) -> list[str]:
        name = self.folder.relative_to(cache_dir()).as_posix()
        more = f" and {len(self.runs) - 1} more" * (len(self.runs) > 1)
        use = f"{self.runs[0]}{more}" if self.runs else "unused" if self.is_unused else "kept"
        if self.folder.parent.name == SHARDS:
            use += f", from {CacheLabel.of(self.folder).log}"
        return [name, _megabytes(self.size).rjust(12), f"{self.made:%Y-%m-%d %H:%M}", use]


def describe_cache() -> str:
    """A table of the cache's entries, their sizes and the runs that use them."""
    entries = _entries()
    if not entries:
        return f"{cache_dir()} is empty."
    header = ["entry", "size".rjust(12), "made", "used by"]
    unused = [entry for entry in entries if entry.is_unused]
    lines = [f"{cache_dir()} holds {_total(entries)}:"]
    lines += aligned([header, *(entry.line() for entry in entries)])
    if unused:
        lines.append(f"`recsys cache --prune` removes {_total(unused)}.")
    return "\n".join(lines)


def prune_cache() -> str:
    """What is being made just now is left alone. What a killed job left half made goes."""
    removed = []
    with writing(cache_dir()):
        for entry in _entries():
            with suppress(Held), holding(entry.folder, wait=False):
                if entry.is_unused:
                    remove_entry(entry.folder)
                    removed.append(entry)
        for name in {it for kind in _KINDS for it in _begun_in(cache_dir() / kind)}:
            with suppress(Held), holding(name, wait=False):
                discard_drafts_of(name)
    return f"Removed {_total(removed)}.\n{describe_cache()}"


def _begun_in(folder: Path) -> list[Path]:
    return [folder / target_of(draft) for draft in drafts_in(folder)]


def _entries() -> list[_Entry]:
    runs: dict[str, list[Path]] = {}
    for run in runs_noted():
        for name in _used_by(run):
            runs.setdefault(name, []).append(run)
    folders = [it for kind in _KINDS for it in (cache_dir() / kind).glob("*") if is_entry(it)]
    entries = [
        _Entry(
            folder,
            sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()),
            datetime.fromtimestamp(max((it.stat().st_mtime for it in folder.iterdir()), default=0)),
            runs.get(_fingerprint(folder), []),
        )
        for folder in folders
    ]
    return sorted(entries, key=lambda entry: entry.made)


def _used_by(run: Path) -> Iterator[str]:
    """Nothing, if the run is gone. A store that doesn't answer may still hold it."""
    try:
        yield DataNote.read(run).fingerprint
        yield from re.findall(rf"/{FRAMES}/(\w+)/", (run / "config.yaml").read_text("utf-8"))
    except (UserError, OSError) as error:
        if isinstance(error, StoreError) and not isinstance(error, NoBucketError):
            raise UserError(f"Can't tell what the run {run} uses. {error}") from None


def _fingerprint(folder: Path) -> str:
    if folder.parent.name == SHARDS:
        return CacheLabel.of(folder).entry
    try:
        return str(FORMAT.read(folder / "encoder" / "encoder.json").get("fingerprint"))
    except UserError:
        return folder.name


def _total(entries: list[_Entry]) -> str:
    size = _megabytes(sum(entry.size for entry in entries))
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} of {size}"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
