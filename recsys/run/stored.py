"""What scoring needs from a run's folder beside its checkpoints."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from recsys import comm
from recsys.config.stored import StoredConfig
from recsys.data import Dataset
from recsys.embedding import Placement
from recsys.errors import UserError
from recsys.run.preparing import prepare_here
from recsys.runs.data_note import DataNote


def dataset_of(run: Path) -> Dataset:
    """The data set that `run` trained on, prepared again if need be. All ranks must call."""
    return Dataset(comm.on_rank_zero(lambda: _find_dataset(run)))


def placements_of(run: Path, tables: Iterable[str]) -> dict[str, Placement]:
    """Where each table's weights lay. A checkpoint that was taken out of its run has no say."""
    if not (run / "config.yaml").exists():
        return dict.fromkeys(tables, Placement())
    stored = StoredConfig(run / "config.yaml")
    return {name: stored.placement(name) for name in tables}


def _find_dataset(run: Path) -> Path:
    note = DataNote.read(run)
    folder, start = note.folder, note.working_directory
    if not folder.is_dir():
        stored = StoredConfig((run / "config.yaml").resolve())
        with contextlib.chdir(start if start.is_dir() else Path.cwd()):
            settings = map(stored.setting, ("data", "init_from", "drop_ids_after"))
            folder = prepare_here(*settings).resolve()
    if Dataset(folder).fingerprint != note.fingerprint:
        raise UserError(
            f"The data that {run} trained on has changed since, so its parts cannot be told "
            "apart any more. Name a file to work on instead."
        )
    return folder
