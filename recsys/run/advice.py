"""What a finished run suggests trying next."""

from recsys.config import Config, compose
from recsys.features import Features

_SMALL_LOG_ROWS = range(25_000, 5_000_001)
_SET_BY_SMALL_LOG = ("model", "optimizer", "schedule")


def advice(config: Config, features: Features, train_rows: int) -> str | None:
    """Names `experiment=small_log` where the defaults trained on a log that it is meant for."""
    clicks = any(task.kind == "binary" for task in features.tasks)
    if not (clicks and train_rows in _SMALL_LOG_ROWS) or config.init_from:
        return None
    defaults = compose().stored
    if any(config.stored[key] != defaults[key] for key in _SET_BY_SMALL_LOG):
        return None
    return (
        "These were the default model and optimizer. On a log of this size, experiment=small_log "
        "trains for longer and often scores higher."
    )
