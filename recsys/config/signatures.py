"""Finding the class behind a `_target_`, and reading its keys from its signature."""

import dataclasses
import functools
import inspect
import pkgutil
import sys
import typing
from pathlib import Path
from typing import Any, NamedTuple

from recsys.errors import SettingError

NO_DEFAULT = inspect.Parameter.empty


class Key(NamedTuple):
    """The type hint and the default of one setting."""

    hint: Any
    default: Any


@functools.cache
def keys_of(cls: type, skip: int = 0) -> dict[str, Key]:
    """The arguments that `cls` takes by name, after the first `skip`."""
    fields = {f.name: f for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    keys = {}
    for parameter in _parameters(cls)[skip:]:
        name, default = parameter.name, parameter.default
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) or name[0] == "_":
            continue
        if name in fields and callable(factory := fields[name].default_factory):
            default = factory()
        keys[name] = Key(_resolve(cls, parameter), default)
    return keys


def takes_any_key(cls: type) -> bool:
    """Whether the constructor has `**kwargs`."""
    return any(p.kind is p.VAR_KEYWORD for p in _parameters(cls))


def _parameters(cls: Any) -> list[inspect.Parameter]:
    # Before Python 3.11.4, a class's own signature is that of `__new__` if it inherits both.
    has_own = inspect.isfunction(cls.__init__)
    return list(inspect.signature(cls.__init__).parameters.values())[1:] if has_own else []


def _resolve(cls: type, parameter: inspect.Parameter) -> Any:
    """A parameter's type. Users' classes may have no hints, or hints that only a checker sees."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    for owner in cls.__mro__:
        try:
            return typing.get_type_hints(holder, vars(sys.modules[owner.__module__]))["hint"]
        except (NameError, KeyError, TypeError):
            continue
    return Any


def is_ours(target: object) -> bool:
    """Whether a `_target_` lies in recsys or `torch.optim`, and so is safe to import."""
    return isinstance(target, str) and target.startswith(("recsys.", "torch.optim."))


def locate(target: object, base: type, key: str, trust_code: bool) -> type:
    """The subclass of `base` that `target` names. Importing runs code, so that needs trust."""
    if not isinstance(target, str):
        raise SettingError(key, target, "must be a class's dotted name, such as my_module.MyClass.")
    if not is_ours(target):
        if not trust_code:
            raise SettingError(key, target, "is outside recsys, and importing it would run code.")
        # `python train.py` and `python -m` look beside the user; the `recsys` script does not.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        problem = f"cannot be imported ({error}). Its module must be installed, or in this folder."
        raise SettingError(key, target, problem) from None
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        problem = f"must name a complete subclass of {base.__module__}.{base.__qualname__}."
        raise SettingError(key, target, problem)
    return found


def dotted_name(cls: type) -> str:
    """The shortest import path of `cls`, which outlives moves inside its package."""
    parts = cls.__module__.split(".")
    for length in range(2, len(parts)):
        package = ".".join(parts[:length])
        if getattr(sys.modules.get(package), cls.__qualname__, None) is cls:
            return f"{package}.{cls.__qualname__}"
    return f"{cls.__module__}.{cls.__qualname__}"
