"""The YAML files: ours, a user's folders of them, and single files named by their path."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import hydra
from omegaconf import OmegaConf

from recsys.config.source import UNREADABLE, as_mistakes, file_of, read, reason, searching
from recsys.config.tree import NAME, TARGET, Tree, merge, selects
from recsys.config_files import config_folders, options_in, shipped_configs
from recsys.errors import SettingError, UserError, suggest
from recsys.storage import resolve_path

DEFAULT_OPTIONS = {
    "data": "synthetic",
    "model": "dcn_v2",
    "optimizer": "rowwise_adagrad",
    "dense_optimizer": "adam",
}
"""For a primary config of the user's own that picks none."""
GROUPS = (*DEFAULT_OPTIONS, "init", "placement", "dtype", "schedule", "tracking")


class Library:
    """The folders in which configs are looked up, and the name of the primary one."""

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
        self._options: dict[str, Tree] = {}
        if not any((folder / f"{self.name}.yaml").is_file() for folder in self.folders):
            names = [path.stem for folder in self.folders for path in folder.glob("*.yaml")]
            problem = f"there is no such file. {suggest(self.name, dict.fromkeys(names))}"
            raise UserError(f"--config-name {config_name}: {problem} --config-path adds a folder.")

    def options(self, group: str) -> list[str]:
        return options_in(self.folders, group)

    def is_group(self, key: str) -> bool:
        """Whether a folder of options has this name."""
        return any((folder / key).is_dir() for folder in self.folders)

    def listed_groups(self, name: str) -> set[str]:
        """The groups in a config's `defaults` list, and in those of the configs that it extends."""
        groups = set()
        for entry in self._read(name)[0].get("defaults") or ():
            if isinstance(entry, dict):
                groups |= {str(key).split()[-1].lstrip("/") for key in entry}
            elif entry not in ("_self_", name):
                groups |= self.listed_groups(str(entry).lstrip("/"))
        return groups

    def option(self, group: str, choice: str | Tree, key: str) -> Tree:
        """The option that `choice` names, with any sub-keys of `choice` on top."""
        values = dict(choice) if isinstance(choice, dict) else {NAME: choice}
        name = str(values.pop(NAME))
        known = _torch_optimizers() if group == "dense_optimizer" else {}
        if name not in self.options(group) and name.lower() in known:
            return merge({TARGET: f"torch.optim.{known[name.lower()]}"}, values, key)
        if (config := f"{group}/{self.find(group, name, key)}") not in self._options:
            own, package = self._read(config)
            if package or "defaults" in own:
                with searching(self.folders):
                    self._options[config] = compose_with_hydra(config)
            else:
                self._options[config] = {group: own}  # Hydra would take 100 ms to say the same.
        tree = self._options[config]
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
        option = quote(str(resolve_path(name).absolute()), safe="")
        try:
            read(option, resolve_path(name))
        except UNREADABLE as error:
            raise SettingError(key or group, name, f"cannot be read: {reason(error)}") from None
        return option

    def _read(self, name: str) -> tuple[Tree, str | None]:
        for file in (it for folder in self.folders if (it := file_of(folder, name)).is_file()):
            with as_mistakes():
                return read(name, file)
        return {}, None


def compose_with_hydra(name: str, overrides: Sequence[str] = (), whole: bool = False) -> Any:
    """Hydra's result as plain data, and if `whole` with its own keys. Call within `searching`."""
    started = hydra.initialize_config_dir(str(shipped_configs()), "train", "1.3")
    with started, as_mistakes(), warnings.catch_warnings():
        # Hydra remarks on a missing `_self_`, and then does what the author meant.
        warnings.simplefilter("ignore", UserWarning)
        config = hydra.compose(name, list(overrides), return_hydra_config=whole)
    return OmegaConf.to_container(config, enum_to_str=True)


def _torch_optimizers() -> dict[str, str]:
    import torch

    classes = [name for name, value in vars(torch.optim).items() if isinstance(value, type)]
    return {name.lower(): name for name in classes if name != "Optimizer"}
