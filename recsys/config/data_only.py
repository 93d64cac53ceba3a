"""The data settings of one file, for a command that trains nothing and so needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recsys.config import overrides
from recsys.config.instantiate import Builder
from recsys.config.library import Library
from recsys.config.overrides import to_tree
from recsys.config.tree import interpolate, merge
from recsys.data import DataSettings
from recsys.errors import UserError


def compose_data(path: str, arguments: Sequence[str], config_dir: str | Path | None = None) -> Any:
    """Compose `data=file` with these `data.*` arguments, and refuse any other key."""
    typed = overrides.parse(["data=file", *arguments])
    for argument in (it for it in typed if it.path[0] != "data" or it.deletes):
        raise UserError(f"{argument.key}: only data.* keys apply here.")
    tree = (library := Library(config_dir)).overlay({}, to_tree(typed))
    values = merge(interpolate(tree, tree)["data"], {"path": path})
    return Builder(library).build(DataSettings, values, "data").value
