"""Turning a tree of settings into typed objects, guided by their signatures alone.

Pydantic can't do these checks: its lax mode takes `true` for 1 and NaN for a number, its strict
mode refuses `1e6` for a whole number, and neither takes one value for a list or reads a
command-line `7` by its key's type. It also fails on users' hints that only a checker sees.
"""

import contextlib
import dataclasses
import math
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from recsys.config.library import Library
from recsys.config.signatures import NO_DEFAULT, Key, dotted_name, keys_of, locate, takes_any_key
from recsys.config.tree import (
    NAME,
    REQUIRED,
    TARGET,
    Tree,
    Verbatim,
    Word,
    interpolate,
    join,
    merge,
    nest,
    parsed,
    selects,
)
from recsys.errors import SettingError, UserError, blame, suggest
from recsys.storage import resolve_path

T = TypeVar("T")

# By name, since composing the data's settings alone must import no torch.
_GROUPS = {
    "recsys.data.DataSettings": "data",
    "torch.nn.Module": "model",
    "recsys.optim.Rule": "optimizer",
    "recsys.embedding.Init": "init",
    "recsys.embedding.Placement": "placement",
    "recsys.embedding.Dtypes": "dtype",
    "torch.optim.Optimizer": "dense_optimizer",
    "recsys.optim.Schedule": "schedule",
    "recsys.training.tracking.Tracking": "tracking",
}
_GROUPS_OF_CLASSES = ("model", "optimizer", "init", "dense_optimizer")
_SCALARS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    types.NoneType: "null",
}


@dataclass(frozen=True)
class Factory(Generic[T]):
    """A class and its checked arguments, waiting for the first one: a model's inputs, say."""

    target: type[T]
    arguments: dict[str, Any]
    key: str

    def __call__(self, first: Any) -> T:
        with blame(self.key):
            return self.target(first, **self.arguments)  # type: ignore[call-arg]


class Built(NamedTuple):
    """A typed value, and the form in which a run stores it."""

    value: Any
    stored: Any
    """Plain data that builds the same value again, with every default spelt out."""


