"""From files and arguments to one checked config."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from recsys.config import overrides
from recsys.config.command import AS_TEXT, CommandLine
from recsys.config.instantiate import Builder, unknown_key
from recsys.config.library import Library
from recsys.config.overrides import Argument, to_tree
from recsys.config.recipes import BY_FILE
from recsys.config.schema import Settings
from recsys.config.signatures import keys_of
from recsys.config.stored import FORMAT, as_yaml
from recsys.config.tables import Tables
from recsys.config.tree import (
    NAME,
    REQUIRED,
    TARGET,
    Tree,
    escape,
    find,
    interpolate,
    merge,
    nest,
    parsed,
    resolving,
    with_text,
    without,
)
from recsys.data import DataSettings
from recsys.data.schema_inference.escaping import is_literal
from recsys.embedding import TableOptions
from recsys.errors import SettingError, UserError
from recsys.inference.publishing import IN_THE_RUN
from recsys.models.sequential import SequenceModel
from recsys.optim import RowwiseAdagrad, Rule
from recsys.training.settings import TrainerSettings

ConfigFiles = Library | str | Path | None
"""A user's folder of options and recipes, or a library that has all folders already."""
_UNTIL_A_JOB_RUNS = {"job": {"num": 0, "id": 0}, "runtime": {"output_dir": "${hydra.run.dir}"}}
STREAMS_HALF_LIFE = 500
"""Steps. Without one, rowwise Adagrad's rate would die on an endless stream."""
_SASREC = "recsys.models.SASRec"
_ANY_FOLDERS = {"run": {"dir": "runs"}, "sweep": {"dir": "runs", "subdir": "0"}}


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The checked settings of one job."""

    tables: Tables
    stored: Tree
    """All but `tables` as plain data, with every default spelt out."""
    varied: "Variations" = field(compare=False, repr=False)
    """Composes the same job again, with more overrides."""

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
    library = config_dir if isinstance(config_dir, Library) else Library(config_dir)
    return Composed.single(overrides.parse(arguments), library).checked()


class Composed:
    """Hydra's config for one run, with nothing filled in or checked.

    The run's `arguments` go on top as they were typed, since Hydra's overrides can't hold a
    number's spelling, a deleted default, the order of `tables`, or a key with a glob or an accent.
    """

    def __init__(self, config: Tree, line: CommandLine, arguments: Sequence[Argument]) -> None:
        self.given, self.line, self.arguments = config, line, arguments
        self.hydra: Tree = config["hydra"]
        self.tree = {k: v for k, v in config.items() if k not in ("hydra", BY_FILE, AS_TEXT)}
        files = config.get(BY_FILE, {}).values()
        self.users_keys = {it.key for it in arguments}
        """Those that were typed, or that a recipe of the user's own sets."""
        self.users_keys |= {key for file in files for key in file.get("keys") or ()}
        self._hydra_in_files = [file["hydra"] for file in files if file["hydra"]]
        # No later file moves a stored run: the fate of its export was decided for this folder.
        for file in (it for it in files if it.get("run_dir")):
            self.tree["run_dir"] = file["run_dir"]
        self.tables: list[tuple[str, Tree]] = []
        self._at_default: list[Argument] = []
        for layer in (self.tree, *files):
            self._add_tables(layer.get("tables"))
        self.tree.pop("tables", None)
        ours = [it for it in arguments if not (it.is_hydras or it.key in line.picked)]
        for argument in (it for it in ours if it.deletes):
            self._delete(argument)
        rest = [it for it in ours if not it.deletes]
        typed = to_tree(it for it in rest if it.path[0] != "tables")
        self.tree = self.line.library.overlay(self.tree, typed)
        for layer in _table_layers([it for it in rest if it.path[0] == "tables"]):
            self._add_tables(layer["tables"])

    @classmethod
    def of(cls, line: CommandLine, arguments: Sequence[Argument]) -> "Composed":
        """Let Hydra compose one run of `line`, outside any job."""
        return cls(merge(line.compose(arguments), {"hydra": _UNTIL_A_JOB_RUNS}), line, arguments)

    @classmethod
    def single(cls, arguments: Sequence[Argument], library: Library) -> "Composed":
        """Compose a run that is no part of a sweep."""
        return cls.of(CommandLine(arguments, library, multirun=False), arguments)

    def files_set(self, key: str) -> bool:
        """Whether a file of the user's sets this key under `hydra`."""
        return any(find(it, key.split(".")) is not ... for it in self._hydra_in_files)

    @property
    def asks_for_hydra(self) -> bool:
        """Whether the run needs more of Hydra than the composing."""
        refers = re.search(r"\$\{(now:|hydra)", str((self.tree, self.tables)))
        return bool(refers or self._hydra_in_files or any(it.is_hydras for it in self.arguments))

    def checked(self, context: Tree | None = None, started: datetime | None = None) -> Config:
        """Fill in each `${...}`, check all settings and build their objects.

        `${hydra:...}` reads `context`, and `${now:...}` tells the time `started`. The default
        context has stand-ins for Hydra's folders, whose names may need the result.
        """
        context = context or self.tree | {"hydra": merge(self.hydra, _ANY_FOLDERS)}
        with resolving(context if self.asks_for_hydra else {}, started):
            return self._checked(Variations(self, context, started))

    def spelt_out(self, config: Config) -> Tree:
        """All settings with `config`'s defaults, and with `${...}` as it was written."""
        tables: Tree = {}
        for pattern, values in self.tables:
            tables[pattern] = merge(tables.pop(pattern, None), parsed(values))
        return _as_written(escape(config.stored), parsed(self.tree)) | {"tables": tables}

    def _checked(self, varied: "Variations") -> Config:
        keys, text = keys_of(Settings), str((self.tree, self.tables, self.hydra))
        for name, value in self.tree.items():
            # A key of the user's own is no slip if something refers to it.
            if name not in keys and not re.search(rf"\${{{re.escape(str(name))}[.}}]", text):
                raise _unknown_at_the_top(str(name), value, [*keys, "tables", "experiment"])
        tree, path = self.tree, find(self.tree, ("export", "path"))
        if not tree.get("run_dir") and str(path).startswith(f"{IN_THE_RUN}/"):
            later = escape(IN_THE_RUN) + path.removeprefix(IN_THE_RUN)
            tree = merge(tree, nest(("export", "path"), later))
        tree, builder = interpolate(tree, tree), Builder(self.line.library)
        tree = self._with_a_model_for_its_log(tree, builder)
        settings, stored = builder.build(Settings, {k: tree[k] for k in tree if k in keys}, "")
        more: Tree = {}
        data, sequential = settings.data, issubclass(settings.model.target, SequenceModel)
        if sequential and isinstance(data, DataSettings) and data.sequence is None:
            more = {"data": {"sequence": data.default_sequence()}}
            if settings.recommender and data.split == "auto" and data.chosen_split == "time":
                more["data"]["split"] = "time"  # A sequence would choose leave_one_out.
        retrieves = getattr(settings.model.target, "trained_on", "") == "interactions"
        if retrieves and isinstance(data, DataSettings) and data.adds_counters:
            more = merge(more, {"data": {"counters": "none"}})  # No tower could read them.
        backends = [settings.backend, *(find(it, ["backend"]) for _, it in self.tables)]
        names_fbgemm = "fbgemm" in parsed(backends)
        is_plain = (
            type(settings.optimizer) is RowwiseAdagrad and "half_life" not in tree["optimizer"]
        )
        if is_plain and getattr(data, "stream", False) and not names_fbgemm:
            more = merge(more, {"optimizer": {"half_life": STREAMS_HALF_LIFE}})
        for it in self._at_default:
            if (default := find(stored, it.path)) is ...:
                raise UserError(f"{it.typed}: there is no such key to delete.")
            if isinstance(default, dict) and len(it.path) > 2:  # A named entry.
                more = merge(more, nest(it.path, None))
        if more:
            tree = merge(tree, more)
            settings, stored = builder.build(Settings, {k: tree[k] for k in tree if k in keys}, "")

        def of_this_job(text: str) -> Any:
            # A table is built only once the data has named it, when Hydra's values are gone.
            refers = re.search(r"\$\{(now|hydra):", text)
            return escape(interpolate(text, escape(tree), "tables")) if refers else text

        entries = [(pattern, with_text(values, of_this_job)) for pattern, values in self.tables]
        tables = Tables(entries, tree, builder)
        return Config(**vars(settings), tables=tables, stored=stored, varied=varied)

    def _with_a_model_for_its_log(self, tree: Tree, builder: Builder) -> Tree:
        """A recommender's recipe names SASRec, and two towers for a log with no times."""
        other = find(tree, ("recommender", "model_without_times"))
        is_recipes = find(tree, ("model", TARGET)) == _SASREC and "model" not in self.line.picked
        if not (is_recipes and isinstance(other, dict) and other):
            return tree
        data = builder.build(keys_of(Settings)["data"].hint, tree["data"], "data").value
        if getattr(data, "time", None) is not None:
            return tree
        typed = {it.path[1] for it in self.arguments if it.path[0] == "model" and it.path[1:]}
        own = {key: it for key, it in tree["model"].items() if key in typed}
        return tree | {"model": {NAME: "two_tower", **other, **own}}

    def _add_tables(self, tables: Any) -> None:
        if not isinstance(tables or {}, dict):
            problem = "needs a table and a key, as in tables.user.dim=32."
            raise SettingError("tables", parsed(tables), problem)
        self.tables += [(str(pattern), values) for pattern, values in (tables or {}).items()]

    def _delete(self, it: Argument) -> None:
        trees = [self.tree, *({"tables": {name: values}} for name, values in self.tables)]
        found = [value for tree in trees if (value := find(tree, it.path)) is not ...]
        if it.text and parsed(found[-1:]) != [parsed(it.value)]:
            raise UserError(f"{it.typed}: the config files don't give {it.key} that value.")
        self._at_default += [it] * (not found)
        self.tree, *entries = (without(tree, it.path) for tree in trees)
        self.tables = [entry for tree in entries for entry in tree.get("tables", {}).items()]


