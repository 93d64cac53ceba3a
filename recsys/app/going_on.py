"""Settings that suit a whole log, and would undo a warm start on a short one."""

from contextlib import suppress
from dataclasses import replace

from recsys import distributed
from recsys.app.preparing import run_of, starting_point
from recsys.app.stored import StoredConfig
from recsys.checkpoint.store import CheckpointStore
from recsys.config import Config
from recsys.data import Dataset
from recsys.data.loading.dataset import TOO_SHORT
from recsys.errors import UserError
from recsys.runs.data_note import DataNote


def suited_to_warm_start(config: Config, data: object) -> Config:
    """With one epoch where nothing can validate, and no stronger a penalty than the parent's.

    All ranks must call.
    """
    if config.init_from is None or not isinstance(data, Dataset):
        return config
    trainer, stored = config.trainer, dict(config.stored)
    if TOO_SHORT in data.facts and trainer.epochs and not config.varied.is_users("trainer.epochs"):
        trainer, stored["trainer"] = replace(trainer, epochs=1), stored["trainer"] | {"epochs": 1}
    if config.decay_rows:
        most = distributed.on_rank_zero(lambda: _most_decay_rows(config, data))
        if most and most < config.decay_rows:
            stored["decay_rows"] = most
            distributed.say(f"decay_rows is {most:,}, which keeps the earlier run's penalty.")
    return replace(config, trainer=trainer, decay_rows=stored["decay_rows"], stored=stored)


def _most_decay_rows(config: Config, data: Dataset) -> int | None:
    """A run that has begun needs its parent no more."""
    if (run := config.run_dir) and CheckpointStore(run).steps():
        return StoredConfig(run / "config.yaml").setting("decay_rows")
    with suppress(UserError):  # A checkpoint may have been taken out of its run.
        parent = run_of(starting_point(config, data.identity))
        before = StoredConfig(parent / "config.yaml").setting("decay_rows")
        if before and (rows := DataNote.read(parent).about.get("rows")):
            return max(1, round(before * data.rows("train") / rows))
    return None