@dataclass(frozen=True)
class Builder:
    """Builds typed values from plain settings, by their type hints."""

    library: Library
    trust_code: bool = True

    def build(self, hint: Any, value: Any, key: str) -> Built:
        if type(value) is str and value == REQUIRED:
            raise UserError(f"{key} has no default. Set it with {key}=...")
        if hint in (Any, object):
            return Built(parsed(value), parsed(value))
        arms = arms_of(hint)
        failures = []
        for arm in sorted(arms, key=lambda arm: not _is_exactly(arm, value)):
            if self._has_shape_of(arm, value):
                try:
                    return self._build_arm(arm, value, key)
                except UserError as error:
                    failures.append(error)
        if len(failures) == 1 or (failures and isinstance(value, dict)):
            # Of several classes, the one that `_target_` names has the complaint that matters.
            raise min(failures, key=lambda error: getattr(error, "key", "") == join(key, TARGET))
        raise SettingError(key, parsed(value), f"must be {self._wanted(hint)}.")

    def _wanted(self, hint: Any) -> str:
        for cls in map(class_of, arms_of(hint)):
            if group := group_of(cls):
                return f"one of {', '.join(self.library.options(group))}"
        return describe(hint)

    def _has_shape_of(self, arm: Any, value: Any) -> bool:
        if value is None or arm is types.NoneType:
            return value is None and _is_exactly(arm, value)
        if _is_sequence(arm):
            return not isinstance(value, dict)
        if _is_mapping(arm) or class_of(arm):
            named = isinstance(value, str) and group_of(class_of(arm)) is not None
            return named or isinstance(value, dict)
        is_scalar = arm in _SCALARS or get_origin(arm) is Literal
        return is_scalar and not isinstance(value, dict | list)

    def _build_arm(self, arm: Any, value: Any, key: str) -> Built:
        if _is_sequence(arm):
            return self._sequence(arm, value if isinstance(value, list) else [value], key)
        if _is_mapping(arm):
            return self._mapping(arm, value, key)
        if class_of(arm):
            return self._instance(arm, value, key)
        scalar = _scalar(arm, value, key)
        return Built(resolve_path(scalar) if arm is Path else scalar, scalar)

    def _mapping(self, arm: Any, values: Tree, key: str) -> Built:
        name_hint, hint = get_args(arm) or (str, Any)
        built: Tree = {}
        stored: Tree = {}
        for given, value in values.items():
            name = self.build(name_hint, Verbatim(given) if given == REQUIRED else given, key).value
            # Layers merge, so null is the way to take out an entry of an earlier one.
            if value is None and hint is not Any:
                stored[name] = None
            else:
                built[name], stored[name] = self.build(hint, value, join(key, name))
        return Built(built, stored)

    def _sequence(self, arm: Any, values: list[Any], key: str) -> Built:
        kind, hints = get_origin(arm) or arm, get_args(arm)
        if kind is not tuple or not hints or hints[-1] is ...:
            hints = (hints or (Any,))[:1] * len(values)
        if len(hints) != len(values):
            raise SettingError(key, parsed(values), f"must be a list of {len(hints)}.")
        pairs = enumerate(zip(hints, values, strict=True))
        items = [self.build(hint, value, join(key, index)) for index, (hint, value) in pairs]
        container = list if kind is list else tuple
        return Built(container(item.value for item in items), [item.stored for item in items])

    def _instance(self, arm: Any, value: Any, key: str) -> Built:
        base = class_of(arm)
        assert base is not None
        group = group_of(base)
        if group and selects(value):
            option = self.library.option(group, value, key)
            value = interpolate(option, nest(key.split("."), option), key)
        if NAME in value:
            raise SettingError(key, value[NAME], "has keys of its own, and no options to name.")
        given = dict(value)
        target = given.pop(TARGET, None)
        deferred = get_origin(arm) is Factory
        if target == REQUIRED:
            raise UserError(f"Name your class with {key}.{TARGET}=my_module.MyClass.")
        if target is None and group in _GROUPS_OF_CLASSES:
            choices = ", ".join(self.library.options(group))
            raise UserError(f"{key} needs an option before its keys: {key}=one of {choices}.")
        cls = base if target is None else locate(target, base, join(key, TARGET), self.trust_code)
        arguments, stored = self._arguments(cls, given, key, skip=int(deferred))
        if target is not None or group == "data":  # Without it, it would add to data=synthetic.
            stored = {TARGET: str(target or dotted_name(cls))} | stored
        if deferred:
            return Built(Factory(cls, arguments, key), stored)
        with blame(key):
            return Built(cls(**arguments), stored)

    def _arguments(self, cls: type, given: Tree, key: str, skip: int) -> tuple[Tree, Tree]:
        keys = keys_of(cls, skip)
        for name in given:
            if name not in keys and not takes_any_key(cls):
                raise unknown_key(join(key, name), str(name), list(keys), cls if key else None)
        arguments: Tree = {}
        stored: Tree = {}
        for name, spec in (keys | {n: Key(Any, None) for n in given if n not in keys}).items():
            path = join(key, name)
            if name not in given and spec.default is not NO_DEFAULT:
                with contextlib.suppress(TypeError):
                    stored[name] = to_plain(spec.default, spec.hint)
                continue
            value = given.get(name, REQUIRED)
            if value is None and spec.default is None:
                arguments[name] = stored[name] = None
                continue
            if dataclasses.is_dataclass(spec.default) or isinstance(spec.default, Mapping):
                value = merge(to_plain(spec.default, spec.hint, sparse=True), value, path)
            arguments[name], stored[name] = self.build(spec.hint, value, path)
        return arguments, stored


def group_of(cls: type | None) -> str | None:
    """The config group whose options are classes of this type."""
    return _GROUPS.get(dotted_name(cls)) if cls else None


