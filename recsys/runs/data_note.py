"""`data.json`: where a run's prepared data lies, how to know it again, and what it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recsys.storage import DamagedFileError, Format, resolve_path

_FORMAT = Format(1)
_NAME = "data.json"


@dataclass(frozen=True)
class DataNote:
    """What a run records of its prepared data."""

    folder: Path
    fingerprint: str
    working_directory: Path
    """What the run's relative paths started from."""
    about: dict[str, Any] = field(default_factory=dict)
    """For the report, and for a warm start's penalty."""

    def write(self, run: Path) -> None:
        _FORMAT.write(
            run / _NAME,
            {key: str(v) for key, v in vars(self).items()} | {"about": self.about},
            indent=2,
        )

    @classmethod
    def read(cls, run: Path) -> "DataNote":
        note = _FORMAT.read(run / _NAME)
        try:
            folder, start = resolve_path(note["folder"]), Path(note["working_directory"])
            return cls(folder, note["fingerprint"], start, note.get("about", {}))
        except (KeyError, TypeError):
            raise DamagedFileError(run / _NAME, "it doesn't name the run's data") from None
