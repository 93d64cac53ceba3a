"""The weights by which a ranker's tasks order a list."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recsys.data.cells.chunk import shorten
from recsys.data.cells.numbers import LARGEST
from recsys.errors import UserError, suggest
from recsys.serving.served import Served


def blend_of(ranker: Served, given: Mapping[str, Any] | None, key: str) -> np.ndarray:
    """A weight for each task. By default its weight in training, per deviation of its label."""
    tasks = {task.name: task for task in ranker.encoder.features.tasks}
    if given is None:
        weights = [task.weight / (task.label_std or 1) for task in tasks.values()]
        return np.array(weights if len(tasks) > 1 else [1.0])
    for name, weight in given.items():
        if name not in tasks:
            hint = suggest(name[:100], tasks)
            raise UserError(f"{key}: the ranker has no task {shorten(name)}. {hint}")
        if type(weight) not in (int, float) or not abs(weight) <= LARGEST:
            raise UserError(f"{key}: the weight of {name!r} must be a finite number.")
    if not any(given.values()):
        raise UserError(f"{key}: some task needs a weight other than 0.")
    return np.array([given.get(name, 0) for name in tasks], float)