def unknown_key(key: str, name: str, keys: Sequence[str], owner: type | None = None) -> UserError:
    """The error for a key that doesn't exist, with the nearest ones that do."""
    where = f" of {owner.__name__}" if owner else ""
    choices = suggest(name, keys, most=40) if keys else "It has none."
    return UserError(f"{key} is not a setting{where}. {choices}")


def to_plain(value: Any, hint: Any = Any, sparse: bool = False) -> Any:
    """A default as YAML would hold it; `sparse` leaves out what its class has by default."""
    if dataclasses.is_dataclass(value):
        cls = type(value)
        target = {} if cls in arms_of(hint) else {TARGET: dotted_name(cls)}
        return target | {
            name: to_plain(getattr(value, name), key.hint, sparse)
            for name, key in keys_of(cls).items()  # type: ignore[arg-type]
            if not (sparse and getattr(value, name) == key.default)
        }
    if isinstance(value, Mapping):
        return {name: to_plain(item, _item_hint(hint), sparse) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, _item_hint(hint), sparse) for item in value]
    if isinstance(value, Path):
        return str(value)
    if type(value) in _SCALARS:
        return value
    raise TypeError(f"{value!r} cannot be written as YAML")


def describe(hint: Any) -> str:
    """A type in a user's words."""
    words = []
    for arm in arms_of(hint):
        if get_origin(arm) is Literal:
            words += [str(option) for option in get_args(arm)]
        elif _is_sequence(arm):
            words.append("a list")
        elif _is_mapping(arm) or class_of(arm):
            words.append("keys and values")
        elif arm in _SCALARS:
            words.append(_SCALARS[arm])
    *first, last = dict.fromkeys(words) or ["left at its default"]
    return f"{', '.join(first)} or {last}" if first else last


def arms_of(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the hint itself."""
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def class_of(arm: Any) -> type | None:
    """The class whose arguments are the keys under `arm`, if it has keys."""
    if get_origin(arm) is Factory:
        return get_args(arm)[0]
    is_ours = isinstance(arm, type) and arm.__module__.startswith("recsys.")
    return arm if is_ours or (isinstance(arm, type) and dataclasses.is_dataclass(arm)) else None


def _item_hint(hint: Any) -> Any:
    return next((item for item in reversed(get_args(hint)) if item is not ...), Any)


def _is_sequence(arm: Any) -> bool:
    return (get_origin(arm) or arm) in (list, tuple, Sequence)


def _is_mapping(arm: Any) -> bool:
    return (get_origin(arm) or arm) in (dict, Mapping)


def _is_exactly(arm: Any, value: Any) -> bool:
    """Whether `value` fits `arm` as it is, which beats an arm that would convert it."""
    value = value.parsed if isinstance(value, Word) else value
    if get_origin(arm) is Literal:
        return any(type(value) is type(option) and value == option for option in get_args(arm))
    return arm is type(value) or (arm is float and type(value) is int)


def _scalar(arm: Any, value: Any, key: str) -> Any:
    if get_origin(arm) is Literal:
        if _is_exactly(arm, value):
            return parsed(value)
        options = [str(option) for option in get_args(arm)]
        raise SettingError(key, parsed(value), f"not known. {suggest(str(value), options)}")
    if arm in (str, Path):
        if isinstance(value, bool):
            raise SettingError(key, value, "must be text. Put quotes around it.")
        if arm is Path and value == "":  # as from an unset shell variable
            raise SettingError(key, value, "is empty. Give a path, or null.")
        return str(value)
    value = number = parsed(value)
    if isinstance(value, str) and arm in (int, float):  # as from ${oc.env:...}
        with contextlib.suppress(ValueError):
            number = int(value) if value.isdecimal() else float(value)
    if arm is int and type(number) is float and number.is_integer():  # as in 1e6
        return int(number)
    if arm is float and type(number) in (int, float) and not math.isnan(number):
        return float(number)
    if arm is not float and type(number) is arm:
        return number
    raise SettingError(key, value, f"must be {_SCALARS[arm]}.")
