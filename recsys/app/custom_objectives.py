"""A user's own losses and metrics, built from their `_target_` and arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from recsys import distributed
from recsys.app.stored import StoredConfig
from recsys.config.signatures import locate
from recsys.config.tree import TARGET, Tree
from recsys.errors import UserError, require
from recsys.training.objectives.ranking import OwnLoss

if TYPE_CHECKING:
    from torchmetrics import Metric


def own_losses(values: Tree | None) -> dict[str | None, OwnLoss]:
    """By task, or under None for all tasks."""
    if not values:
        return {}
    by_task = TARGET not in values and all(isinstance(v, dict | None) for v in values.values())
    entries: Iterable[tuple[str | None, Any]] = values.items() if by_task else [(None, values)]
    losses = {}
    for task, entry in entries:
        if entry is not None:
            key = "loss" if task is None else f"loss.{task}"
            given = entry.get("reduction", "none")
            problem = "must be none: recsys takes the weighted mean over all ranks' rows itself."
            require(given == "none", f"{key}.reduction", given, problem)
            losses[task] = OwnLoss(_instance(entry, nn.Module, key), key)
    return losses


def own_metrics(entries: Mapping[str, Tree]) -> dict[str, Metric]:
    """Build the torchmetrics that `metrics.<name>` asks for."""
    if not entries:
        return {}
    from torchmetrics import Metric

    return {name: _instance(entry, Metric, f"metrics.{name}") for name, entry in entries.items()}


def allowed_metrics(run: Path | None, classes: Sequence[str]) -> dict[str, Metric]:
    """The run's metrics of these classes, and the other classes with their default arguments.

    Importing runs code, so a stored config's word is not enough.
    """
    stored: dict[str, Tree] = {}
    if run is not None and (run / "config.yaml").exists():
        stored = StoredConfig(run / "config.yaml").setting("metrics")
    entries = {name: entry for name, entry in stored.items() if entry.get(TARGET) in classes}
    for name, entry in stored.items():
        if name not in entries:
            distributed.say(
                f"{name} is left out. To measure it, add --metric-class {entry.get(TARGET)}"
            )
    known = [entry[TARGET] for entry in entries.values()]
    entries |= {name.rpartition(".")[2]: {TARGET: name} for name in classes if name not in known}
    return own_metrics(entries)


def _instance(values: Tree, base: type, key: str) -> Any:
    arguments = dict(values)
    if TARGET not in arguments:
        raise UserError(f"Name your class with {key}.{TARGET}=my_module.MyClass.")
    cls = locate(arguments.pop(TARGET), base, f"{key}.{TARGET}", trust_code=True)
    try:
        return cls(**arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{key}: {cls.__name__} refuses its arguments: {error}") from None
