"""From settings and a look at the files to a schema."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from recsys.data.cells.chunk import find_column
from recsys.data.infer.guess import doubts, guess, separator_of
from recsys.data.infer.leaks import leak_warnings
from recsys.data.infer.sources import ROLES, Sources
from recsys.data.infer.survey import Survey, survey
from recsys.data.progress import Report
from recsys.data.read.files import natural_order
from recsys.data.read.structured import LibfmReader
from recsys.data.schema import (
    BAG_KINDS,
    Decision,
    Schema,
    TableSpec,
    fields_of,
    id_feature_of,
    is_built,
    public_name,
    table_of,
)
from recsys.data.settings import TABLE_KEYS, TIME_SPLITS, DataSettings, Feature, Label
from recsys.errors import SettingError, UserError, require, require_one_of

DEFAULT_HISTORY = 50


@dataclass(frozen=True)
class Resolved:
    schema: Schema
    surveys: dict[str, Survey]
    """For each column that was looked at, the survey of its source."""
    warnings: list[str]


def resolve(
    sources: Sources, report: Report, earlier: Schema | None = None, look_at_all: bool = False
) -> Resolved:
    """Columns that an `earlier` schema inferred are read as they were then."""
    settings = sources.settings
    labels = _labels(sources)
    given = {role: name for role in ROLES if (name := getattr(settings, role)) is not None}
    roles = {role: sources.column(role, name, joined=False) for role, name in given.items()}
    ignored = {sources.column("ignore", name) for name in settings.ignore}
    targets = {str(label.column) for label in labels.values()}
    declared = _declared(sources, roles, ignored, targets)
    read = {field.column for spec in declared.values() for field in fields_of(spec)}
    settled = {f.column for s in declared.values() if s.kind != "cross" for f in fields_of(s)}
    settled |= {*ignored, *targets, roles.get("weight", "")}
    unsettled = [name for name in sources.names if name not in settled and settings.infer]

    wanted = sources.names if look_at_all else [*unsettled, *read, *targets]
    whole = look_at_all or (earlier is None and bool(unsettled))
    surveys = _surveys(sources, set(wanted), whole, report)
    inferred = _infer(sources, unsettled, surveys, roles, earlier)
    builds = any(map(is_built, declared.values())) and {"user", "item"} <= set(roles)
    if "time" not in roles and (settings.split in TIME_SPLITS or builds):
        roles["time"] = _only_time(settings, inferred, sources)
    if "user" in roles:
        roles.setdefault("group", roles["user"])

    features = {name: _fitting(spec, surveys) for name, spec in declared.items()}
    for decision in inferred.values():
        for name, spec in decision.features.items():
            _add(features, name, spec)
    for name, spec in features.items():
        if spec.kind == "history":
            features[name] = _history(name, spec, features, roles, labels)
    tables = _tables(features, settings)
    schema = Schema(
        features, tables, labels, roles, sources.joined, sources.reading_of_later_files(), inferred
    )
    warnings = [
        f"{path} has a column {name!r} that the first file lacks, so it is left out."
        for name, path in sources.log.all_names().items()
        if name not in sources.log.names and settings.infer
    ]
    for name in inferred:
        warnings += doubts(name, surveys[name])
    if targets:
        warnings += leak_warnings(schema, surveys[min(targets)])
    return Resolved(schema, surveys, warnings)


def _labels(sources: Sources) -> dict[str, Label]:
    settings = sources.settings
    tasks = settings.tasks()
    if not tasks and isinstance(sources.log.first, LibfmReader):
        tasks = {"label": Label()}
    labels = {}
    for name, label in tasks.items():
        key = f"labels.{name}.column" if settings.labels else "label"
        labels[name] = replace(label, column=sources.column(key, label.column or name, False))
    return labels


def _declared(
    sources: Sources, roles: dict[str, str], ignored: set[str], targets: set[str]
) -> dict[str, Feature]:
    settings = sources.settings
    features: dict[str, Feature] = {}

    def declare(key: str, name: str, spec: Feature) -> None:
        for field in fields_of(spec):
            require(field.column not in targets, key, field.column, "is the label's column")
            require(field.column not in ignored, key, field.column, "is in data.ignore too")
        _add(features, name, spec)

    for name in settings.ids:
        require(name not in settings.numbers, "ids", name, "is in data.numbers too")
        declare("ids", name, Feature("id", sources.column("ids", name)))
    for name in settings.numbers:
        declare("numbers", name, Feature("number", sources.column("numbers", name)))
    for name, spec in settings.features.items():
        key = f"features.{name}"
        built = spec.kind == "history" and not spec.column and not find_column(name, sources.names)
        if spec.kind == "cross":
            columns = tuple(sources.column(f"{key}.columns", column) for column in spec.columns)
            spec = replace(spec, columns=columns)
        elif not built:
            spec = replace(spec, column=sources.column(f"{key}.column", spec.column or name))
        if spec.weights is not None:
            spec = replace(spec, weights=sources.column(f"{key}.weights", spec.weights))
            together = sources.joined.get(str(spec.weights)) == sources.joined.get(str(spec.column))
            require(together, f"{key}.weights", spec.weights, "must be in the same file as its ids")
        declare(key, name, spec)
    of_roles: dict[str, Feature] = {}
    for role in ("user", "item"):
        column = roles.get(role)
        if column and column not in ignored and not id_feature_of(column, features | of_roles):
            require(column not in targets, role, column, "is the label's column")
            problem = "another feature has this name; rename that one"
            require(public_name(getattr(settings, role)) not in features, role, column, problem)
            _add(of_roles, getattr(settings, role), Feature("id", column))
    return of_roles | features


def _add(features: dict[str, Feature], name: str, spec: Feature) -> None:
    if other := features.get(public_name(name)):
        raise UserError(
            f"The features of {other.column or other.columns!r} and {spec.column or name!r} would "
            f"both be called {public_name(name)!r}. Name one in full, as in "
            f"data.features={{new_name: {{kind: {spec.kind}, column: {spec.column or name}}}}}."
        )
    features[public_name(name)] = spec


def _surveys(sources: Sources, wanted: set[str], whole: bool, report: Report) -> dict[str, Survey]:
    surveys: dict[str, Survey] = {}
    looked = [(sources.log, sources.log.names), *((s.source, s.columns) for s in sources.sides)]
    for source, names in looked:
        if columns := [name for name in names if name in wanted]:
            advance = partial(report, "looking at the columns")
            surveys |= dict.fromkeys(
                columns, survey(source, columns, sources.malformed(), whole, advance)
            )
    return surveys


def _infer(
    sources: Sources,
    columns: list[str],
    surveys: dict[str, Survey],
    roles: dict[str, str],
    earlier: Schema | None,
) -> dict[str, Decision]:
    """By name, so that the order of a file's columns doesn't change the model."""
    if earlier is not None:
        for name, decision in earlier.inferred.items():
            if (
                decision.features
                and sources.settings.infer
                and not find_column(name, sources.names)
            ):
                raise UserError(
                    f"{sources.log.path} has no column {name!r}, as the earlier run had."
                )
    inferred = {}
    for name in sorted(columns, key=natural_order):
        if earlier is not None:
            then = find_column(name, list(earlier.inferred))
            decision = earlier.inferred[then] if then else Decision({}, "not in the earlier run")
            specs = {key: replace(spec, column=name) for key, spec in decision.features.items()}
            inferred[name] = replace(decision, features=specs)
        elif isinstance(sources.log.first, LibfmReader) and name in ("features", "values"):
            listed = {
                name: Feature("list", name, weights="values" if "values" in columns else None)
            }
            inferred[name] = Decision(listed if name == "features" else {}, "libFM")
        elif name == roles.get("time"):
            found = guess(name, surveys[name])
            counted = any(spec.kind not in ("hour", "weekday") for spec in found.features.values())
            inferred[name] = Decision({}, "only orders the rows") if counted else found
        else:
            inferred[name] = guess(name, surveys[name])
    return inferred


def _only_time(settings: DataSettings, inferred: dict[str, Decision], sources: Sources) -> str:
    times = [
        n for n, found in inferred.items() if found.reason == "times" and n not in sources.joined
    ]
    need = f"data.split={settings.split}" if settings.split in TIME_SPLITS else "a built history"
    problem = f"{need} needs the column that orders the rows, from: "
    require(len(times) == 1, "time", None, problem + ", ".join(times or sources.log.names[:50]))
    return times[0]


def _fitting(spec: Feature, surveys: dict[str, Survey]) -> Feature:
    """A declared feature, with what only the cells can say."""
    if spec.column is None:
        return spec
    looked = surveys[spec.column]
    if spec.column in looked.listed:
        return replace(spec, kind="list") if spec.kind == "id" else spec
    cells = looked.sample[spec.column].drop_null()
    if spec.kind in BAG_KINDS and spec.separator is None and len(cells):
        return replace(spec, separator=separator_of(cells, sure=True))
    return spec


def _tables(features: dict[str, Feature], settings: DataSettings) -> dict[str, TableSpec]:
    sharing: dict[str, dict[str, Feature]] = {}
    for name, spec in features.items():
        if spec.kind != "number":
            sharing.setdefault(table_of(name, features), {})[name] = spec
    return {table: _table(table, specs, settings) for table, specs in sharing.items()}


def _table(table: str, specs: dict[str, Feature], settings: DataSettings) -> TableSpec:
    for spec in specs.values():
        if spec.kind in ("buckets", "hour", "weekday"):
            if len(specs) > 1:
                raise UserError(f"Only ids can share a table, but {', '.join(specs)} do.")
            return TableSpec(spec.kind, "sum")
    options: dict[str, Any] = {}
    for key in TABLE_KEYS:
        for name, spec in specs.items():
            if (value := getattr(spec, key)) is not None and options.setdefault(
                key, value
            ) != value:
                problem = f"another feature of table {table!r} has {key}={options[key]}"
                raise SettingError(f"features.{name}.{key}", value, problem)
    bags = [spec for spec in specs.values() if spec.kind in BAG_KINDS]
    options.setdefault("pooling", "mean" if bags and not any(b.weights for b in bags) else "sum")
    if "hash_rows" not in options:
        defaults = {"min_count": settings.min_count, "max_ids": settings.max_ids}
        options = defaults | options
        return TableSpec("vocabulary", **options)
    if {"min_count", "max_ids"} & set(options):
        raise UserError(f"Table {table!r} is hashed, so it has no min_count or max_ids.")
    return TableSpec("hash", **options)


def _history(
    name: str,
    spec: Feature,
    features: dict[str, Feature],
    roles: dict[str, str],
    labels: dict[str, Label],
) -> Feature:
    key = f"features.{name}"
    item = id_feature_of(roles.get("item"), features)
    of = public_name(spec.of) if spec.of else item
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
