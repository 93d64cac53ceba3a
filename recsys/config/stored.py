"""A run's `config.yaml`: its text, and reading one that may come from anywhere.

Reading it imports nothing from outside the package and fills in no `${...}`.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from recsys.config.building import Builder
from recsys.config.library import Library
from recsys.config.schema import Settings
from recsys.config.signatures import NO_DEFAULT, keys_of
from recsys.config.tree import Tree, escape, unescape
from recsys.embedding import Placement
from recsys.errors import UserError
from recsys.storage import Format

FORMAT = Format(1)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Loaders disagree on what else is a number, and only double quotes hold any character.
        plain = re.fullmatch(r"([^\W\d]|/)[\w./-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(tree: Tree) -> str:
    """Text in which every name and value stays text, for `compose` and for `StoredConfig`."""
    return yaml.dump(escape(tree), Dumper=_Dumper, allow_unicode=True, sort_keys=False)


class StoredConfig:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._builder = Builder(Library(), trust_code=False)
        try:
            self._tree = yaml.safe_load(path.read_text(encoding="utf-8"))
            if not isinstance(self._tree, dict) or "format" not in self._tree:
                raise UserError("it is not the config of a run.")
            FORMAT.require_readable(self._tree["format"], "it")
            if not isinstance(self._tree.get("tables"), dict):
                raise UserError("it has no `tables`.")
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None

    def setting(self, key: str) -> Any:
        spec = keys_of(Settings)[key]
        if key not in self._tree and spec.default is not NO_DEFAULT:
            return spec.default  # The run is older than the key.
        return self._build(spec.hint, self._tree.get(key), key)

    def placement(self, table: str) -> Placement:
        """Where a table's weights lay, without what concerned its optimizer's state."""
        values = self._tree | self._tree["tables"].get(table, {})
        kept = {**(values.get("placement") or {}), "states": {}}
        return self._build(Placement, kept, f"tables.{table}.placement").of_weights_alone()

    def _build(self, hint: Any, value: Any, key: str) -> Any:
        try:
            return self._builder.build(hint, unescape(value), key).value
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from None
