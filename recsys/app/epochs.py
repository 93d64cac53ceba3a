"""What `trainer.order`, `trainer.restart_tables` and `trainer.average` stand for in one run.

A table that has trained on a user's later rows knows more than the counters do, which it never
will when it serves. The model would learn to trust it too much. So with counters each epoch goes
through the log in time order, with fresh tables, and only the dense weights carry over.
"""

import math
from dataclasses import replace

from recsys.config import Config
from recsys.data import Dataset
from recsys.data.stream.stream import Stream
from recsys.errors import require
from recsys.training.settings import TrainerSettings

_SHORTEST_SPAN, _LONGEST_SPAN = 4, 1000


def settled_epochs(config: Config, data: Dataset | Stream) -> TrainerSettings:
    """The trainer's settings, with those three spelled out."""
    settings = replace(config.trainer, average=average_decay(config, data))
    schema = data.encoder.transforms.schema
    order, restarts = settings.order, settings.restart_tables
    if isinstance(data, Stream):
        problem = "a stream is read once, in its own order. Leave it out."
        require(order == "auto", "trainer.order", order, problem)
        require(not restarts, "trainer.restart_tables", restarts, problem)
        return replace(settings, order="shuffled", restart_tables=False)
    require(order != "time" or "time" in schema.roles, "trainer.order", order, "needs data.time.")
    keeps_rows = bool(schema.growing) or "init_from" in data.identity
    problem = "would forget what a warm start or a growing table holds. Leave it out."
    require(not (restarts and keeps_rows), "trainer.restart_tables", restarts, problem)
    if order == "auto":
        rules = (config.tables[name].optimizer for name in schema.tables)
        # A penalty keeps the tables from learning their rows by heart, and needs many epochs.
        is_penalised = any(getattr(rule, "weight_decay", 0) for rule in rules)
        order = "time" if schema.counters and not is_penalised else "shuffled"
        if restarts is None:
            # Weights from the middle of an epoch must be neither measured nor kept.
            ends_whole = data.rows("valid") > 0 and settings.eval_every is None
            restarts = order == "time" and ends_whole and not keeps_rows
    return replace(settings, order=order, restart_tables=bool(restarts))


def average_decay(config: Config, data: object) -> float:
    """0 for no average."""
    if config.trainer.average is not True:
        return float(config.trainer.average)
    rows = data.rows("train") if isinstance(data, Dataset) else math.inf
    return 1 - 1 / round(min(max(rows / config.trainer.batch_size, _SHORTEST_SPAN), _LONGEST_SPAN))


def identity_of_epochs(settings: TrainerSettings) -> dict[str, object]:
    """What a checkpoint says of them. Shuffled epochs that keep their tables go unsaid."""
    said: dict[str, object] = {
        "trainer.order": settings.order,
        "trainer.restart_tables": settings.restart_tables,
    }
    said["trainer.average"] = settings.average
    return {key: it for key, it in said.items() if it not in ("shuffled", False)}
