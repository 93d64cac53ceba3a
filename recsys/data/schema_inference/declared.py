"""The labels, features and tables that settings ask for, checked against the files' columns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from recsys.data.cells.chunk import find_column
from recsys.data.declarations import TABLE_KEYS, Feature, Label
from recsys.data.kinds.base import BagKind, BinnedKind, DenseKind
from recsys.data.readers.libfm import LibfmReader
from recsys.data.schema import TableSpec, id_feature_of, public_name, table_of
from recsys.data.schema_inference.sources import Sources
from recsys.data.settings import MIN_COUNT, DataSettings
from recsys.errors import SettingError, UserError, require, require_one_of

DEFAULT_HISTORY = 50
_TYPE = re.compile(r"(?<=.):(token|float)(_seq)?(?=(_hour|_weekday|_bucket)?$)")


@dataclass(frozen=True)
class Names:
    """Names features and tables after the names that a user or a file's header gives."""

    kept: Mapping[str, str]
    """See `Schema.names`."""

    def of(self, given: str) -> str:
        """The name without a header's type, which a guessed name may hold before its suffix."""
        return self.kept.get(given) or public_name(_TYPE.sub("", given))

    def add(self, features: dict[str, Feature], given: str, spec: Feature) -> None:
        name = self.of(given)
        if name in features:
            name = public_name(given)
        if other := features.get(name):
            column = spec.column or given
            raise UserError(
                f"The features of {other.column or other.columns!r} and {column!r} "
                f"would both be called {name!r}. Name one in full, as in "
                f"data.features={{new_name: {{kind: {spec.kind}, column: {column}}}}}."
            )
        features[name] = spec

    def linked(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """The features, with each `of` and `table` in its one spelling."""
        return {
            name: replace(it, of=it.of and self.of(it.of), table=it.table and self.of(it.table))
            for name, it in features.items()
        }


def declared_labels(sources: Sources) -> dict[str, Label]:
    """The tasks that the settings name, with their columns as the files spell them."""
    settings = sources.settings
    tasks = settings.tasks()
    if not tasks and isinstance(sources.log.first, LibfmReader):
        tasks = {"label": Label()}
    labels = {}
    for name, label in tasks.items():
        key = f"labels.{name}.column" if settings.labels else "label"
        labels[name] = replace(label, column=sources.column(key, label.column or name, False))
    return labels


def declared_features(
    sources: Sources, roles: dict[str, str], ignored: set[str], targets: set[str], names: Names
) -> dict[str, Feature]:
    """The features that the settings name, checked against the files' columns."""
    settings = sources.settings
    features: dict[str, Feature] = {}

    def declare(key: str, name: str, spec: Feature) -> None:
        for field in spec.how.fields:
            require(field.column not in targets, key, field.column, "is the label's column")
            require(field.column not in ignored, key, field.column, "is in data.ignore too")
        names.add(features, name, spec)

    for name in settings.ids:
        require(name not in settings.numbers, "ids", name, "is in data.numbers too")
        declare("ids", name, Feature("id", sources.column("ids", name)))
    for name in settings.numbers:
        declare("numbers", name, Feature("number", sources.column("numbers", name)))
    for name, spec in _with_sequence(sources, roles).items():
        key = f"features.{name}"
        built = spec.how.is_built and not find_column(name, sources.names)
        if spec.columns:
            columns = tuple(sources.column(f"{key}.columns", column) for column in spec.columns)
            spec = replace(spec, columns=columns)
        elif spec.by:
            spec = replace(spec, by=tuple(sources.column(f"{key}.by", it) for it in spec.by))
        elif not built:
            spec = replace(spec, column=sources.column(f"{key}.column", spec.column or name))
        if spec.weights is not None:
            spec = replace(spec, weights=sources.column(f"{key}.weights", spec.weights))
            together = sources.joined.get(str(spec.weights)) == sources.joined.get(str(spec.column))
            require(together, f"{key}.weights", spec.weights, "must be in the same file as its ids")
        declare(key, name, spec)
    of_roles: dict[str, Feature] = {}
    for role in ("user", "session", "item"):
        column = roles.get(role)
        if column and column not in ignored and not id_feature_of(column, features | of_roles):
            require(column not in targets, role, column, "is the label's column")
            problem = "another feature has this name; rename that one"
            require(names.of(getattr(settings, role)) not in features, role, column, problem)
            names.add(of_roles, getattr(settings, role), Feature("id", column))
    return of_roles | features


def _with_sequence(sources: Sources, roles: dict[str, str]) -> dict[str, Feature]:
    features, name = sources.settings.features, sources.settings.sequence
    if name is None:
        return features
    problem = "a sequence is built from the log, which needs data.user, data.item and data.time"
    problem += ". data.session can take the user's place"
    require("item" in roles and bool(sources.settings.owner), "sequence", name, problem)
    spec = features.get(name, Feature("history"))
    is_free = spec.how.is_built and not find_column(name, sources.names)
    problem = "is a column or another feature, but a sequence is built from the log. Name it anew"
    require(is_free, "sequence", name, problem)
    return features | {name: spec}


def tables_of(features: dict[str, Feature], settings: DataSettings) -> dict[str, TableSpec]:
    """The embedding tables that these features look up."""
    sharing: dict[str, dict[str, Feature]] = {}
    for name, spec in features.items():
        if not isinstance(spec.how, DenseKind):
            sharing.setdefault(table_of(name, features), {})[name] = spec
    counted = {spec.by[0] for spec in features.values() if len(spec.by) == 1}
    return {table: _table(table, specs, settings, counted) for table, specs in sharing.items()}


def _table(
    table: str, specs: dict[str, Feature], settings: DataSettings, counted: set[str]
) -> TableSpec:
    for spec in specs.values():
        if isinstance(spec.how, BinnedKind):
            if len(specs) > 1:
                raise UserError(f"Only ids can share a table, but {', '.join(specs)} do.")
            return TableSpec(spec.kind, "sum")
    options: dict[str, Any] = {}
    for key in TABLE_KEYS:
        for name, spec in specs.items():
            value = getattr(spec, key)
            if value is not None and options.setdefault(key, value) != value:
                problem = f"another feature of table {table!r} has {key}={options[key]}"
                raise SettingError(f"features.{name}.{key}", value, problem)
    bags = [spec for spec in specs.values() if isinstance(spec.how, BagKind)]
    options.setdefault("pooling", "mean" if bags and not any(b.weights for b in bags) else "sum")
    if "hash_rows" not in options:
        grows = settings.stream or settings.vocabulary == "growing"
        # Beside a count of 0, a row of its own would tell that an id is going to come again.
        keeps_all = not grows and any(spec.column in counted for spec in specs.values())
        fewest = settings.min_count or (1 if keeps_all else MIN_COUNT)
        options = {"min_count": fewest, "max_ids": settings.max_ids} | options
        return TableSpec("growing" if grows else "vocabulary", **options)
    if {"min_count", "max_ids"} & set(options):
        raise UserError(f"Table {table!r} is hashed, so it has no min_count or max_ids.")
    return TableSpec("hash", **options)


def checked_history(
    name: str,
    spec: Feature,
    features: dict[str, Feature],
    roles: dict[str, str],
    labels: dict[str, Label],
) -> Feature:
    """A history feature with its defaults filled in, if the log can give it."""
    key = f"features.{name}"
    item = id_feature_of(roles.get("item"), features)
    of = spec.of or item
    if spec.column is None:
        problem = f"no column is called {name!r}, and building it needs data.user and data.item"
        require("user" in roles and item is not None, f"{key}.kind", spec.kind, problem)
        require(of == item, f"{key}.of", of, f"a built history is one of {item!r}, the item")
        require(spec.separator is None, f"{key}.separator", spec.separator, "needs a column")
    require(of is not None, f"{key}.of", of, "name the id feature that this is a history of")
    require_one_of(f"{key}.of", of, [other for other, s in features.items() if s.kind == "id"])
    if spec.positives_only:
        binary = bool(labels) and next(iter(labels.values())).kind == "binary"
        problem = "needs a built history and a binary label"
        require(binary and spec.column is None, f"{key}.positives_only", True, problem)
    return replace(spec, of=of, max_length=spec.max_length or DEFAULT_HISTORY)
