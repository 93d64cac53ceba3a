"""From files and arguments to one checked config."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from recsys.config import overrides
from recsys.config.building import Builder, unknown_key
from recsys.config.library import GROUPS, Library
from recsys.config.overrides import Argument, to_tree
from recsys.config.schema import Settings
from recsys.config.signatures import keys_of
from recsys.config.stored import FORMAT, as_yaml, for_this_run
from recsys.config.tables import Tables
from recsys.config.tree import (
    NAME,
    Tree,
    escape,
    find,
    interpolate,
    merge,
    nest,
    parsed,
    unescape,
    without,
)
from recsys.data import DataSettings
from recsys.embedding import TableOptions
from recsys.errors import SettingError, UserError
from recsys.inference.publishing import IN_THE_RUN
from recsys.models.sequential import SequenceModel
from recsys.optim import Rule
from recsys.storage import place_of
from recsys.training.settings import TrainerSettings

ConfigFiles = Library | str | Path | None
"""A user's folder of options and recipes, or a library that has all folders already."""


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    tables: Tables
    stored: Tree
    """All but `tables` as plain data, with every default spelt out."""

    def table_options(
        self, names: Collection[str], growing: Collection[str] = ()
    ) -> dict[str, TableOptions]:
        """The options of each of a model's tables. An entry that matches none is an error."""
        self.tables.require_matches(names, growing)
        return {name: self.tables[name].options() for name in names}

    def dim_of(self, name: str, default: int) -> int:
        return self.tables[name].dim or default

    def to_yaml(
        self, table_names: Collection[str], run_dir: Path, growing: Collection[str] = ()
    ) -> str:
        """A run's `config.yaml`. Given as `experiment`, it continues that run."""
        tree = {"format": FORMAT.version, **self.stored, "run_dir": str(run_dir)}
        tree["trainer"] = tree["trainer"] | {"allow_lr_change": False}  # It holds for one job.
        tree["tables"] = self.tables.stored(table_names, growing)
        return as_yaml(tree)


def compose(arguments: Sequence[str] = (), config_dir: ConfigFiles = None) -> Config:
    """The defaults, then the recipe that `experiment` names, then the `key=value` arguments."""
    return Merged(overrides.parse(arguments), config_dir).checked()


class Merged:
    """All layers as one tree, with nothing filled in or checked. `tables` stay apart, in order."""

    def __init__(self, arguments: Sequence[Argument], files: ConfigFiles) -> None:
        self.library = library = files if isinstance(files, Library) else Library(files)
        self.tree: Tree = {}
        self.tables: list[tuple[str, Tree]] = []
        self._at_default: list[Argument] = []
        picks = [it for it in arguments if it.key not in GROUPS and library.is_group(it.key)]
        self.recipes = {it.key: None if it.deletes else _recipe(it) for it in picks}
        rest = [it for it in arguments if it not in picks and not it.is_hydras]
        typed = [it for it in rest if not it.deletes and it.path[0] != "tables"]
        layers = _with_stored(
            self.recipes.get("experiment"), library.layers(self.recipes), arguments
        )
        for layer in (*layers, to_tree(typed)):
            self._add(layer)
        for argument in (it for it in rest if it.deletes):
            self._delete(argument)
            below = (it for it in typed if it.path[: len(argument.path)] == argument.path)
            self._add(to_tree(below))
        for layer in _table_layers([it for it in rest if not it.deletes and it not in typed]):
            self._add(layer)
        self.hydra = self.tree.pop("hydra", None) or {}

    def checked(self) -> Config:
        keys, text = keys_of(Settings), str((self.tree, self.tables, self.hydra))
        for name, value in self.tree.items():
            # A key of the user's own is no slip if something refers to it.
            if name not in keys and not re.search(rf"\${{{re.escape(str(name))}[.}}]", text):
                raise _unknown_at_the_top(str(name), value, [*keys, "tables", "experiment"])
        tree, path = self.tree, find(self.tree, ("export", "path"))
        if not tree.get("run_dir") and str(path).startswith(f"{IN_THE_RUN}/"):
            later = escape(IN_THE_RUN) + path.removeprefix(IN_THE_RUN)
            tree = merge(tree, nest(("export", "path"), later))
        tree, builder = interpolate(tree, tree), Builder(self.library)
        settings, stored = builder.build(Settings, {k: tree[k] for k in tree if k in keys}, "")
        more: Tree = {}
        data, sequential = settings.data, issubclass(settings.model.target, SequenceModel)
        if sequential and isinstance(data, DataSettings) and data.sequence is None:
            more = {"data": {"sequence": data.default_sequence()}}
        for it in self._at_default:
            if (default := find(stored, it.path)) is ...:
                raise UserError(f"{it.typed}: there is no such key to delete.")
            if isinstance(default, dict) and len(it.path) > 2:  # A named entry.
                more = merge(more, nest(it.path, None))
        if more:
            tree = merge(tree, more)
            settings, stored = builder.build(Settings, {k: tree[k] for k in tree if k in keys}, "")
        return Config(**vars(settings), tables=Tables(self.tables, tree, builder), stored=stored)

    def _add(self, layer: Tree) -> None:
        layer = dict(layer)
        FORMAT.require_readable(parsed(layer.pop("format", FORMAT.version)), "The config")
        if not isinstance(tables := layer.pop("tables", None) or {}, dict):
            problem = "needs a table and a key, as in tables.user.dim=32."
            raise SettingError("tables", parsed(tables), problem)
        self.tables += [(str(pattern), values) for pattern, values in tables.items()]
        self.tree = self.library.overlay(self.tree, layer)

    def _delete(self, it: Argument) -> None:
        trees = [self.tree, *({"tables": {name: values}} for name, values in self.tables)]
        found = [value for tree in trees if (value := find(tree, it.path)) is not ...]
        if it.text and parsed(found[-1:]) != [parsed(it.value)]:
            raise UserError(f"{it.typed}: the config files don't give {it.key} that value.")
        self._at_default += [it] * (not found)
        self.tree, *entries = (without(tree, it.path) for tree in trees)
        self.tables = [entry for tree in entries for entry in tree.get("tables", {}).items()]


