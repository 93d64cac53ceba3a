"""Two Hydra plugins, by which a user's folders come first and any file can be an option."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote, unquote

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recsys.config.tree import Tree
from recsys.errors import UserError
from recsys.storage import resolve_path

SLASH = quote("/", safe="")
"""A file is the option whose name is its absolute path, with this for each slash."""
PRELUDE = ".prelude"
"""Ends the name of the config that a `Reader` may have Hydra merge just before a file."""
REFUSALS = (HydraException, OmegaConfBaseException)
UNREADABLE = (*REFUSALS, yaml.YAMLError, OSError, ValueError)

Reader = Callable[[str, Path], tuple[Tree, str | None]]
"""Gives a config's values and its `@package`, from Hydra's name for it and its file."""


def read(name: str, file: Path) -> tuple[Tree, str | None]:
    """The `Reader` that takes a file as it is."""
    stream = io.StringIO(text := file.read_text("utf-8"))
    stream.name = str(file)  # For YAML's messages.
    values: Any = OmegaConf.to_container(OmegaConf.load(stream))
    if not isinstance(values, dict):
        raise ValueError(f"{file.name} must hold `key: value` lines, not a list.")
    if name.startswith("experiment/"):
        return values, "_global_"  # A recipe need not say so itself.
    return values, None if SLASH in name else YamlFolder._get_header_dict(text)["package"]


def file_of(folder: str | Path, name: str) -> Path:
    """Where the config of this name would lie."""
    name = name.removesuffix(PRELUDE)
    if SLASH in name:
        return resolve_path(unquote(name.rpartition("/")[2]))
    return Path(folder, name.removesuffix(".yaml") + ".yaml")


class YamlFolder(ConfigSource):
    """A folder of configs, which Hydra sees through a `Reader`."""

    def __init__(self, provider: str, path: str) -> None:
        self.provider, self.path = provider, path.removeprefix("recsys://")
        self._read = FoldersFirst.search[1]

    def __deepcopy__(self, memo: object) -> "YamlFolder":
        return self  # Hydra copies its sources for each run, and would copy what the reader knows.

    @staticmethod
    def scheme() -> str:
        return "recsys"

    def load_config(self, config_path: str) -> ConfigResult:
        values, package = self._read(config_path, file_of(self.path, config_path))
        node = OmegaConf.create(values)
        return ConfigResult(self.provider, self.full_path(), node, {"package": package})

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return file_of(self.path, config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: list[str] = []
        for path in Path(self.path, config_path).iterdir():
            self._list_add_result(names, str(path), path.name, results_filter)
        return sorted(set(names))


class FoldersFirst(SearchPathPlugin):
    """Puts our folders at the head of Hydra's search path."""

    search: ClassVar[tuple[Sequence[Path], Reader]] = (), read

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in reversed(self.search[0]):
            search_path.prepend("recsys", f"recsys://{folder}")


@contextmanager
def searching(folders: Sequence[Path], reader: Reader = read) -> Iterator[None]:
    """Let Hydra start over these folders, also for a caller that is a Hydra application itself."""
    Plugins.instance().register(YamlFolder)
    Plugins.instance().register(FoldersFirst)
    state, base, store = GlobalHydra.instance(), VersionBase.instance(), ConfigStore.instance()
    outer = state.hydra, base.version_base, store.repo, FoldersFirst.search
    job = JobRuntime().get("name")
    state.hydra, FoldersFirst.search = None, (folders, reader)
    # Hydra would check our files against the caller's schemas of the same names.
    store.repo = {name: store.repo[name] for name in ("hydra", "_dummy_empty_config_.yaml")}
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, base.version_base, store.repo, FoldersFirst.search = outer
        JobRuntime().set("name", job)


@contextmanager
def as_mistakes(kinds: tuple[type[Exception], ...] = UNREADABLE) -> Iterator[None]:
    """Raise errors of these kinds as a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise UserError(f"{reason(error)} {reason(error.__cause__ or '')}".strip()) from None


def reason(error: object) -> str:
    """An error's message in one line, without Hydra's search path."""
    text = " ".join(str(error).partition("Config search path")[0].split())
    plugin = re.search(r"not find 'hydra/(sweeper|launcher)/(optuna|submitit|joblib)", text)
    return text + (f". Install it: pip install hydra-{plugin[2]}-{plugin[1]}" if plugin else "")
