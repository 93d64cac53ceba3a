"""A finished run's `config.yaml`, which may come from anywhere.

Reading it imports nothing from outside the package and fills in no `${...}`.
"""

from pathlib import Path
from typing import Any

import yaml

from recsys.config.building import Builder
from recsys.config.library import Library
from recsys.config.schema import GROUP_OF, Settings
from recsys.config.signatures import is_ours, keys_of
from recsys.config.tree import TARGET
from recsys.embedding import TableOptions
from recsys.errors import UserError, require

FORMAT = 1


def require_known_format(version: object) -> None:
    problem = f"this release reads configs of format {FORMAT}. Upgrade recsys to read this one."
    require(version == FORMAT, "format", version, problem)


class StoredConfig:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._builder = Builder(Library(), GROUP_OF, trust_code=False)
        try:
            self._tree = yaml.safe_load(path.read_text(encoding="utf-8"))
            if not isinstance(self._tree, dict) or "format" not in self._tree:
                raise UserError("it is not the config of a run.")
            require_known_format(self._tree["format"])
            if not isinstance(self._tree.get("tables"), dict):
                raise UserError("it has no `tables`.")
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None

    def setting(self, key: str) -> Any:
        return self._build(keys_of(Settings)[key].hint, self._tree.get(key), key)

    def scoring_options(self, table: str) -> TableOptions:
        """A table's rule, precision and placement. A user's own rule leaves the table frozen."""
        values = self._tree | self._tree.get("tables", {}).get(table, {})
        kept = {key: values.get(key) for key in ("optimizer", "placement", "dtype")}
        if not is_ours((kept["optimizer"] or {}).get(TARGET)):
            # Only that rule knows the states that these name.
            kept = {key: (kept[key] or {}) | {"states": {}} for key in ("placement", "dtype")}
            kept["frozen"] = True
        return self._build(TableOptions, kept, f"tables.{table}")

    def _build(self, hint: Any, value: Any, key: str) -> Any:
        try:
            return self._builder.build(hint, value, key).value
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from None
