"""What a run cannot change when it continues, and naming the differences."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from recsys.sharding import ShardedTables
from recsys.training.record import flatten

_MOST_NAMED = 12
_UNSET = "unset"


def identity_of(given: Mapping[str, Any], tables: ShardedTables) -> dict[str, Any]:
    """`given` and the tables' settings, as flat JSON with dotted keys."""
    tree = dict(given)
    for name, (rows, dim) in tables.shapes.items():
        options = tables.options[name]
        rule = options.optimizer
        tree[f"tables.{name}"] = {
            "rows": rows,
            "dim": dim,
            "frozen": options.frozen,
            "optimizer": type(rule).__name__,
            **{f"optimizer.{field.name}": getattr(rule, field.name) for field in fields(rule)},
        }
    for (name, piece), (_, dtype) in tables.layout().items():
        tree[f"tables.{name}.dtype.{piece}"] = str(dtype).removeprefix("torch.")
    return json.loads(json.dumps(dict(flatten(tree, ".")), default=str))


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """One line for each change, leaving out those that follow from another."""
    keys = [key for key in {**then, **now} if then.get(key, _UNSET) != now.get(key, _UNSET)]
    # Another class brings other arguments and other state.
    replaced = tuple(
        prefix
        for key in keys
        for prefix in (
            (key.removesuffix("_target_"),) * key.endswith("._target_")
            + (f"{key}.", key.removesuffix("optimizer") + "dtype.") * key.endswith(".optimizer")
        )
    )
    lines = [
        f"  {key}: was {then.get(key, _UNSET)}, now {now.get(key, _UNSET)}"
        for key in keys
        if key.endswith("._target_") or not key.startswith(replaced)
    ]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"  and {len(lines) - _MOST_NAMED} more"]
    return lines