class Variations(NamedTuple):
    """One job's config with more overrides, `under` its user's own settings and `over` them."""

    run: Composed
    context: Tree
    started: datetime | None

    def __call__(self, under: Sequence[str], over: Sequence[str]) -> Config:
        other = Composed(self.run.given, self.run.line, self._arguments(under, over))
        other.tree["run_dir"] = self.run.tree.get("run_dir")
        return other.checked(self.context, self.started)

    def command(self, under: Sequence[str], over: Sequence[str]) -> str:
        """It trains that config in a new folder."""
        kept = (it for it in self._arguments(under, over) if not it.is_hydras)
        words = [it.typed if it.deletes else f"{it.key}={it.text}" for it in kept]
        words = [it for it in words if not it.startswith("run_dir=")]
        return shlex.join(["recsys", "train", *self.run.line.library.flags, *words])

    def is_users(self, key: str) -> bool:
        """Whether the user has set this key, or chosen its whole group."""
        return any(f"{key}.".startswith(f"{it}.") for it in self.run.users_keys)

    def _arguments(self, under: Sequence[str], over: Sequence[str]) -> list[Argument]:
        kept = list(self.run.arguments)
        kept += [it for it in overrides.parse(under) if not self.is_users(it.key)]
        forced = overrides.parse(over)
        return [it for it in kept if not any(map(it.lies_under, forced))] + forced


def _as_written(stored: Any, written: Any) -> Any:
    if isinstance(stored, dict) and isinstance(written, dict) and NAME not in written:
        both = {
            name: _as_written(stored[name], written[name]) for name in stored if name in written
        }
        return stored | {name: written[name] for name in written if name not in stored} | both
    if isinstance(stored, list) and isinstance(written, list):
        return list(map(_as_written, stored, written))
    refers = isinstance(written, str) and written != REQUIRED and not is_literal(written)
    return written if refers else stored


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
