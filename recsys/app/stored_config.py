"""Reading a run's `config.yaml`, which may come from anywhere.

It imports nothing from outside the package and fills in no `${...}`.
"""

from pathlib import Path
from typing import Any

import yaml

from recsys.config.instantiate import Builder
from recsys.config.library import Library
from recsys.config.schema import Settings
from recsys.config.signatures import NO_DEFAULT, keys_of
from recsys.config.stored import FORMAT
from recsys.config.tree import escape, find, unescape
from recsys.data.frames import kept_frame
from recsys.embedding import Placement
from recsys.errors import UserError


class StoredConfig:
    """A run's `config.yaml`, from which only our own classes are ever built."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._builder = Builder(Library(), trust_code=False)
        try:
            self._tree = yaml.safe_load(path.read_text(encoding="utf-8"))
            if not isinstance(self._tree, dict) or "format" not in self._tree:
                raise UserError("it is not the config of a run.")
            self._tree = FORMAT.current(self._tree, path)
            if not isinstance(self._tree.get("tables"), dict):
                raise UserError("it has no `tables`.")
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        data = find(self._tree, ("data", "path"))
        if isinstance(data, str) and (own := kept_frame(data, path.parent)):
            self._tree["data"]["path"] = escape(str(own))

    def setting(self, key: str) -> Any:
        spec = keys_of(Settings)[key]
        if key not in self._tree and spec.default is not NO_DEFAULT:
            return spec.default
        return self._build(spec.hint, self._tree.get(key), key)

    def refit(self) -> bool | None:
        refit = (self._tree.get("trainer") or {}).get("refit")
        return self._build(bool | None, refit, "trainer.refit")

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
