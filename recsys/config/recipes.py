"""Recipes and primary configs, as Hydra must see them for its merge to mean what ours say.

Hydra merges key by key, so an option that a file picks would inherit the keys of the one before.
Such a file gets a prelude: a config just before it in the defaults list, which clears the group.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from recsys.config.library import DEFAULT_OPTIONS, GROUPS, Library
from recsys.config.overrides import Argument
from recsys.config.source import PRELUDE, SLASH, read
from recsys.config.stored import FORMAT, for_this_run
from recsys.config.tree import NAME, TARGET, Tree, escape, find, nest, unescape, without
from recsys.config_files import shipped_configs
from recsys.errors import UserError
from recsys.storage import resolve_path
from recsys.storage.formats import flatten

BY_FILE = "_files_"
"""Holds each file's `tables`, whose order matters, its `hydra`, a stored `run_dir`, and the `keys`
that a user's recipe sets."""


class RecipeReader:
    """The `Reader` for one command. `picked` are the groups whose option its arguments pick."""

    def __init__(
        self, library: Library, arguments: Sequence[Argument], picked: Collection[str]
    ) -> None:
        self._library, self._arguments, self._picked = library, arguments, picked
        listed = library.listed_groups(library.name)
        self._lacking = {g: name for g, name in DEFAULT_OPTIONS.items() if g not in listed}
        self.listed = listed | set(DEFAULT_OPTIONS)
        """The groups that Hydra takes without a `+`."""
        self._configs: dict[str, tuple[Tree, str | None]] = {}

    def __call__(self, name: str, file: Path) -> tuple[Tree, str | None]:
        if name not in self._configs:
            self._add(name, file)
        return self._configs[name]

    def _add(self, name: str, file: Path) -> None:
        values, package = read(name, file)
        defaults = list(values.pop("defaults", None) or ())
        place = package or name.rpartition("/")[0].replace("/", ".")
        path = [] if place in ("", "_global_") else place.split(".")
        apart = {"hydra": nest(path, values).get("hydra")}
        if find(apart, ("hydra", "searchpath")) is not ...:
            raise UserError(f"{file.name}: use --config-dir in place of hydra.searchpath.")
        prelude: Tree = {}
        if not path:
            if "format" in values:
                values = self._stored(values, name, file)
                apart["run_dir"] = values.get("run_dir") if SLASH in name else None
            apart["tables"] = values.pop("tables", None)
            if name != self._library.name and shipped_configs() not in file.parents:
                groups = (str(it).split()[-1] for e in defaults if isinstance(e, dict) for it in e)
                keys = [*(key for key, _ in flatten(values, ".")), *groups]
                apart["keys"] = escape([it.lstrip("/").removesuffix(f".{NAME}") for it in keys])
            values = {key: value for key, value in values.items() if key not in self._picked}
            prelude = _cleared({key: values[key] for key in values if key != "hydra"}, GROUPS)
            values = self._library.overlay({}, values)
        if name == self._library.name:
            defaults[:0] = [{group: option} for group, option in self._lacking.items()]
        appended = {f"/{group}" for group in self._picked if group not in self.listed}
        defaults = [it for it in defaults if not (isinstance(it, dict) and appended & set(it))]
        if any(apart.values()):
            prelude[BY_FILE] = {name: apart}
        if prelude:
            defaults = _with_prelude(defaults, name)
            self._configs[name + PRELUDE] = prelude, "_global_"
        self._configs[name] = values | {"defaults": defaults}, package

    def _stored(self, values: Tree, name: str, file: Path) -> Tree:
        """A run's `config.yaml` stands for the run that it lies in, also after a copy or a move."""
        values = without(FORMAT.current(values, file), ["format"])
        named = [resolve_path(str(it.value)) for it in self._arguments if it.key == "experiment"]
        file = next((it for it in named if it.absolute() == file), file)  # A relative one stays so.
        in_a_run = any((file.parent / it).exists() for it in ("checkpoints", "plan.json"))
        is_runs = SLASH in name and file.name == "config.yaml" and in_a_run
        own = {"run_dir": escape(str(file.parent))} if is_runs else {}
        # A file that another extends can't know which run it is for.
        folders = [unescape((values | own).get("run_dir")) if SLASH in name else None]
        keys = ("run_dir", "hydra.run.dir", "hydra.sweep.dir")
        folders += [None if it.deletes else it.value for it in self._arguments if it.key in keys]
        typed = {it.key for it in self._arguments}
        return for_this_run(values, file.parent, folders[-1], typed) | own


def _cleared(values: Tree, groups: Collection[str] = ()) -> Tree:
    """A null for each key at which `values` name an option or a class."""
    nulls: Tree = {}
    for key, value in values.items():
        if not isinstance(value, dict):
            nulls |= {key: None} if key in groups and isinstance(value, str) else {}
        elif NAME in value or TARGET in value:
            nulls[key] = None
        elif below := _cleared(value):
            nulls[key] = below
    return nulls


def _with_prelude(defaults: list[object], name: str) -> list[object]:
    """The prelude goes just before the file itself, but Hydra wants each `override` last."""
    entries = defaults if "_self_" in defaults else [*defaults, "_self_"]
    first = next(n for n, it in enumerate(entries) if it == "_self_" or "override " in str(it))
    return [*entries[:first], f"/{name}{PRELUDE}", *entries[first:]]
