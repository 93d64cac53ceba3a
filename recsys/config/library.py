"""The YAML files: ours, a user's folders of them, and single files named by their path.

Hydra resolves their `defaults` lists. We merge the files ourselves, since in one merged tree
nothing tells a recipe's values from an option's.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import yaml
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recsys.config.source import SLASH, YamlFolder, searching
from recsys.config.tree import NAME, TARGET, Tree, merge, nest, selects
from recsys.config_files import config_folders, options_in, shipped_configs
from recsys.errors import SettingError, UserError, suggest
from recsys.storage import place_of

DEFAULT_OPTIONS = {
    "data": "synthetic",
    "model": "dcn_v2",
    "optimizer": "rowwise_adagrad",
    "dense_optimizer": "adam",
}
"""For a primary config of the user's own that picks none."""
GROUPS = (*DEFAULT_OPTIONS, "init", "placement", "dtype", "schedule", "tracking")
UNREADABLE = (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError)
_Loaded = tuple[list[Tree], dict[str, Any]]
_shipped: dict[tuple[str, ...], _Loaded] = {}


class Library:
    def __init__(
        self,
        config_dir: str | Path | None = None,
        config_path: str | Path | None = None,
        config_name: str = "config",
    ) -> None:
        self.folders = config_folders(config_dir, config_path)
        self.name = config_name.removesuffix(".yaml")
        given = {
            "dir": config_dir,
            "path": config_path,
            "name": self.name != "config" and self.name,
        }
        self.flags = [f"--config-{flag}={value}" for flag, value in given.items() if value]
        self._loaded: dict[tuple[str, ...], _Loaded] = {}
        if not any((folder / f"{self.name}.yaml").is_file() for folder in self.folders):
            names = [path.stem for folder in self.folders for path in folder.glob("*.yaml")]
            problem = f"there is no such file. {suggest(self.name, dict.fromkeys(names))}"
            raise UserError(f"--config-name {config_name}: {problem} --config-path adds a folder.")

    def options(self, group: str) -> list[str]:
        return options_in(self.folders, group)

    def is_group(self, key: str) -> bool:
        """`hydra/sweeper` is one, and so is any folder of options."""
        hydras = key.startswith("hydra/")
        return hydras or any((folder / key).is_dir() for folder in self.folders)

    def layers(self, recipes: Mapping[str, str | None]) -> list[Tree]:
        """The primary config and then the recipes: a tree for each file, in their order."""
        layers, chosen = self._load(self.name, *self.choosing(recipes))
        return [{g: name for g, name in DEFAULT_OPTIONS.items() if not chosen.get(g)}, *layers]

    def choosing(self, recipes: Mapping[str, str | None]) -> list[str]:
        """Hydra's overrides that pick these options, or for None take a group out."""
        return [
            f"~{group}" if name is None else f"{self.key_of(group)}='{self.find(group, name)}'"
            for group, name in recipes.items()
        ]

    def key_of(self, group: str) -> str:
        """Hydra wants a `+` before a group that the primary config doesn't list."""
        is_plugins = group.startswith(("hydra/sweeper/", "hydra/launcher/"))  # The plugin lists it.
        return group if is_plugins or group in self._load(self.name)[1] else f"+{group}"

    def option(self, group: str, choice: str | Tree, key: str) -> Tree:
        """The option that `choice` names, with any sub-keys of `choice` on top."""
        values = dict(choice) if isinstance(choice, dict) else {NAME: choice}
        name = str(values.pop(NAME))
        known = _torch_optimizers() if group == "dense_optimizer" else {}
        if name not in self.options(group) and name.lower() in known:
            return merge({TARGET: f"torch.optim.{known[name.lower()]}"}, values, key)
        tree: Tree = {}
        for layer in self._load(f"{group}/{self.find(group, name, key)}")[0]:
            tree = merge(tree, layer)
        if set(tree) - {group}:
            raise SettingError(key, name, f"an option of {group} cannot set keys outside it.")
        return merge(tree.get(group, {}), values, key)

    def overlay(self, base: Tree, over: Tree, prefix: str = "") -> Tree:
        """`over` on top of `base`. Where it names a group's option, that replaces the group."""
        tree = dict(base)
        for name, value in over.items():
            if name in GROUPS and selects(value):
                tree[name] = self.option(name, value, f"{prefix}{name}")
            else:
                tree[name] = merge(base.get(name), value, f"{prefix}{name}")
        return tree

    def find(self, group: str, name: str, key: str | None = None) -> str:
        """The name by which Hydra knows an option or a file."""
        options = self.options(group)
        if group.startswith("hydra/"):
            return name
        if name in options or (name.removesuffix(".yaml") in options and not Path(name).is_file()):
            return name.removesuffix(".yaml")
        if not name.endswith((".yaml", ".yml")):
            if group == "data" and Path(name).exists():
                problem = f"that is not an option. For your own log: data=file data.path={name}"
                raise SettingError(group, name, problem)
            if group == "experiment" and Path(name, "config.yaml").is_file():
                problem = f"that is a run. To continue it: experiment={Path(name, 'config.yaml')}"
                raise SettingError(group, name, problem)
            options += sorted(_torch_optimizers()) if group == "dense_optimizer" else []
            problem = f"not known. {suggest(name, dict.fromkeys(options))}"
            raise SettingError(key or group, name, problem)
        option = quote(str(place_of(name).absolute()), safe="")
        try:
            YamlFolder("", "").load_config(option)
        except UNREADABLE as error:
            raise SettingError(key or group, name, f"cannot be read: {reason(error)}") from None
        return option

    @contextmanager
    def hydra(self) -> Iterator[None]:
        """Hydra's `compose` and its config loader, over these files."""
        with searching(self.folders), initialize_config_dir(str(shipped_configs()), "train", "1.3"):
            yield

    def _load(self, *key: str) -> _Loaded:
        """The files of a config, given with any choices, and the option of each group in it."""
        loaded = self._loaded if self.folders[1:] or SLASH in str(key) else _shipped
        try:
            return loaded.get(key) or loaded.setdefault(key, self._resolve(*key))
        except UNREADABLE as error:
            raise UserError(f"A config file cannot be used: {reason(error)}") from None

    def _resolve(self, name: str, *choices: str) -> _Loaded:
        with self.hydra(), warnings.catch_warnings():
            # Hydra remarks on a missing `_self_`, and then does what the author meant.
            warnings.simplefilter("ignore", UserWarning)
            loader = GlobalHydra.instance().config_loader()
            load, group = partial(_file, loader.get_sources()), name.partition("/")[0]
            file = load(name)
            if group in GROUPS and "defaults" not in file.config and not file.header["package"]:
                return [_layer(file, group)], {}  # Resolving a defaults list takes 40 ms.
            found = loader.compute_defaults_list(name, list(choices), RunMode.RUN)
        layers = [_layer(load(entry.config_path), entry.package) for entry in found.defaults]
        return layers, found.overrides.known_choices


def _file(sources: list[ConfigSource], name: str) -> ConfigResult:
    for source in (it for it in sources if it.is_config(name)):
        if name.startswith("hydra/") and source.provider in ("hydra", "schema"):
            return ConfigResult("hydra", name, OmegaConf.create(), {})  # Not the user's doing.
        return source.load_config(name)
    raise ValueError(f"name the folder of {name}.yaml with --config-dir.")


def _layer(file: ConfigResult, package: str) -> Tree:
    values: Any = OmegaConf.to_container(file.config)
    values.pop("defaults", None)
    return nest(package.split(".") if package and values else [], values)


def _torch_optimizers() -> dict[str, str]:
    classes = [name for name, value in vars(torch.optim).items() if isinstance(value, type)]
    return {name.lower(): name for name in classes if name != "Optimizer"}


def reason(error: BaseException) -> str:
    text = " ".join(str(error).partition("Config search path")[0].split())
    plugin = re.search(r"not find 'hydra/(sweeper|launcher)/(optuna|submitit|joblib)", text)
    return text + (f". Install it: pip install hydra-{plugin[2]}-{plugin[1]}" if plugin else "")
