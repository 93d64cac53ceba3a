"""`data.json`: where a run's prepared data lies, and how to know it again."""

from dataclasses import dataclass
from pathlib import Path

from recsys.storage import DamagedFileError, Format, place_of

_FORMAT = Format(1)
_NAME = "data.json"


@dataclass(frozen=True)
class DataNote:
    folder: Path
    fingerprint: str
    working_directory: Path
    """What the run's relative paths started from."""

    def write(self, run: Path) -> None:
        _FORMAT.write(run / _NAME, {key: str(v) for key, v in vars(self).items()}, indent=2)

    @classmethod
    def read(cls, run: Path) -> "DataNote":
        note = _FORMAT.read(run / _NAME)
        try:
            return cls(
                place_of(note["folder"]), note["fingerprint"], Path(note["working_directory"])
            )
        except (KeyError, TypeError):
            raise DamagedFileError(run / _NAME, "it doesn't name the run's data") from None
