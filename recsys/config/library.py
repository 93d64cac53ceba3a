"""The YAML files: ours, a user's folder of them, and single files named by their path.

Hydra finds the files and resolves their `defaults` lists. Its public `compose` would also merge
them, into one tree that no longer tells a recipe's values from an option's, and it needs global
state that a caller's own Hydra application may hold. So this file uses the layer beneath it.
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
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
        self._repository = _Repository(self._folders)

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
            if group == "experiment" and Path(name, "config.yaml").is_file():
                problem = f"that is a run. To continue it: experiment={Path(name, 'config.yaml')}"
                raise SettingError(group, name, problem)
            options += sorted(_torch_optimizers()) if group == "dense_optimizer" else []
            problem = f"not known. {suggest(name, dict.fromkeys(options))}"
            raise SettingError(key or group, name, problem)
        try:
            node = OmegaConf.load(Path(name).expanduser())
            if not isinstance(node, DictConfig):
                raise ValueError("it must hold `key: value` lines, not a list.")
            return self._repository.adopt(group, name, node)
        except _UNREADABLE as error:
            raise SettingError(key or group, name, f"cannot be read: {_reason(error)}") from None

    def _load(self, name: str, *choices: str) -> list[Tree]:
        try:
            with warnings.catch_warnings():
                # Hydra remarks on a missing `_self_`, and then does what the author meant.
                warnings.simplefilter("ignore", UserWarning)
                overrides = OverridesParser.create().parse_overrides(list(choices))
                found = create_defaults_list(self._repository, name, overrides, False, False)
            return [self._repository.layer(entry) for entry in found.defaults]
        except _UNREADABLE as error:
            raise UserError(f"A config file cannot be used: {_reason(error)}") from None


class _Repository(ConfigRepository):
    """Folders of YAML files and single files, without Hydra's plugins and its global store."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.sources = [FileConfigSource("main", f"file://{folder}") for folder in folders]
        self._loaded: dict[str, ConfigResult | None] = {}

    def adopt(self, group: str, path: str, node: DictConfig) -> str:
        """Make one file an option of `group`, and return its name as such."""
        name = f"{len(self._loaded)}_" + re.sub(r"\W", "_", Path(path).stem, flags=re.ASCII)
        result = ConfigResult("main", path, node, header={"package": None})
        defaults = self._extract_defaults_list(path, node)
        result.defaults_list = self._create_defaults_list(path, defaults)
        self._loaded[f"{group}/{name}"] = result
        return name

    def config_exists(self, config_path: str) -> bool:
        return self.load_config(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path not in self._loaded:
            self._loaded[config_path] = super().load_config(config_path)
        result = self._loaded[config_path]
        if result and config_path.startswith("experiment/"):
            result.header["package"] = "_global_"  # A recipe need not say so itself.
        return result

    def layer(self, entry: ResultDefault) -> Tree:
        loaded = self.load_config(str(entry.config_path))
        assert loaded is not None
        values = OmegaConf.to_container(loaded.config)
        if not isinstance(values, dict):
            raise ValueError(f"{entry.config_path}.yaml must hold `key: value` lines, not a list.")
        return nest(entry.package.split(".") if entry.package else [], values)


def _torch_optimizers() -> dict[str, str]:
    return {
        name.lower(): name
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and name != "Optimizer"
    }


def _reason(error: Exception) -> str:
    return " ".join(str(error).partition("Config search path")[0].split())
