"""`tables.<name>.*`: one table's settings, on top of the defaults for all."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from recsys.config.building import Builder, Built, unknown_key
from recsys.config.signatures import keys_of
from recsys.config.tree import Tree, interpolate, parsed
from recsys.embedding import TableOptions
from recsys.errors import SettingError, UserError, require, suggest

SHARED_KEYS = ("optimizer", "init", "placement", "dtype", "sharding", "backend")


@dataclass(frozen=True)
class TableSettings(TableOptions):
    dim: int | None = None
    """The table's width, in place of `embedding_dim`."""

    def __post_init__(self) -> None:
        require(self.dim is None or self.dim >= 1, "dim", self.dim, "must be at least 1.")
        super().__post_init__()

    def options(self) -> TableOptions:
        return TableOptions(**{name: getattr(self, name) for name in keys_of(TableOptions)})


class Tables:
    """Entries of (name or glob, settings), in the order they were given."""

    def __init__(self, entries: Sequence[tuple[str, Tree]], root: Tree, builder: Builder) -> None:
        self._entries = sorted(entries, key=lambda entry: not _is_glob(entry[0]))
        self._root = root
        self._builder = builder
        self._built: dict[str, Built] = {}
        self._default = self._build({}, "")
        for pattern, values in entries:
            self._check_early(pattern, values)

    def __getitem__(self, name: str) -> TableSettings:
        return self._entry(name).value

    def exact_dim(self, name: str) -> int | None:
        """The width asked of this table by name. A glob passes over tables of a fixed width."""
        named = any(pattern == name and "dim" in values for pattern, values in self._entries)
        return self[name].dim if named else None

    def require_matches(self, names: Collection[str]) -> None:
        for pattern, _ in self._entries:
            if not any(fnmatchcase(name, pattern) for name in names):
                hint = suggest(pattern, names, most=60)
                raise UserError(f"tables.{pattern} matches no table. {hint}")

    def stored(self, names: Collection[str]) -> Tree:
        """For each table, in full, the settings that differ from the defaults."""
        default = self._default.stored
        differences = {
            name: {k: v for k, v in self._entry(name).stored.items() if v != default[k]}
            for name in names
        }
        return {name: values for name, values in differences.items() if values}

    def _check_early(self, pattern: str, values: Tree) -> None:
        """Catch what can be caught before the data tells which tables there are."""
        keys = list(keys_of(TableSettings))
        if not isinstance(values, dict):
            problem = f"needs one of a table's keys: {', '.join(keys)}."
            raise SettingError(f"tables.{pattern}", parsed(values), problem)
        for name in values.keys() - keys:
            raise unknown_key(f"tables.{pattern}.{name}", name, keys)
        self._builder.library.overlay({}, values, f"tables.{pattern}.")

    def _entry(self, name: str) -> Built:
        if name not in self._built:
            matches = [values for pattern, values in self._entries if fnmatchcase(name, pattern)]
            self._built[name] = self._build(matches, f"tables.{name}") if matches else self._default
        return self._built[name]

    def _build(self, layers: Collection[Tree], key: str) -> Built:
        tree = {name: self._root[name] for name in SHARED_KEYS if name in self._root}
        for layer in layers:
            tree = self._builder.library.overlay(tree, layer, f"{key}.")
        return self._builder.build(TableSettings, interpolate(tree, self._root, key), key)


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
