"""What a prepared data set is made from: settings, and files as they are at one moment."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from recsys.data.cache import content_digest, digest_of, has_digest
from recsys.data.declarations import changed_fields
from recsys.data.preparation.executor import Executor
from recsys.data.readers.files import Listing
from recsys.data.schema_inference.sources import input_files, other_files, require_path
from recsys.data.settings import MIN_COUNT, DataSettings
from recsys.errors import UserError
from recsys.storage.moving import in_parallel

_WORTH_A_JOB = 2**28
"""Of a file, in bytes."""


@dataclass(frozen=True)
class Origin:
    """The settings and the files that a data set is prepared from."""

    settings: DataSettings
    located: DataSettings
    files: dict[str, Listing]
    identity: dict[str, str]
    """By the keys that users type. Files count by content, not name, and defaults not at all."""
    stamps: dict[Path, tuple[object, ...]]

    @classmethod
    def of(cls, settings: DataSettings, executor: Executor | None = None) -> "Origin":
        located = settings.located()
        require_path(located)
        # A stream's own files come and go.
        files = other_files(located) if located.stream else input_files(located)
        stamps = {file: _stamp(file) for listing in files.values() for file in listing.files}
        if executor is not None:
            _share_out_digests(list(stamps), executor)
        values, defaults = asdict(located), asdict(DataSettings()) | {"split": None}
        values["split"] = located.chosen_split
        values["counters"], defaults["counters"] = "auto" if located.adds_counters else None, None
        counts = located.adds_counters or any(it.by for it in located.features.values())
        values["min_count"] = (
            None if located.min_count == MIN_COUNT and not counts else located.min_count
        )
        values |= {"path": None, "follow": False} if located.stream else {}
        values["vocabulary"] = (
            "growing" if located.vocabulary == "growing" and not located.stream else None
        )
        for join in values["joins"]:
            del join["path"]
        values["features"] = {name: changed_fields(it) for name, it in located.features.items()}
        changed = {key: json.dumps(values[key]) for key in defaults if values[key] != defaults[key]}
        changed |= {key: _content(listing) for key, listing in files.items()}
        identity = {f"data.{key}": value for key, value in changed.items()}
        return cls(settings, located, files, identity, stamps)

    def matches(self, identity: Mapping[str, str]) -> bool:
        """Whether a data set of this identity was made from these files and settings."""
        return self.identity == {key: it for key, it in identity.items() if key != "init_from"}

    def require_unchanged(self) -> None:
        """Rows that were read from a changing file must not be stored under its old content."""
        # An address is asked afresh: it was read by the size and version that its listing gave.
        now = in_parallel(lambda file: _stamp(file.resolve()), self.stamps)
        pairs = zip(self.stamps.items(), now, strict=True)
        changed = [str(file) for (file, stamp), its in pairs if its != stamp]
        changed = changed or [
            f"A file of data.{key}"
            for key, listing in self.files.items()
            if _content(listing) != self.identity[f"data.{key}"]
        ]
        if changed:
            raise UserError(
                f"{changed[0]} changed while it was being read. Start again once it is complete, "
                "or train on a copy of it."
            )


def _share_out_digests(files: list[Path], executor: Executor) -> None:
    """Have the workers read the large files that are new. The cache notes each digest."""
    new = [[it] for it in files if it.stat().st_size > _WORTH_A_JOB and not has_digest(it)]
    list(executor.map("checking the files", content_digest, new, len(new)))


def _content(listing: Listing) -> str:
    content = content_digest(listing.files)
    partitions = [listing.partitions.get(file) for file in listing.files]
    return f"content {digest_of([content, partitions]) if any(partitions) else content}"


def _stamp(file: Path) -> tuple[object, ...]:
    try:
        status = file.stat()
    except FileNotFoundError:
        return ()
    # Some stores quote a version, but not in their listings.
    version = getattr(status, "version", "").strip('"')
    return status.st_ino, status.st_size, version or status.st_mtime_ns
