"""`trainer.refit`: a measured model goes on over the examples that were held out."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from recsys import distributed
from recsys.config import Config
from recsys.data import Dataset, DataSettings
from recsys.data.loading.dataset import TOO_SHORT
from recsys.data.preparation.entry_points import prepare_refit
from recsys.data.stream.stream import Stream
from recsys.distributed import say
from recsys.errors import blame, require
from recsys.optim import Schedule
from recsys.training.trainer import Trainer


def refit_data(config: Config, data: Dataset | Stream) -> Path | None:
    """The prepared rows of the refit, if there is to be one. All ranks must call.

    They are prepared before training, since the files may change while it lasts.
    """
    settings, asked = config.data, config.trainer.refit
    if asked is False or not (isinstance(data, Dataset) and isinstance(settings, DataSettings)):
        return None
    if TOO_SHORT in data.facts:
        return None
    has_files = settings.valid_path or settings.test_path
    holds_out = data.rows("valid") + data.rows("test") > 0
    if asked:
        problem = "the data has no held-out rows. Leave it out."
        require(holds_out, "trainer.refit", asked, problem)
        problem = "held-out files have all their negatives, and data.path hasn't. Leave it out."
        require(settings.negatives_kept == 1 or not has_files, "trainer.refit", asked, problem)
    elif settings.chosen_split != "time" or has_files or not holds_out:
        return None
    with distributed.activity("preparing the data"), blame("data"):
        return distributed.on_rank_zero(lambda: prepare_refit(settings, data, config.prepare))


def refit_config(config: Config, epochs: float, share: float) -> Config:
    """For rows that are a `share` of the training split, on which the best weights had `epochs`.

    Nothing is left to validate on, and as many epochs again would overfit these few rows. So they
    get the square root of that, while the learning rates fall to 0. But a retrieval model that
    goes oldest first keeps constant rates, since its weights alone must say what is popular now.
    """
    trainer = replace(config.trainer, epochs=math.ceil(math.sqrt(epochs)), max_steps=None)
    trainer = replace(trainer, eval_every=None, watch=None, profile=False, average=False)
    is_by_time = isinstance(config.data, DataSettings) and config.data.chosen_split == "time"
    is_by_time &= trainer.order == "auto"
    trainer = replace(trainer, order="time" if is_by_time else trainer.order, restart_tables=False)
    retrieves = getattr(config.model.target, "trained_on", "labels") != "labels"
    is_steady = retrieves and trainer.order == "time" and config.schedule.kind == "constant"
    schedule = Schedule() if is_steady else Schedule("polynomial", power=1.0)
    decay_rows = config.decay_rows and max(1, round(config.decay_rows * share))
    return replace(config, trainer=trainer, schedule=schedule, decay_rows=decay_rows)


class RefitTrainer(Trainer):
    """The refit's loop, in a folder inside its run's. It keeps its last weights, unvalidated."""

    purpose = "Refitting on the held-out rows"

    @property
    def run_dir(self) -> Path:
        return self.folder.path.parent

    def resume(self) -> bool:
        """A refit of other weights, or with other settings, begins again."""
        self._checkpoints.remove_if_changed()
        return super().resume()

    def _prepare(self) -> None:
        if self._progress.step < self._total:
            say(f"{self.purpose}, for {self._total:,} step{'s' * (self._total > 1)}.")

    def _is_time_to_publish(self, step: int) -> bool:
        return False

    def _finish(self) -> dict[str, Any]:
        self._save()
        self.step.average.adopt()
        if self._publisher and self._may_publish(self._publisher):
            self._publisher.publish(self.identity["refit.after"] + self._total)
            say(f"Published the refitted weights to {self._publisher.folder}.")
        return {"steps": self._total}
