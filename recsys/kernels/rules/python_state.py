"""Finding the Python state that a method could change, without calling it.

A call made only to record the method would change such state too, and with it the rule's results.
"""

import dis
import enum
import inspect
import numbers
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_PLAIN = (numbers.Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_TRUSTED = ("torch", "numpy", "math", "builtins", "operator", "_operator", "typing")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_WAYS_OUT = {
    *("setattr", "__setattr__", "getattr", "__dict__", "vars", "globals", "eval", "exec"),
    *("print", "open", "random", "distributed"),
}


def reachable_state(owner: object, method: str, constants: tuple[str, ...]) -> str | None:
    """The name of something outside `owner`'s own lists and dicts that a call could change.

    `constants` are attributes that are known not to change.
    """
    seen: set[int] = set()
    namespaces: list[Any] = [vars(cls) for cls in type(owner).__mro__[:-1]]
    names, stored = {method}, set[str]()

    def is_harmless(value: Any, own: bool = False) -> bool:
        if isinstance(value, _PLAIN) or id(value) in seen:
            return True
        if isinstance(value, tuple | frozenset) or (own and isinstance(value, list)):
            return all(is_harmless(each, own) for each in value)
        if own and isinstance(value, dict):
            return all(is_harmless(each, own) for each in value.values())
        if isinstance(value, property | staticmethod | classmethod):
            return is_harmless(value.fget if isinstance(value, property) else value.__func__)
        if not (inspect.isroutine(value) or isinstance(value, ModuleType | type)):
            return type(value).__name__ == "ufunc"
        seen.add(id(value))
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        wrapped = getattr(value, "__wrapped__", None)
        if wrapped is not None or module.partition(".")[0] in _TRUSTED:
            if not is_harmless(wrapped):
                return False
            if wrapped is None or _is_trusted_code(value):
                return "random" not in module
        if isinstance(value, ModuleType | type):
            namespaces.extend(vars(each) for each in getattr(value, "__mro__", [value]))
            return True
        if not isinstance(value, FunctionType):
            return False
        for code in _codes(value.__code__):
            names.update(code.co_names)
            stored.update(_stored_by(code, value.__code__.co_freevars))
        namespaces.append(value.__globals__)
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return all(is_harmless(each) for each in closure + defaults)

    known = None
    while known != (known := (len(seen), len(names))):
        for name in sorted(names - {*constants, "__class__"}):
            if name in _WAYS_OUT or name in stored:
                return name
            shared = [space[name] for space in namespaces if name in space]
            if not all(map(is_harmless, shared)) or not is_harmless(vars(owner).get(name), True):
                return name
    return min(stored, default=None)


def _is_trusted_code(wrapper: Any) -> bool:
    """A decorator such as `torch.no_grad` borrows the module of what it wraps, but no globals."""
    return getattr(wrapper, "__globals__", {}).get("__name__", "").partition(".")[0] in _TRUSTED


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _stored_by(code: CodeType, enclosing: tuple[str, ...]) -> Iterator[str]:
    for each in dis.get_instructions(code):
        outer = each.opname == "STORE_DEREF" and each.argval in enclosing
        if outer or each.opname in _STORES or each.opname == "IMPORT_NAME":
            yield each.argval
