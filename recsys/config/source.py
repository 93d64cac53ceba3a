"""Two Hydra plugins, by which a user's folders come first and any file can be an option."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, unquote

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from recsys.storage import place_of

SLASH = quote("/", safe="")
"""A file is the option whose name is its absolute path, with this for each slash."""


class YamlFolder(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        self.provider, self.path = provider, path.removeprefix("recsys://")

    @staticmethod
    def scheme() -> str:
        return "recsys"

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        stream = io.StringIO(text := file.read_text("utf-8"))
        stream.name = str(file)  # For YAML's messages.
        if not isinstance(node := OmegaConf.load(stream), DictConfig):
            raise ValueError(f"{file.name} must hold `key: value` lines, not a list.")
        header = self._get_header_dict("" if SLASH in config_path else text)
        if config_path.startswith("experiment/"):
            header["package"] = "_global_"  # A recipe need not say so itself.
        return ConfigResult(self.provider, self.full_path(), node, header)

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: list[str] = []
        for path in Path(self.path, config_path).iterdir():
            self._list_add_result(names, str(path), path.name, results_filter)
        return sorted(set(names))

    def _file(self, name: str) -> Path:
        if SLASH in name:
            return place_of(unquote(name.rpartition("/")[2]))
        return Path(self.path, name.removesuffix(".yaml") + ".yaml")


class FoldersFirst(SearchPathPlugin):
    folders: ClassVar[Sequence[Path]] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in reversed(self.folders):
            search_path.prepend("recsys", f"recsys://{folder}")


@contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """Hydra may be started within, also by a caller that is a Hydra application itself."""
    Plugins.instance().register(YamlFolder)
    Plugins.instance().register(FoldersFirst)
    state, base, job = GlobalHydra.instance(), VersionBase.instance(), JobRuntime()
    outer = state.hydra, base.version_base, job.get("name"), FoldersFirst.folders
    state.hydra, FoldersFirst.folders = None, folders
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, base.version_base, name, FoldersFirst.folders = outer
        job.set("name", name)
