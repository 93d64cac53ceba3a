"""A run's `checkpoints/` folder: adding one whole, finding the newest good one, dropping old ones.

A checkpoint is written under a hidden name and renamed when it is on the disk. It is renamed to a
hidden name again before it is deleted. So a folder named `step-N` is complete at every moment.
"""

import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from recsys import comm
from recsys.errors import UserError
from recsys.training.checkpoint.manifest import (
    ENCODER,
    MANIFEST,
    Checkpoint,
    DamagedCheckpointError,
    checksums_of,
)
from recsys.training.checkpoint.storage import Parts, save_tensors
from recsys.training.display import warn
from recsys.training.files import sync, writing
from recsys.training.progress import Progress

_PARTIAL = ".partial-"


class Saveable(Protocol):
    def save(self, folder: Path, /) -> object: ...


class CheckpointStore:
    def __init__(self, run: Path) -> None:
        self.path = run / "checkpoints"

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:09d}"

    def steps(self) -> list[int]:
        """Oldest first."""
        names = [path.name for path in self.path.glob("step-*")]
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{9,}", name))

    def open(self, step: int) -> Checkpoint:
        """All ranks must call, and all get the same checkpoint or the same error."""
        outcomes = comm.gather_objects(_try_to_open(self.folder(step)))
        for outcome in outcomes:
            if outcome is not None:
                raise outcome
        return Checkpoint.open(self.folder(step))

    def add(
        self,
        tensors: Mapping[str, Parts],
        values: dict[str, Any],
        progress: Progress,
        identity: dict[str, Any],
        encoder: Saveable | None,
    ) -> None:
        """Save a new checkpoint, or leave all as it was. All ranks must call."""
        draft = comm.on_rank_zero(self._new_draft)
        try:
            index = save_tensors(tensors, draft)
            checkpoint = Checkpoint(draft, progress, identity, values, index, {})
            comm.on_rank_zero(lambda: self._publish(checkpoint, encoder))
        except UserError as error:
            steps = comm.on_rank_zero(self._clean_up)
            way_on = f"continues from step {steps[-1]}" if steps else "starts again"
            raise UserError(
                f"The checkpoint of step {progress.step} was not saved. {error} "
                f"Once that is mended, run_dir={self.path.parent} {way_on}."
            ) from None

    def update(self, progress: Progress) -> None:
        """Record new progress in the checkpoint of the same step. Rank 0 alone calls."""
        replace(Checkpoint.open(self.folder(progress.step)), progress=progress).write_manifest()

    def prune(self, keep: int) -> None:
        """Keep the newest checkpoints, and the best as each of those knows it. Rank 0 alone."""
        steps = self.steps()
        kept = set(steps[-keep:])
        for step in steps[-keep:]:
            with suppress(DamagedCheckpointError):
                kept |= Checkpoint.open(self.folder(step)).progress.needed_steps()
        with writing(self.path):
            for step in set(steps) - kept:
                self.folder(step).rename(self._hidden_name())
        self._clean_up()

    def load_newest(self, load: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """Load the newest checkpoint that is not damaged, if there is any. All ranks must call."""
        damaged: dict[int, DamagedCheckpointError] = {}
        for step in reversed(comm.on_rank_zero(self._clean_up)):
            try:
                checkpoint = self.open(step)
                load(checkpoint)
            except DamagedCheckpointError as error:
                damaged[step] = error
                continue
            for newer, reason in damaged.items():
                self.set_aside(newer, reason)
            return checkpoint
        if damaged:
            reasons = " ".join(map(str, damaged.values()))
            raise UserError(
                f"No checkpoint of this run can be loaded. {reasons} "
                "Restore one from a backup, or start again in another run_dir."
            )
        return None

    def set_aside(self, step: int, reason: DamagedCheckpointError) -> None:
        """All ranks must call."""

        def rename() -> None:
            folder = self.folder(step)
            if not folder.exists():
                warn(f"The checkpoint {folder} is gone.")
                return
            aside = folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}")
            with writing(aside):
                folder.rename(aside)
            warn(f"{reason} It is kept as {aside.name}.")

        comm.on_rank_zero(rename)

    def _hidden_name(self) -> Path:
        # Unique, since a rank of a killed job may still be writing to an earlier draft.
        return self.path / f"{_PARTIAL}{uuid.uuid4().hex}"

    def _new_draft(self) -> Path:
        draft = self._hidden_name()
        with writing(draft):
            draft.mkdir(parents=True)
        return draft

    def _publish(self, draft: Checkpoint, encoder: Saveable | None) -> None:
        with writing(draft.folder):
            (draft.folder / ENCODER).mkdir()
            if encoder is not None:
                encoder.save(draft.folder / ENCODER)
            for path in (draft.folder / ENCODER, *(draft.folder / ENCODER).rglob("*")):
                sync(path)
            replace(draft, encoder_checksums=checksums_of(draft.folder / ENCODER)).write_manifest()
            draft.folder.rename(self.folder(draft.step))
            sync(self.path)

    def _clean_up(self) -> list[int]:
        """Delete what is half written or half deleted; return the steps that remain."""
        for path in self.path.glob(f"{_PARTIAL}*"):
            shutil.rmtree(path, ignore_errors=True)
        return self.steps()


def _try_to_open(folder: Path) -> UserError | None:
    try:
        checkpoint = Checkpoint.open(folder)
        if comm.rank() == 0:
            _ = checkpoint.encoder_folder
    except UserError as error:
        return error
    return None


def best_checkpoint(run: Path) -> Checkpoint:
    """A run's best validation point, or its newest checkpoint if it has had no validation.

    `run` may also be one checkpoint's own folder. This neither communicates nor writes.
    """
    if (run / MANIFEST).exists():
        return Checkpoint.open(run)
    store = CheckpointStore(run)
    steps = store.steps()
    if not steps:
        problem = "has no checkpoint" if run.exists() else "does not exist"
        raise UserError(f"{run} {problem}. Give the folder of a run, or of one checkpoint in it.")
    for step in reversed(steps):
        try:
            newest = Checkpoint.open(store.folder(step))
            break
        except DamagedCheckpointError as error:
            if step == steps[0]:
                raise
            warn(f"{error} Looking at the one before it.")
    best = newest.progress.best()
    if best is None:
        return newest
    if best.step not in steps:
        raise UserError(
            f"{store.folder(best.step)}, the run's best checkpoint, is gone. "
            f"To use another, give its own folder, such as {newest.folder}."
        )
    return Checkpoint.open(store.folder(best.step))
