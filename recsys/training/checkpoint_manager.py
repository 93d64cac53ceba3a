"""Saving and continuing one run. All ranks must call every method that touches the disk."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from recsys import distributed
from recsys.checkpoint.id_maps import map_parts, restore_maps
from recsys.checkpoint.identity import changed_rates, identity_of, require_same
from recsys.checkpoint.load import Parts
from recsys.checkpoint.manifest import Checkpoint, DamagedCheckpointError
from recsys.checkpoint.progress import Progress, Validation
from recsys.checkpoint.save import SaveBuffer
from recsys.checkpoint.state import restore
from recsys.checkpoint.store import Saveable
from recsys.runs.run_dir import RunFolder
from recsys.training.settings import CheckpointSettings
from recsys.training.snapshots import restore_optimizer, snapshot
from recsys.training.step import TrainingStep

_MOST_SECONDS_UNSAVED = 15 * 60


class Kept(Protocol):
    """More that a run must remember, beside its model."""

    def snapshot(self) -> tuple[dict[str, Parts], dict[str, Any]]: ...

    def restore(self, checkpoint: Checkpoint) -> None: ...


class CheckpointManager:
    """Saves a run's checkpoints, and restores it from the newest or the best."""

    def __init__(
        self,
        folder: RunFolder,
        settings: CheckpointSettings,
        step: TrainingStep,
        identity: Mapping[str, Any],
        encoder: Saveable,
        more: Sequence[Kept] = (),
    ) -> None:
        self.identity = identity_of(identity, step.tables)
        self.rates_may_change = False
        self.changed: dict[str, list[Any]] = {}
        """The rates that differ from those of the checkpoint that was resumed: then and now."""
        self._run, self._store = folder.path, folder.checkpoints
        self._settings, self._encoder, self._more = settings, encoder, more
        self._tables, self._optimizer, self._maps = step.tables, step.optimizer, step.maps
        self._folder, self._buffer = folder, SaveBuffer(settings.buffer_gb)
        self._background = distributed.Background()
        self._saved: Progress | None = None
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        """By this rank's clock alone."""
        return time.monotonic() > self._saved_at + _MOST_SECONDS_UNSAVED

    def is_due(self, step: int, at_validation: bool, overdue: bool) -> bool:
        every = self._settings.every
        return step % every == 0 if every else at_validation or overdue

    def save(self, progress: Progress, wait: bool = True) -> None:
        """Save, unless this step is on disk already; then only `progress` may be new.

        Without `wait`, the writing goes on in the background, after that of the save before.
        """
        self._saved_at = time.monotonic()
        if self._saved != progress:
            self.wait()
            progress = copy.deepcopy(progress)
            finish = self._begin(progress)
            self._saved = progress

            def write() -> None:
                finish()
                distributed.on_rank_zero(lambda: self._store.prune(self._settings.keep))

            self._background.start(write)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Until the last save is whole. This raises if it has failed."""
        with distributed.activity("saving"):
            self._background.wait()

    def is_in_trouble(self) -> bool:
        """As far as this rank knows. If so on any, all should call `raise_trouble`."""
        return self._background.has_failed or self._folder.is_lost

    def raise_trouble(self) -> None:
        self.wait()
        distributed.on_rank_zero(self._folder.require_owner)

    def _begin(self, progress: Progress) -> Callable[[], None]:
        if self._saved is not None and self._saved.step == progress.step:
            return lambda: distributed.on_rank_zero(lambda: self._store.update(progress))
        tensors, values = snapshot(self._tables, self._optimizer)
        tensors |= map_parts(self._maps)
        for its_tensors, its_values in (kept.snapshot() for kept in self._more):
            tensors, values = tensors | its_tensors, values | its_values
        with distributed.activity("saving"):
            return self._store.begin(
                tensors, values, progress, self.identity, self._encoder, self._buffer
            )

    def remove_if_changed(self) -> None:
        """Remove the checkpoints, if they have another identity than this job."""

        def remove() -> None:
            if (newest := self._store.newest()) and newest.identity != self.identity:
                self._store.remove_all()

        distributed.on_rank_zero(remove)

    def resume(self) -> Progress | None:
        distributed.on_rank_zero(lambda: self._store.mend_encoders(self._encoder))
        checkpoint = self._store.load_newest(self._load)
        self._saved = checkpoint.progress if checkpoint else None
        return copy.deepcopy(self._saved)

    def load_best(self, progress: Progress) -> Validation | None:
        """Load the best weights that survive. Call it right after `save`."""
        holding: int | None = progress.step
        while (best := progress.best()) and best.step != holding:
            try:
                self._restore(self._store.open(best.step))
                holding = best.step
            except DamagedCheckpointError as error:
                if best.step == progress.step:
                    raise
                self._store.set_aside(best.step, error)
                holding, remaining = None, distributed.on_rank_zero(self._store.steps)
                for validation in progress.validations:
                    validation.lost = validation.step not in remaining
                self.save(progress)
        if holding is None:
            self._restore(self._store.open(progress.step))
        return best

    def _load(self, checkpoint: Checkpoint) -> None:
        self.changed = changed_rates(checkpoint.identity, self.identity)
        allowed = self.changed if self.rates_may_change else ()
        require_same(self._run, checkpoint.identity, self.identity, allowed)
        self._restore(checkpoint)
        restore_optimizer(checkpoint, self._optimizer)
        for kept in self._more:
            kept.restore(checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> None:
        restore(checkpoint, self._tables)
        restore_maps(checkpoint, self._maps)
