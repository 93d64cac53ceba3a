"""The YAML files: ours, a user's folder of them, and single files named by their path.

Hydra finds the files and resolves their `defaults` lists. Its public `compose` would also merge
them, into one tree that no longer tells a recipe's values from an option's, and it needs global
state that a caller's own Hydra application may hold. So this file uses the layer beneath it.
"""

import hashlib
import warnings
from pathlib import Path

import torch
import yaml
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recsys.config.tree import NAME, TARGET, Tree, merge, nest, selects
from recsys.errors import SettingError, UserError, suggest

GROUPS = (
    "data",
    "model",
    "optimizer",
    "init",
    "placement",
    "dtype",
    "dense_optimizer",
    "schedule",
)
_UNREADABLE = (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError)


def shipped_configs() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


class Library:
    def __init__(self, config_dir: str | Path | None = None) -> None:
        self._folders = [shipped_configs()]
        if config_dir is not None:
            folder = Path(config_dir).expanduser()
            if not folder.is_dir():
                raise UserError(f"--config-dir {config_dir}: there is no such folder.")
            self._folders.insert(0, folder.resolve())
        self._search_path = create_config_search_path(None)
        for folder in reversed(self._folders):
            self._search_path.prepend("main", f"file://{folder}")

    def options(self, group: str) -> list[str]:
        return sorted(
            {
                path.relative_to(folder / group).with_suffix("").as_posix()
                for folder in self._folders
                for path in (folder / group).rglob("*.yaml")
            }
        )

    def layers(self, experiment: str | None) -> list[Tree]:
        """The defaults and then the recipe, one tree for each file, in the order they apply."""
        if experiment is None:
            return self._load("config")
        return self._load("config", f"experiment='{self._find('experiment', experiment)}'")

    def option(self, group: str, choice: str | Tree, key: str) -> Tree:
        """The option that `choice` names, with any sub-keys of `choice` on top."""
        values = dict(choice) if isinstance(choice, dict) else {NAME: choice}
        name = str(values.pop(NAME))
        known = _torch_optimizers() if group == "dense_optimizer" else {}
        if name not in self.options(group) and name.lower() in known:
            return merge({TARGET: f"torch.optim.{known[name.lower()]}"}, values, key)
        tree: Tree = {}
        for layer in self._load(f"{group}/{self._find(group, name, key)}"):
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

    def _find(self, group: str, name: str, key: str | None = None) -> str:
        """The name by which Hydra knows an option or a file."""
        options = self.options(group)
        if name.removesuffix(".yaml") in options and not Path(name).is_file():
            return name.removesuffix(".yaml")
        if name in options:
            return name
        if not name.endswith((".yaml", ".yml")):
            if group == "data" and Path(name).exists():
                problem = f"that is not an option. For your own log: data=file data.path={name}"
                raise SettingError(group, name, problem)
            options += sorted(_torch_optimizers()) if group == "dense_optimizer" else []
            problem = f"not known. {suggest(name, dict.fromkeys(options))}"
            raise SettingError(key or group, name, problem)
        try:
            node = OmegaConf.load(Path(name).expanduser())
        except _UNREADABLE as error:
            raise SettingError(key or group, name, f"cannot be read: {_reason(error)}") from None
        if not isinstance(node, DictConfig):
            raise SettingError(key or group, name, "must hold `key: value` lines, not a list.")
        alias = "file_" + hashlib.sha256(repr(node).encode()).hexdigest()[:12]
        ConfigStore.instance().store(alias, node, group=group)
        return alias

    def _load(self, name: str, *choices: str) -> list[Tree]:
        # A new one each time, since it takes a copy of the store that `_find` adds to.
        repository = CachingConfigRepository(ConfigRepository(self._search_path))
        try:
            with warnings.catch_warnings():
                # Hydra remarks on a missing `_self_`, and then does what the author meant.
                warnings.simplefilter("ignore", UserWarning)
                overrides = OverridesParser.create().parse_overrides(list(choices))
                found = create_defaults_list(repository, name, overrides, False, False)
            return [_layer(repository, entry) for entry in found.defaults]
        except _UNREADABLE as error:
            raise UserError(f"A config file cannot be used: {_reason(error)}") from None


def _layer(repository: CachingConfigRepository, entry: ResultDefault) -> Tree:
    loaded = repository.load_config(str(entry.config_path))
    assert loaded is not None
    values = OmegaConf.to_container(loaded.config)
    if not isinstance(values, dict):
        raise ValueError(f"{entry.config_path}.yaml must hold `key: value` lines, not a list.")
    # A recipe is about the whole config, whether or not it says `@package _global_`.
    path = [part for part in str(entry.package).split(".") if part not in ("", "experiment")]
    return nest(path, values)


def _torch_optimizers() -> dict[str, str]:
    return {
        name.lower(): name
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and name != "Optimizer"
    }


def _reason(error: Exception) -> str:
    return " ".join(str(error).partition("Config search path")[0].split())
