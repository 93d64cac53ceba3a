"""`tables.<name>.*`: one table's settings, on top of the defaults for all."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from recsys.config.instantiate import Builder, Built, unknown_key
from recsys.config.schema import require_width
from recsys.config.signatures import keys_of
from recsys.config.tree import TARGET, Tree, escape, interpolate, parsed
from recsys.embedding import TableOptions
from recsys.errors import SettingError, UserError, require, suggest
from recsys.growing.growth import Evict, Growth
from recsys.models.layers.tables import LINEAR_SUFFIX
from recsys.optim import Rule

SHARED_KEYS = ("optimizer", "init", "placement", "dtype", "sharding", "backend")
GROWTH_KEYS = ("capacity", "admit_after", "evict")


@dataclass(frozen=True)
class TableSettings(TableOptions):
    """One table's options, with its width and its growth."""

    dim: int | None = None
    """The table's width, in place of `embedding_dim`."""
    capacity: int | None = None
    """The rows of a growing table, row 0 among them. Unset: room for the log's ids, and more."""
    admit_after: int | None = None
    """How often an id must occur to get a row of a growing table. Unset: `data.min_count`."""
    evict: Evict | None = None
    """A full table drops its least recently used id (`lru`, the default), or its least often."""

    def __post_init__(self) -> None:
        require_width("dim", self.dim)
        given = {key: value for key in GROWTH_KEYS if (value := getattr(self, key)) is not None}
        Growth(**{"capacity": 2, **given})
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
        self._builder = builder
        self._built: dict[str, Built] = {}
        self._default = self._build({}, "")
        for pattern, values in entries:
            self._check_early(pattern, values)

    def __getitem__(self, name: str) -> TableSettings:
        return self._entry(name).value

    def require_widths(self, widths: Mapping[str, int]) -> None:
        """Refuse a `dim` that the model took for no table. Some tables have a fixed width."""
        for pattern, values in self._entries:
            names = [name for name in widths if self._matches(name, pattern)]
            if names and "dim" in values:
                taken = any(self[name].dim in (None, widths[name]) for name in names)
                problem = f"this model needs {names[0]} to be {widths[names[0]]} wide."
                require(taken, f"tables.{pattern}.dim", parsed(values["dim"]), problem)

    def growth_of(self, table: str) -> dict[str, Any]:
        """The `GROWTH_KEYS` that are set for a growing table, or for its first-order weights."""
        found: dict[str, Any] = {}
        for name, key in product((table, table + LINEAR_SUFFIX), GROWTH_KEYS):
            if (value := getattr(self[name], key)) is not None and name == table:
                found[key] = value
            elif value is not None and self._singles_out(name, key):
                problem = f"it has the rows of {table}, so set tables.{table}.{key} alone."
                require(
                    found.setdefault(key, value) == value, f"tables.{name}.{key}", value, problem
                )
        return found

    def require_matches(self, names: Collection[str], growing: Collection[str] = ()) -> None:
        """`names` are the model's tables. A `growing` one of the data needn't be among them."""
        grown = [name + suffix for name in growing for suffix in ("", LINEAR_SUFFIX)]
        for pattern, values in self._entries:
            keys = [key for key in GROWTH_KEYS if parsed(values.get(key)) is not None]
            known = [*names, *growing] if values.keys() <= set(GROWTH_KEYS) else names
            if not (matched := [name for name in known if self._matches(name, pattern)]):
                hint = suggest(pattern, dict.fromkeys(known), most=60)
                raise UserError(f"tables.{pattern} matches no table. {hint}")
            for key in keys if set(matched).isdisjoint(grown) else ():
                problem = "is for the ids of data.vocabulary=growing, and no such table matches."
                raise SettingError(f"tables.{pattern}.{key}", parsed(values[key]), problem)

    def stored(self, names: Collection[str], growing: Collection[str] = ()) -> Tree:
        """For each table, in full, the settings that differ from the defaults."""
        default = self._default.stored
        differences = {
            name: {
                key: value
                for key, value in self._entry(name).stored.items()
                if value != default[key] and key not in GROWTH_KEYS
            }
            for name in names
        }
        for name in growing:
            differences[name] = differences.get(name, {}) | self.growth_of(name)
        return {name: values for name, values in differences.items() if values}

    def _singles_out(self, linear: str, key: str) -> bool:
        """Whether an entry sets `key` for a first-order table, and not for its own table too."""
        table = linear.removesuffix(LINEAR_SUFFIX)
        return any(
            key in values and self._matches(linear, pattern) and not self._matches(table, pattern)
            for pattern, values in self._entries
        )

    def _matches(self, name: str, pattern: str) -> bool:
        return fnmatchcase(name, unicodedata.normalize("NFC", pattern))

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
