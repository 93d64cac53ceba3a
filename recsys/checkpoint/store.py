"""A run's `checkpoints/`: adding one whole, finding the newest good one, dropping old ones."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from recsys import distributed
from recsys.checkpoint.layouts import InStore, OnDisk
from recsys.checkpoint.load import LocalShards, read_together
from recsys.checkpoint.manifest import MANIFEST, Checkpoint, DamagedCheckpointError
from recsys.checkpoint.progress import REFIT, Progress
from recsys.checkpoint.save import SaveBuffer, Saving
from recsys.distributed import warn
from recsys.errors import UserError
from recsys.storage import Address, checksums_of, writing
from recsys.storage.stores import StoreError


class Saveable(Protocol):
    """Something that writes itself into a folder, as an encoder does."""

    def save(self, folder: Path, /) -> object: ...


class CheckpointStore:
    """Saves, finds and deletes the checkpoints of one run."""

    def __init__(self, run: Path, require_owner: Callable[[], None] = lambda: None) -> None:
        """Rank 0 calls `require_owner` before it changes what other jobs can see."""
        self.path, self._require_owner = run / "checkpoints", require_owner
        is_refit = run.name == REFIT and (run.parent / self.path.name).is_dir()
        self._run_dir = run.parent if is_refit else run
        self._layout = (InStore if isinstance(run, Address) else OnDisk)(self.path)

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:09d}"

    def steps(self) -> list[int]:
        """Oldest first."""
        return sorted(int(folder.name[5:]) for folder in self._layout.whole())

    def open(self, step: int) -> Checkpoint:
        """Open a step's checkpoint. All ranks must call, and all get it or the same error."""

        def check() -> None:
            checkpoint = Checkpoint.open(self.folder(step))
            if distributed.rank() == 0:
                _ = checkpoint.encoder_folder

        read_together(check)
        return Checkpoint.open(self.folder(step))

    def begin(
        self,
        tensors: Mapping[str, LocalShards],
        values: dict[str, Any],
        progress: Progress,
        identity: dict[str, Any],
        encoder: Saveable | None,
        buffer: SaveBuffer,
    ) -> Callable[[], None]:
        """Begin a new checkpoint. Afterwards the tensors may change, and the result finishes it.

        If either fails, all stays as it was. All ranks must call both.
        """
        staging = distributed.on_rank_zero(lambda: self._layout.begin(self.folder(progress.step)))
        with self._undone_on_failure(progress.step):
            saving = Saving(tensors, staging, buffer)

        def finish() -> None:
            with self._undone_on_failure(progress.step):
                checkpoint = Checkpoint(staging, progress, identity, values, saving.finish(), {})
                distributed.on_rank_zero(lambda: self._publish(checkpoint, encoder))

        return finish

    @contextmanager
    def _undone_on_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            way_on = distributed.on_rank_zero(self._undo)
            raise UserError(
                f"The checkpoint of step {step} was not saved. {error} "
                f"Once that is mended, run_dir={self._run_dir} {way_on}."
            ) from None

    def _undo(self) -> str:
        with suppress(StoreError):
            self._require_owner()
            steps = self.clean_up()
            return f"continues from step {steps[-1]}" if steps else "starts again"
        return "continues from its last checkpoint"

    def update(self, progress: Progress) -> None:
        """Record new progress in the checkpoint of the same step. Rank 0 alone calls."""
        self._require_owner()
        replace(Checkpoint.open(self.folder(progress.step)), progress=progress).write_manifest()

    def prune(self, keep: int) -> None:
        """Keep the newest checkpoints, and the best as each of those knows it. Rank 0 alone."""
        self._require_owner()
        if len(steps := self.steps()) <= keep:
            return
        kept = set(steps[-keep:])
        for step in steps[-keep:]:
            with suppress(DamagedCheckpointError):
                kept |= Checkpoint.open(self.folder(step)).progress.needed_steps()
        for step in set(steps) - kept:
            self._layout.remove(self.folder(step))

    def remove_all(self) -> None:
        """Rank 0 alone calls."""
        self._require_owner()
        for step in self.steps():
            self._layout.remove(self.folder(step))

    def load_newest(self, load: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """Load the newest checkpoint that is not damaged, if there is any. All ranks must call."""
        damaged: dict[int, DamagedCheckpointError] = {}
        for step in reversed(distributed.on_rank_zero(self.clean_up)):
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

        def move() -> None:
            if step in self.steps():
                warn(f"{reason} It is kept as {self._layout.set_aside(self.folder(step))}.")
            else:
                warn(f"The checkpoint {self.folder(step)} is gone.")

        distributed.on_rank_zero(move)

    def stored_encoder(self) -> Checkpoint | None:
        """The newest checkpoint whose encoder is whole. This neither communicates nor writes."""
        for checkpoint in self._newest_first():
            with suppress(DamagedCheckpointError):
                _ = checkpoint.encoder_folder
                return checkpoint
        return None

    def newest(self) -> Checkpoint | None:
        """The newest whose manifest is whole. This neither communicates nor writes."""
        return next(self._newest_first(), None)

    def mend_encoders(self, encoder: Saveable) -> None:
        """Checkpoints share their encoder's files, so one fault spoils all. Rank 0 alone calls."""
        if not self.steps() or self.stored_encoder():
            return
        with writing(self.path), self._layout.scratch() as name:
            encoder.save(fresh := Path(name))
            checksums = checksums_of(fresh)
            for checkpoint in self._newest_first():
                if checkpoint.encoder_checksums == checksums:
                    self._layout.add_encoder(fresh, checksums, checkpoint.files)
                    warn(f"The encoder of {checkpoint.folder} was damaged, and has been restored.")

    def _newest_first(self) -> Iterator[Checkpoint]:
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpointError):
                yield Checkpoint.open(self.folder(step))

    def _publish(self, written: Checkpoint, encoder: Saveable | None) -> None:
        """A run's encoder never changes, so only its first checkpoint saves it."""
        with writing(written.folder), self._layout.scratch() as name:
            if earlier := self.stored_encoder():
                source, checksums = earlier.encoder_folder, earlier.encoder_checksums
            else:
                source = Path(name)
                if encoder is not None:
                    encoder.save(source)
                checksums = checksums_of(source)
            self._layout.add_encoder(source, checksums, written.folder)
        self._require_owner()
        self._layout.publish(
            replace(written, encoder_checksums=checksums), self.folder(written.step)
        )

    def clean_up(self) -> list[int]:
        """Delete what killed jobs left, and return the steps that remain. Rank 0 alone calls."""
        self._layout.clean_up()
        return self.steps()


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
