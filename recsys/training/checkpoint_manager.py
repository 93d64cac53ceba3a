"""Saving and continuing one run. All ranks must call every method that touches the disk."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from recsys import distributed
from recsys.checkpoint.id_maps import map_parts, restore_maps
from recsys.checkpoint.identity import changed_rates, require_same
from recsys.checkpoint.load import LocalShards
from recsys.checkpoint.manifest import Checkpoint, DamagedCheckpointError
from recsys.checkpoint.progress import Progress, Validation
from recsys.checkpoint.save import SaveBuffer
from recsys.checkpoint.state import backlog_parts, dense_parts, restore, table_parts
from recsys.checkpoint.store import Saveable
from recsys.growing.id_maps import IdMaps
from recsys.runs.run_dir import RunFolder
from recsys.sharding import ShardedTables
from recsys.training.settings import CheckpointSettings

_MOST_SECONDS_UNSAVED = 15 * 60


class Stateful(Protocol):
    """What a run must remember beside its model, such as the dense optimizer."""

    def snapshot(self) -> tuple[dict[str, LocalShards], dict[str, Any]]: ...

    def restore(self, checkpoint: Checkpoint) -> None: ...


def snapshot(
    tables: ShardedTables, *others: Stateful
) -> tuple[dict[str, LocalShards], dict[str, Any]]:
    """Collect a checkpoint's live tensors, not copies, and its other values."""
    tensors = table_parts(tables) | backlog_parts(tables) | dense_parts(tables)
    values = {"table_step": tables.step}
    for its_tensors, its_values in (it.snapshot() for it in others):
        tensors, values = tensors | its_tensors, values | its_values
    return tensors, values


@dataclass
class CheckpointManager:
    """Saves a run's checkpoints, and restores it from the newest or the best."""

    folder: RunFolder
    settings: CheckpointSettings
    identity: dict[str, Any]
    encoder: Saveable
    tables: ShardedTables
    maps: IdMaps
    others: list[Stateful]
    average: Stateful
    """Unlike the others, it goes back with the weights to the best step."""

    def __post_init__(self) -> None:
        self.changed: dict[str, list[Any]] = {}
        """The rates that differ from those of the checkpoint that was resumed: then and now."""
        self._store, self._buffer = self.folder.checkpoints, SaveBuffer(self.settings.buffer_gb)
        self._background = distributed.Background()
        self._saved: Progress | None = None
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        """By this rank's clock alone."""
        return time.monotonic() > self._saved_at + _MOST_SECONDS_UNSAVED

    def is_due(self, step: int, at_validation: bool, overdue: bool) -> bool:
        every = self.settings.every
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
                distributed.on_rank_zero(lambda: self._store.prune(self.settings.keep))

            self._background.start(write)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Until the last save is whole. This raises if it has failed."""
        with distributed.activity("saving"):
            self._background.wait()

    def is_in_trouble(self) -> bool:
        """As far as this rank knows. If so on any, all should call `raise_trouble`."""
        return self._background.has_failed or self.folder.is_lost

    def raise_trouble(self) -> None:
        self.wait()
        distributed.on_rank_zero(self.folder.require_owner)

    def _begin(self, progress: Progress) -> Callable[[], None]:
        if self._saved is not None and self._saved.step == progress.step:
            return lambda: distributed.on_rank_zero(lambda: self._store.update(progress))
        tensors, values = snapshot(self.tables, self.average, *self.others)
        tensors |= map_parts(self.maps)
        with distributed.activity("saving"):
            return self._store.begin(
                tensors, values, progress, self.identity, self.encoder, self._buffer
            )

    def remove_if_changed(self) -> None:
        """Remove the checkpoints, if they have another identity than this job."""

        def remove() -> None:
            if (newest := self._store.newest()) and newest.identity != self.identity:
                self._store.remove_all()

        distributed.on_rank_zero(remove)

    def resume(self, rates_may_change: bool) -> Progress | None:
        """Load the newest good checkpoint, if there is one, and return its progress."""

        def load(checkpoint: Checkpoint) -> None:
            self.changed = changed_rates(checkpoint.identity, self.identity)
            allowed = self.changed if rates_may_change else ()
            require_same(self.folder.path, checkpoint.identity, self.identity, allowed)
            self._restore(checkpoint)
            for other in self.others:
                other.restore(checkpoint)

        distributed.on_rank_zero(lambda: self._store.mend_encoders(self.encoder))
        checkpoint = self._store.load_newest(load)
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

    def _restore(self, checkpoint: Checkpoint) -> None:
        restore(checkpoint, self.tables)
        restore_maps(checkpoint, self.maps)
        self.average.restore(checkpoint)
