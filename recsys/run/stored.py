"""What scoring needs from a run's folder beside its checkpoints."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from recsys import comm
from recsys.config.stored import StoredConfig
from recsys.data import Dataset
from recsys.embedding import TableOptions
from recsys.errors import UserError
from recsys.run.preparing import prepare_here

_DATA_NOTE = "data.json"
_FORMAT = 1


def note_dataset(run: Path, folder: Path, dataset: Dataset) -> None:
    """Record where the run's prepared data lies, and what its relative paths started from."""
    note = {
        "format": _FORMAT,
        "folder": str(folder.resolve()),
        "fingerprint": dataset.fingerprint,
        "working_directory": str(Path.cwd()),
    }
    draft = run / f"{_DATA_NOTE}.tmp"
    draft.write_text(json.dumps(note, indent=2) + "\n", encoding="utf-8")
    draft.replace(run / _DATA_NOTE)


def dataset_of(run: Path) -> Dataset:
    """The data set that `run` trained on, prepared again if need be. All ranks must call."""
    return Dataset(comm.on_rank_zero(lambda: _find_dataset(run)))


def table_options_of(run: Path, names: Iterable[str]) -> dict[str, TableOptions]:
    """The options under which the run's tables can be loaded for scoring, on any ranks."""
    stored = StoredConfig(run / "config.yaml")
    return {name: stored.scoring_options(name) for name in names}


def _find_dataset(run: Path) -> Path:
    try:
        note = json.loads((run / _DATA_NOTE).read_text(encoding="utf-8"))
        if note["format"] != _FORMAT:
            raise ValueError(f"it has format {note['format']}. Upgrade recsys to read it")
        folder, start = Path(note["folder"]), Path(note["working_directory"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{run / _DATA_NOTE} cannot be read: {error}.") from None
    if not folder.is_dir():
        stored = StoredConfig((run / "config.yaml").resolve())
        with contextlib.chdir(start if start.is_dir() else Path.cwd()):
            settings = map(stored.setting, ("data", "init_from", "drop_ids_after"))
            folder = prepare_here(*settings).resolve()
    if Dataset(folder).fingerprint != note.get("fingerprint"):
        raise UserError(
            f"The data that {run} trained on has changed since, so its parts cannot be told "
            "apart any more. Name a file to work on instead."
        )
    return folder
