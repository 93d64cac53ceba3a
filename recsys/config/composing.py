"""From files and arguments to one checked config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from recsys.config import overrides
from recsys.config.building import Builder, unknown_key
from recsys.config.library import Library
from recsys.config.schema import GROUP_OF, Settings
from recsys.config.signatures import keys_of
from recsys.config.stored import FORMAT, as_yaml
from recsys.config.tables import Tables
from recsys.config.tree import NAME, Tree, escape, interpolate, merge, parsed
from recsys.data import DataSettings
from recsys.embedding import TableOptions
from recsys.errors import SettingError, UserError
from recsys.models.sequential import SequenceModel
from recsys.optim import Rule
from recsys.training.settings import TrainerSettings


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
        tree["tables"] = self.tables.stored(table_names, growing)
        return as_yaml(tree)


def compose(arguments: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """The defaults, then the recipe that `experiment` names, then the `key=value` arguments."""
    library = Library(config_dir)
    assignments = overrides.parse(arguments)
    typed = overrides.to_tree([item for item in assignments if item.path[0] != "tables"])
    experiment = typed.pop("experiment", None)
    if not isinstance(experiment, str | None):
        raise SettingError("experiment", parsed(experiment), "must name one recipe.")
    layers = library.layers(experiment)
    layers += [_own_folder(experiment, layers), typed, *_table_layers(assignments)]
    return _assemble(layers, library)


def _own_folder(experiment: str | None, layers: Sequence[Tree]) -> Tree:
    """A run's `config.yaml` stands for the run that it lies in, also after a copy or a move."""
    path = Path(experiment or "").expanduser()
    in_a_run = any((path.parent / name).exists() for name in ("checkpoints", "plan.json"))
    stored = path.name == "config.yaml" and any("format" in layer for layer in layers)
    return escape({"run_dir": str(path.parent)}) if stored and in_a_run else {}


def compose_data(path: str, arguments: Sequence[str], config_dir: str | Path | None = None) -> Any:
    """The data settings of one file, for a command to which no other key means anything."""
    library = Library(config_dir)
    typed = overrides.to_tree(overrides.parse(["data=file", *arguments]))
    for name in typed.keys() - {"data"}:
        raise UserError(f"{_first_leaf(name, typed[name])}: only data.* keys apply here.")
    tree = library.overlay({}, typed)
    values = merge(interpolate(tree, tree)["data"], {"path": path})
    return Builder(library, GROUP_OF).build(DataSettings, values, "data").value


def options(group: str) -> list[str]:
    """The names that a config group offers."""
    return Library().options(group)


def build_option(group: str, name: str, /, **values: Any) -> Any:
    """The object for one option of a group, with `values` on top."""
    hint = keys_of(Settings)[group].hint
    return Builder(Library(), GROUP_OF).build(hint, {NAME: name, **values}, group).value


def _table_layers(assignments: Sequence[overrides.Assignment]) -> list[Tree]:
    """One layer for each `tables...` argument, so that a later glob beats an earlier one.

    Arguments about the same key of the same table or glob share the layer of the last of them:
    an option and its sub-keys may come in any order.
    """
    ours = [item for item in assignments if item.path[0] == "tables"]
    last = {item.path[:3]: index for index, item in enumerate(ours)}
    ours.sort(key=lambda item: last[item.path[:3]])
    return [overrides.to_tree(list(same)) for _, same in groupby(ours, lambda item: item.path[:3])]


def _assemble(layers: Sequence[Tree], library: Library) -> Config:
    tree: Tree = {}
    entries: list[tuple[str, Tree]] = []
    keys = [*keys_of(Settings), "tables", "experiment"]
    for layer in map(dict, layers):
        FORMAT.require_readable(parsed(layer.pop("format", FORMAT.version)), "The config")
        tables = layer.pop("tables", None) or {}
        if not isinstance(tables, dict):
            problem = "needs a table and a key, as in tables.user.dim=32."
            raise SettingError("tables", parsed(tables), problem)
        entries += [(str(pattern), values) for pattern, values in tables.items()]
        for name in layer.keys() - keys:
            raise _unknown_at_the_top(str(name), layer[name], keys)
        tree = library.overlay(tree, layer)
    tree = interpolate(tree, tree)
    builder = Builder(library, GROUP_OF)
    settings, stored = builder.build(Settings, tree, "")
    data, sequential = settings.data, issubclass(settings.model.target, SequenceModel)
    if sequential and isinstance(data, DataSettings) and data.sequence is None:
        tree = merge(tree, {"data": {"sequence": data.default_sequence()}})
        settings, stored = builder.build(Settings, tree, "")
    return Config(**vars(settings), tables=Tables(entries, tree, builder), stored=stored)


def _unknown_at_the_top(name: str, value: Any, keys: list[str]) -> UserError:
    """`lr` and `epochs` are not misspelt: they lack their group."""
    owners = {"trainer": TrainerSettings, "data": DataSettings, "optimizer": Rule}
    homes = [f"{group}.{name}" for group, owner in owners.items() if name in keys_of(owner)]
    if homes:
        return UserError(f"{name} is not a setting. Did you mean {homes[0]}?")
    return unknown_key(_first_leaf(name, value), name, keys)


def _first_leaf(key: str, value: Any) -> str:
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    return key