def _recipe(argument: Argument) -> str | None:
    if not isinstance(argument.value, str | None):
        raise SettingError(argument.key, parsed(argument.value), "must name one recipe.")
    return argument.value


def _with_stored(
    experiment: str | None, layers: Sequence[Tree], typed: Sequence[Argument]
) -> list[Tree]:
    """A run's `config.yaml` stands for the run that it lies in, also after a copy or a move."""
    path = place_of(experiment or "")
    in_a_run = any((path.parent / name).exists() for name in ("checkpoints", "plan.json"))
    stored = path.name == "config.yaml" and any("format" in layer for layer in layers)
    own = escape({"run_dir": str(path.parent)}) if stored and in_a_run else {}
    folders = [None, *(unescape(it["run_dir"]) for it in (*layers, own) if "run_dir" in it)]
    keys = ("run_dir", "hydra.run.dir", "hydra.sweep.dir")
    folders += [None if it.deletes else it.value for it in typed if it.key in keys]
    given = {it.key for it in typed}
    held = (
        for_this_run(it, path.parent, folders[-1], given) if "format" in it else it for it in layers
    )
    return [*held, own]


def compose_data(path: str, arguments: Sequence[str], config_dir: str | Path | None = None) -> Any:
    """The data settings of one file, for a command to which no other key means anything."""
    typed = overrides.parse(["data=file", *arguments])
    for argument in (it for it in typed if it.path[0] != "data" or it.deletes):
        raise UserError(f"{argument.key}: only data.* keys apply here.")
    tree = (library := Library(config_dir)).overlay({}, to_tree(typed))
    values = merge(interpolate(tree, tree)["data"], {"path": path})
    return Builder(library).build(DataSettings, values, "data").value


def options(group: str) -> list[str]:
    """The names that a config group offers."""
    return Library().options(group)


def build_option(group: str, name: str, /, **values: Any) -> Any:
    """The object for one option of a group, with `values` on top."""
    hint = keys_of(Settings)[group].hint
    return Builder(Library()).build(hint, {NAME: name, **values}, group).value


def _table_layers(arguments: Sequence[Argument]) -> list[Tree]:
    """One layer for each `tables...` argument, so that a later glob beats an earlier one.

    Arguments about the same key of the same table or glob share the layer of the last of them:
    an option and its sub-keys may come in any order.
    """
    last = {item.path[:3]: index for index, item in enumerate(arguments)}
    ordered = sorted(arguments, key=lambda item: last[item.path[:3]])
    return [to_tree(same) for _, same in groupby(ordered, lambda item: item.path[:3])]


def _unknown_at_the_top(name: str, value: Any, keys: list[str]) -> UserError:
    """`lr` and `epochs` are not misspelt: they lack their group."""
    owners = {"trainer": TrainerSettings, "data": DataSettings, "optimizer": Rule}
    for group in (group for group, owner in owners.items() if name in keys_of(owner)):
        return UserError(f"{name} is not a setting. Did you mean {group}.{name}?")
    key = name
    while isinstance(value, dict) and value:
        inner, value = next(iter(value.items()))
        key = f"{key}.{inner}"
    return unknown_key(key, name, keys)
