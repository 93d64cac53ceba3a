"""A package's names, imported on first use, so that a command loads only what it runs."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(package: str, homes: dict[str, list[str]]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `homes` lists the names that each of its modules gives it."""
    modules = {name: module for module, names in homes.items() for name in names}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = importlib.import_module(f"{package}.{modules[name]}")
        setattr(sys.modules[package], name, found := getattr(home, name))
        return found

    return find
