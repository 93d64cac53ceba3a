"""What a run cannot change when it continues, and naming the differences."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from recsys.errors import UserError
from recsys.sharding import ShardedTables
from recsys.storage.formats import flatten

_MOST_NAMED = 12
_UNSET = "unset"
_RATES = ("tables.*.optimizer.lr", "dense_optimizer.lr", "schedule.*")


def identity_of(given: Mapping[str, Any], tables: ShardedTables) -> dict[str, Any]:
    """`given` and the tables' settings, as flat JSON with dotted keys."""
    tree = dict(given)
    for name, (rows, dim) in tables.shapes.items():
        options = tables.options[name]
        tree[f"tables.{name}"] = {"rows": rows, "dim": dim, "frozen": options.frozen}
        tree |= _described(f"tables.{name}.optimizer", options.optimizer)
        tree |= _described(f"tables.{name}.init", options.init)
    for (name, array), (_, dtype) in tables.layout().items():
        tree[f"tables.{name}.dtype.{array}"] = str(dtype).removeprefix("torch.")
    return json.loads(json.dumps(dict(flatten(tree, ".")), default=str))


def _described(key: str, value: Any) -> dict[str, Any]:
    """A dataclass as its name under `key`, and its fields below that."""
    if not is_dataclass(value):
        return {key: value}
    described: dict[str, Any] = {key: type(value).__name__}
    for field in fields(value):
        described |= _described(f"{key}.{field.name}", getattr(value, field.name))
    return described


def require_same(
    run: Path, then: Mapping[str, Any], now: Mapping[str, Any], but: Collection[str] = ()
) -> None:
    """Refuse to continue a run with other settings or data, and name what differs."""
    then, now = ({key: it[key] for key in it if key not in but} for it in (then, now))
    if changed := differences(then, now):
        way = f"If the model keeps its shape, init_from={run} starts that one from these weights."
        if _changed(then, now).keys() == changed_rates(then, now).keys():
            way = "Or go on with them, by adding trainer.allow_lr_change=true."
        heading = f"run_dir={run} holds a run that cannot continue with these changes:"
        raise UserError(
            "\n".join([heading, *changed, f"Undo them, or choose a new run_dir. {way}"])
        )


def changed_rates(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The learning rates and the settings of the schedule that differ, each as then and now."""
    changed = _changed(then, now)
    return {key: changed[key] for key in changed if any(fnmatchcase(key, it) for it in _RATES)}


def of_data(identity: Mapping[str, Any]) -> dict[str, str]:
    """The part that came from the data set."""
    return {key: v for key, v in identity.items() if key.startswith("data.") or key == "init_from"}


def _changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [then.get(key, _UNSET), now.get(key, _UNSET)] for key in {**then, **now}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """One line for each change, leaving out those that follow from another."""
    keys = _changed(then, now)
    # Another class brings other arguments, and another rule other state.
    replaced = (
        *(f"{key}." for key in keys),
        *(key.removesuffix("_target_") for key in keys if key.endswith("._target_")),
        *(key.removesuffix("optimizer") + "dtype." for key in keys if key.endswith(".optimizer")),
    )
    named = (key for key in keys if key.endswith("._target_") or not key.startswith(replaced))
    return described({key: keys[key] for key in named})


def described(changes: Mapping[str, Sequence[Any]]) -> list[str]:
    """A line for each changed key, with its old and new value."""
    lines = [f"  {key}: was {then}, now {now}" for key, (then, now) in changes.items()]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"  and {len(lines) - _MOST_NAMED} more"]
    return lines
