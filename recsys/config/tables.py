"""`tables.<name>.*`: one table's settings, on top of the defaults for all."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from recsys.config.building import Builder, Built, unknown_key
from recsys.config.schema import require_width
from recsys.config.signatures import keys_of
from recsys.config.tree import TARGET, Tree, escape, interpolate, parsed
from recsys.embedding import TableOptions
from recsys.errors import SettingError, UserError, require, suggest
from recsys.models.layers.tables import LINEAR_SUFFIX
from recsys.optim import Rule

SHARED_KEYS = ("optimizer", "init", "placement", "dtype", "sharding", "backend")


@dataclass(frozen=True)
class TableSettings(TableOptions):
    dim: int | None = None
    """The table's width, in place of `embedding_dim`."""

    def __post_init__(self) -> None:
        require_width("dim", self.dim)
        rule = type(self.optimizer)
        problem = "must implement update(self, w, g, state, lr, step)."
        require(rule.update is not Rule.update, f"optimizer.{TARGET}", rule.__name__, problem)
        super().__post_init__()

    def options(self) -> TableOptions:
        return TableOptions(**{name: getattr(self, name) for name in keys_of(TableOptions)})


class Tables:
    """Entries of (name or glob, settings), in the order they were given."""

    def __init__(self, entries: Sequence[tuple[str, Tree]], root: Tree, builder: Builder) -> None:
        self._entries = sorted(entries, key=lambda entry: not _is_glob(entry[0]))
        # It has been filled in once, and must come through a second time unchanged.
        self._root = escape(root)
        self._former: dict[str, str] = {}
        self._builder = builder
        self._built: dict[str, Built] = {}
        self._default = self._build({}, "")
        for pattern, values in entries:
            self._check_early(pattern, values)

    def __getitem__(self, name: str) -> TableSettings:
        return self._entry(name).value

    def accept(self, former_names: Mapping[str, str]) -> None:
        """Let entries match each of these tables by its other name too."""
        linear = {new + LINEAR_SUFFIX: old + LINEAR_SUFFIX for new, old in former_names.items()}
        self._former = {**linear, **former_names}
        self._built.clear()

    def require_widths(self, widths: Mapping[str, int]) -> None:
        """Refuse a `dim` that the model took for no table. Some tables have a fixed width."""
        for pattern, values in self._entries:
            names = [name for name in widths if self._matches(name, pattern)]
            if names and "dim" in values:
                taken = any(self[name].dim in (None, widths[name]) for name in names)
                problem = f"this model needs {names[0]} to be {widths[names[0]]} wide."
                require(taken, f"tables.{pattern}.dim", parsed(values["dim"]), problem)

    def require_matches(self, names: Collection[str]) -> None:
        for pattern, _ in self._entries:
            if not any(self._matches(name, pattern) for name in names):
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

    def _matches(self, name: str, pattern: str) -> bool:
        pattern = unicodedata.normalize("NFC", pattern)
        return fnmatchcase(name, pattern) or fnmatchcase(self._former.get(name, name), pattern)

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
            matches = [values for pattern, values in self._entries if self._matches(name, pattern)]
            self._built[name] = self._build(matches, f"tables.{name}") if matches else self._default
        return self._built[name]

    def _build(self, layers: Collection[Tree], key: str) -> Built:
        tree = {name: self._root[name] for name in SHARED_KEYS if name in self._root}
        for layer in layers:
            tree = self._builder.library.overlay(tree, layer, f"{key}.")
        return self._builder.build(TableSettings, interpolate(tree, self._root, key), key)


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
