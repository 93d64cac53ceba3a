"""Settings as plain dictionaries, lists and scalars, before they are checked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recsys.data.schema_inference.escaping import escaped, is_literal, unescaped
from recsys.errors import UserError

Tree = dict[str, Any]

NAME = "_name_"
"""Selects a group's option where sub-keys stand beside it."""
TARGET = "_target_"
REQUIRED = "???"
_STARTED: ContextVar[datetime | None] = ContextVar("started", default=None)
"""What `${now:...}` tells in a job, whose ranks' clocks differ."""


class Word(str):
    """Command-line text that reads as a number or a boolean.

    Only the key's type can tell whether `007` is a column's name or seven.
    """

    parsed: bool | int | float


class Verbatim(str):
    """A `???` that is text, such as a column's name, and not the mark of a missing value."""


def nest(path: Sequence[str], value: Any) -> Any:
    """The tree that holds only `value`, at `path`."""
    for key in reversed(path):
        value = {key: value}
    return value


def selects(value: Any) -> bool:
    """Whether `value` names a group's option, rather than only setting some of its keys."""
    return isinstance(value, str) or (isinstance(value, dict) and NAME in value)


def merge(base: Any, over: Any, key: str = "") -> Any:
    """`over` on top of `base`, changing neither. Another option or class replaces it whole."""
    if not isinstance(over, dict) or NAME in over:
        return over
    if isinstance(base, list) and over:
        return _merge_items(base, over, key)
    if isinstance(base, str) and base != REQUIRED:
        base = {NAME: base}
    if not isinstance(base, dict):
        return over
    if TARGET in over and base.get(TARGET, REQUIRED) not in (REQUIRED, over[TARGET]):
        return over
    return base | {name: merge(base.get(name), over[name], join(key, name)) for name in over}


def _merge_items(base: list[Any], over: Tree, key: str) -> list[Any]:
    items = list(base)
    for index, value in over.items():
        if not (str(index).isdecimal() and int(index) < len(items)):
            raise UserError(
                f"{join(key, index)}: {key} is a list of {len(items)}, numbered from 0. "
                f"Give one of those numbers, or the whole list as {key}=[...]."
            )
        items[int(index)] = merge(items[int(index)], value, join(key, index))
    return items


def join(key: str, name: object) -> str:
    """The dotted key of `name` below `key`."""
    return f"{key}.{name}" if key else str(name)


def parsed(value: Any) -> Any:
    """`value` with each `Word` read as its number or boolean."""
    if isinstance(value, dict):
        return {name: parsed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [parsed(item) for item in value]
    if isinstance(value, Verbatim):
        return str(value)
    return value.parsed if isinstance(value, Word) else value


def find(tree: Any, path: Sequence[str]) -> Any:
    """The value at `path`, or `...` if there is none."""
    for name in path:
        tree = tree.get(name, ...) if isinstance(tree, dict) else ...
    return tree


def without(tree: Tree, path: Sequence[str]) -> Tree:
    """A copy of the tree that lacks the key at `path`."""
    if len(path) > 1 and isinstance(tree.get(path[0]), dict):
        return tree | {path[0]: without(tree[path[0]], path[1:])}
    return {name: value for name, value in tree.items() if (name,) != tuple(path)}


def escape(value: Any) -> Any:
    """`value` as a config file must hold it for `interpolate` to give it back unchanged."""
    return with_text(value, escaped)


def unescape(value: Any) -> Any:
    """The reverse of `escape`, which fills nothing in."""
    return with_text(value, lambda it: Verbatim(to) if (to := unescaped(it)) == REQUIRED else to)


def with_text(value: Any, change: Callable[[str], Any]) -> Any:
    """`value` with `change` applied to each text in it."""
    if isinstance(value, dict):
        return {name: with_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [with_text(item, change) for item in value]
    return change(value) if isinstance(value, str) and not isinstance(value, Word) else value


def interpolate(value: Any, context: Tree, key: str = "") -> Any:
    """`value` with each `${...}` filled in from `context` or from OmegaConf's resolvers."""
    if isinstance(value, dict):
        return {name: interpolate(item, context, join(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, context, join(key, i)) for i, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if is_literal(value):
        return value if unescaped(value) == value else unescape(value)
    OmegaConf.register_new_resolver("now", _now, replace=True, use_cache=True)
    try:
        root = OmegaConf.create(parsed(context))
        OmegaConf.update(root, key, value, merge=False)
        filled = OmegaConf.select(root, key, throw_on_missing=True)
        return OmegaConf.to_object(filled) if OmegaConf.is_config(filled) else filled
    except OmegaConfBaseException as error:
        raise UserError(f"{key}={value!r}: {str(error).splitlines()[0]}") from None


@contextmanager
def resolving(config: Tree, started: datetime | None) -> Iterator[None]:
    """Within, `${hydra:...}` reads `config`, and `${now:...}` tells the time `started`."""
    outer, token = HydraConfig.instance().cfg, _STARTED.set(started)
    try:
        HydraConfig.instance().cfg = OmegaConf.create(parsed(config))
        yield
    finally:
        HydraConfig.instance().cfg = outer
        _STARTED.reset(token)


def _now(pattern: str) -> str:
    return (_STARTED.get() or datetime.now()).strftime(pattern)
