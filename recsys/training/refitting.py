"""The loop of a refit, which trains a measured model on the rows that were held out."""

from pathlib import Path
from typing import Any

from recsys.distributed import say
from recsys.training.trainer import Trainer


class RefitTrainer(Trainer):
    """Its folder lies inside its run's. Nothing is validated, and the last weights count."""

    @property
    def run_dir(self) -> Path:
        return self.folder.path.parent

    def resume(self) -> bool:
        """A refit of other weights, or with other settings, begins again."""
        self._checkpoints.remove_if_changed()
        return super().resume()

    def _prepare(self) -> None:
        if self._progress.step < self._total:
            say(f"Refitting on the held-out rows, for {self._total:,} steps.")

    def _is_time_to_publish(self, step: int) -> bool:
        return False

    def _finish(self) -> dict[str, Any]:
        self._save()
        if self._publisher and self._may_publish(self._publisher):
            self._publisher.publish(self._checkpoints.identity["refit.after"] + self._total)
            say(f"Published the refitted weights to {self._publisher.folder}.")
        return {"steps": self._total}
