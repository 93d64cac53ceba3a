"""Checkpoints for a user's own loop around `recsys.shard`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from recsys import distributed
from recsys.checkpoint.identity import differences, identity_of
from recsys.checkpoint.load import LocalShards, load_whole
from recsys.checkpoint.manifest import MANIFEST, Checkpoint
from recsys.checkpoint.progress import Progress
from recsys.checkpoint.save import SaveBuffer
from recsys.checkpoint.state import backlog_parts, dense_parts, restore, table_parts
from recsys.checkpoint.store import CheckpointStore
from recsys.errors import UserError
from recsys.sharding import ShardedTables
from recsys.sharding.state import TableOptimizer
from recsys.sharding.torchrec_compat import inner_optimizer, warmup_key
from recsys.storage import resolve_path
from recsys.storage.ownership import require_ours

_PACKED: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
}


def save(
    folder: str | Path, model: nn.Module, *others: Any, values: Mapping[str, Any] | None = None
) -> None:
    """Store a sharded model in `folder`, in place of the last save. All ranks must call.

    `others` are its optimizers and schedulers, or anything else with a `state_dict`. `values` are
    yours, such as the step. A kill at any moment leaves the old save or the new one.
    """
    store, tables = CheckpointStore(place := resolve_path(folder)), ShardedTables(model)
    tensors: dict[str, LocalShards] = {}
    states = [(_kind(it), _state_of(it, tables)) for it in _leaves(others)]
    own = {"others": states, "groups": tables.hyperparameters(), "values": dict(values or {})}
    stored = {"table_step": tables.step, "own_loop": _packed(own, tensors)}
    tensors |= table_parts(tables) | backlog_parts(tables) | dense_parts(tables)

    def next_number() -> int:
        if (place / ".owner").exists():
            raise UserError(f"{place} holds a run of `recsys train`. Save to another folder.")
        harm, way = "recsys.save would delete {}".format, "save to another folder"
        require_ours(
            map(store.folder, store.steps()), lambda it: (it / MANIFEST).is_file(), harm, way
        )
        return max(store.clean_up(), default=0) + 1

    progress = Progress(step=distributed.on_rank_zero(next_number))
    store.begin(tensors, stored, progress, identity_of({}, tables), None, SaveBuffer(0))()
    distributed.on_rank_zero(lambda: store.prune(keep=1))


def load(folder: str | Path, model: nn.Module, *others: Any) -> dict[str, Any]:
    """Put back what `save` stored, on any number of ranks, and return its `values`.

    Give the same `others` in the same order, or none. All ranks must call.
    """
    store, tables = CheckpointStore(place := resolve_path(folder)), ShardedTables(model)
    if not (steps := distributed.on_rank_zero(store.steps)):
        raise UserError(f"{place} holds nothing that recsys.save wrote.")
    checkpoint, leaves = store.open(steps[-1]), list(_leaves(others))
    if "own_loop" not in checkpoint.values:
        raise UserError(f"{place} holds a run of `recsys train`. Continue it with run_dir={place}.")
    keys = [key for key in checkpoint.tensors if key.startswith("own_loop.")]
    own = _unpacked(checkpoint.values["own_loop"], load_whole(keys, checkpoint))
    _require_same_tables(checkpoint, tables)
    then, now = [kind for kind, _ in own["others"]], list(map(_kind, leaves))
    if others and then != now:
        raise UserError(f"{place} holds the state of {then}, but load was given {now}.")
    pairs = [(it, state) for it, (_, state) in zip(leaves, own["others"], strict=False)]
    for it, state in pairs:
        if isinstance(it, Optimizer) and _names(it, tables) != state["names"]:
            raise UserError(f"{_kind(it)} has other parameters than the one saved in {place}.")
    restore(checkpoint, tables)
    for it, state in pairs:
        _load_optimizer(it, state) if isinstance(it, Optimizer) else it.load_state_dict(state)
    if others:
        tables.set_hyperparameters(own["groups"])
    return dict(own["values"])


class Warmup:
    """The part of a `WarmupOptimizer`'s state that is its own."""

    def __init__(self, wrapper: WarmupOptimizer) -> None:
        self._wrapper: Any = wrapper

    def state_dict(self) -> dict[str, Any]:
        return dict(self._wrapper.state.get(warmup_key(self._wrapper), {}))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._wrapper.state[warmup_key(self._wrapper)] = state


def _leaves(others: tuple[Any, ...]) -> Iterator[Any]:
    """TorchRec's wrappers load only the state that an optimizer has already: none, if it's new."""
    for it in others:
        if isinstance(it, CombinedOptimizer):
            yield from _leaves(tuple(inner for _, inner in it.optimizers))
        elif isinstance(it, KeyedOptimizerWrapper):
            yield inner_optimizer(it)
        elif isinstance(it, OptimizerWrapper):
            yield from _leaves((inner_optimizer(it),))
            if isinstance(it, WarmupOptimizer):
                yield Warmup(it)
        elif not hasattr(it, "load_state_dict"):
            raise UserError(f"A {_kind(it)} has no state_dict. Put plain data in `values`.")
        elif not isinstance(it, TableOptimizer):
            yield it


def _kind(it: object) -> str:
    return type(it).__name__


def _state_of(it: Any, tables: ShardedTables) -> dict[str, Any]:
    if not isinstance(it, Optimizer):
        return it.state_dict()
    # A wrapper may keep entries of its own there, under tensors that are no parameters.
    foreign = it.state.keys() - {each for group in it.param_groups for each in group["params"]}
    aside = {key: it.state.pop(key) for key in foreign if isinstance(key, Tensor)}
    try:
        return it.state_dict() | {"names": _names(it, tables)}
    finally:
        it.state.update(aside)


def _names(optimizer: Optimizer, tables: ShardedTables) -> list[list[str | None]]:
    names = {parameter: name for name, parameter in tables.dense_parameters().items()}
    return [[names.get(it) for it in group["params"]] for group in optimizer.param_groups]


def _load_optimizer(optimizer: Optimizer, stored: dict[str, Any]) -> None:
    """In place, since wrappers and their schedulers hold on to its state and its groups."""
    state, groups = optimizer.state, optimizer.param_groups
    optimizer.load_state_dict(stored)
    state.clear()
    state.update(optimizer.state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.state, optimizer.param_groups = state, groups


def _require_same_tables(checkpoint: Checkpoint, tables: ShardedTables) -> None:
    def fixed(identity: Mapping[str, Any]) -> dict[str, Any]:
        free = tuple(
            f"tables.{name}.{it}" for name in tables.shapes for it in ("init", "optimizer.lr")
        )
        return {key: value for key, value in identity.items() if not key.startswith(free)}

    if changed := differences(fixed(checkpoint.identity), fixed(identity_of({}, tables))):
        raise UserError("\n".join([f"{checkpoint.folder} was saved with other tables:", *changed]))


def _packed(value: Any, tensors: dict[str, LocalShards]) -> Any:
    """As JSON, with tensors moved into `tensors`. Nothing is pickled."""
    if isinstance(value, Tensor):
        tensors[key := f"own_loop.{len(tensors)}"] = LocalShards.whole(value)
        return {"tensor": key}
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return {kind: [_packed(pair, tensors) for pair in value.items()]}
    if isinstance(value, list | tuple):
        return {
            "list" if isinstance(value, list) else "tuple": [_packed(it, tensors) for it in value]
        }
    raise UserError(
        f"A {_kind(value)} can't be saved: only tensors, numbers, text, lists and dicts."
    )


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    return (
        tensors[content]
        if kind == "tensor"
        else _PACKED[kind]([_unpacked(it, tensors) for it in content])
    )
