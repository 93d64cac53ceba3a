"""From settings and a look at the files to a schema."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, find_column
from recsys.data.cells.times import SECOND
from recsys.data.cells.values import spell_ids
from recsys.data.column_format import ColumnFormat
from recsys.data.declarations import MAX_WIDTH, Feature
from recsys.data.progress import Report
from recsys.data.readers.files import find_files, natural_order
from recsys.data.readers.libfm import LibfmReader
from recsys.data.schema import CATALOGS, Decision, Schema
from recsys.data.schema_inference.column_formats import settle_formats
from recsys.data.schema_inference.column_types import as_times, guess, guess_for_later, is_time
from recsys.data.schema_inference.counters import default_counters, earlier_counters
from recsys.data.schema_inference.declared import (
    Names,
    checked_history,
    declared_features,
    declared_labels,
    tables_of,
)
from recsys.data.schema_inference.evidence import labels_by_key, sampled_labels
from recsys.data.schema_inference.leaks import Leak, copies_of_labels, find_leaks
from recsys.data.schema_inference.lists import holds_lists, separator_of, usual_length
from recsys.data.schema_inference.sources import ROLES, SideInput, Sources
from recsys.data.schema_inference.survey import Survey, survey
from recsys.data.schema_inference.warnings import cell_warnings
from recsys.data.settings import TIME_SPLITS, DataSettings
from recsys.durations import seconds_of
from recsys.errors import SettingError, UserError, require

SurveyLog = Callable[[list[str]], Survey]
"""Looks at these columns in all of the log's rows."""


@dataclass(frozen=True)
class Resolved:
    """A schema, and what was noticed while settling it."""

    schema: Schema
    surveys: dict[str, Survey]
    """For each column that was looked at, the survey of its source."""
    warnings: list[str]
    leaks: list[Leak]


def resolve(
    sources: Sources,
    report: Report,
    earlier: Schema | None = None,
    look_at_all: bool = False,
    survey_log: SurveyLog | None = None,
) -> Resolved:
    """Settle what each column is, and how it is written.

    Columns that an `earlier` schema knows are read and named as they were then.
    """
    settings = sources.settings
    if settings.stream and (tables := find_files(str(settings.path), "path").delta_tables):
        problem = "rewrites its files, so a stream would train on rows twice. Leave data.stream out"
        raise SettingError("stream", True, f"the Delta table {tables[0]} {problem}")
    names = Names(earlier.names if earlier else {})
    labels = declared_labels(sources)
    given = {role: name for role in ROLES if (name := getattr(settings, role)) is not None}
    roles = {role: sources.column(role, name, joined=False) for role, name in given.items()}
    ignored, in_ignored = sources.ignored()
    targets = {str(label.column) for label in labels.values()}
    declared = declared_features(sources, roles, ignored, targets, names)
    person = roles.get("user")
    if "session" in roles:
        roles["user"] = roles.pop("session")
    fields = [field for spec in declared.values() for field in spec.how.fields]
    settled = {f.column for s in declared.values() if s.column for f in s.how.fields}
    settled |= {*ignored, *targets, roles.get("weight", "")}
    settled |= {roles["time"]} if settings.format else set()
    settled |= in_ignored - {it.column for it in (earlier.fields(False) if earlier else ())}
    unsettled = [name for name in sources.names if name not in settled and settings.infer]

    kept = earlier_counters(earlier, sources, roles) if earlier and settings.adds_counters else {}
    fields += [field for spec in kept.values() for field in spec.how.fields]
    wanted = {*unsettled, *(field.column for field in fields), *targets, *roles.values()}
    # The first rows of a log in time order don't show how its times are written.
    timed = "time" in roles or any(field.kind == "time" for field in fields)
    whole = look_at_all or (earlier is None and (bool(unsettled) or timed))
    wanted = set(sources.names) if look_at_all else wanted
    surveys, sides = _surveys(sources, wanted, whole, report, survey_log)
    log = surveys[min(targets)] if targets else None
    joined = [(side, it, _joined_rows(log, side, it)) for side, it in sides] if log else []
    if earlier is None:
        _require_single_ids(sources, roles, surveys)
        sampled = sampled_labels(labels.values(), log) if log else []
        outcomes = dict.fromkeys(sources.log.names, sampled)
        for side, looked, rows in joined:
            means = labels_by_key(sampled, rows, len(looked.positions))
            outcomes |= dict.fromkeys(side.columns, means)
        inferred = _infer(sources, unsettled, surveys, roles, outcomes)
        copies = (
            copies_of_labels(inferred.keys() - sources.joined.keys(), targets, log) if log else []
        )
        inferred |= dict.fromkeys(copies, Decision({}, "a copy of the label"))
    else:
        inferred = _as_earlier(sources, unsettled, earlier)
    builds = any(it.how.is_built for it in declared.values()) and {"user", "item"} <= set(roles)
    builds |= any(it.by for it in declared.values())
    if "time" not in roles and (settings.chosen_split in TIME_SPLITS or builds):
        roles["time"] = _only_time(settings, inferred, sources)
    if "user" in roles:
        roles.setdefault("group", person or roles["user"])

    then = earlier.features if earlier else {}
    features = {name: _fitting(name, it, surveys, then.get(name)) for name, it in declared.items()}
    for decision in inferred.values():
        for name, spec in decision.features.items():
            names.add(features, name, spec)
    features = names.linked(features)
    if settings.adds_counters and earlier is None:
        features |= default_counters(features, [person, *map(roles.get, CATALOGS)], log, sampled)
    features |= {name: it for name, it in kept.items() if name not in features}
    for name, spec in features.items():
        if spec.how.is_history:
            features[name] = checked_history(name, spec, features, roles, labels)
    context = [sources.column("context", it, joined=False) for it in settings.context]
    schema = Schema(
        features,
        tables_of(features, settings),
        labels,
        roles,
        sources.joined,
        sources.reading_of_later_files(),
        inferred,
        names=dict(names.kept),
        side_numbers=earlier.side_numbers if earlier else True,
        sequence=settings.sequence and names.of(settings.sequence),
        negatives=settings.negatives,
        negatives_kept=settings.negatives_kept,
        label_delay=round(seconds_of("label_delay", settings.label_delay) * SECOND),
        context=None if earlier and earlier.context is None else context,
        draws_live="time" in roles
        and not (settings.format or settings.chosen_split == "leave_one_out"),
        replays=settings.replays and {"time", *CATALOGS} <= roles.keys(),
        repeats=settings.repeats,
    )
    schema = replace(schema, formats=settle_formats(schema, surveys, earlier, settings.padding))
    warnings = [
        f"{path} has a column {name!r} that the first file lacks, so it is left out."
        for name, path in sources.log.all_names().items()
        if name not in sources.log.names and settings.infer
    ]
    for name in inferred:
        warnings += cell_warnings(
            name, surveys[name], schema.formats.get(name, ColumnFormat()).time
        )
    splits_by_hash = settings.chosen_split == "auto" and not settings.stream
    if splits_by_hash and "time" not in roles and (times := _time_columns(inferred, sources)):
        warnings.append(
            f"The split ignores time. If {times[0]!r} says when each row happened, set "
            f"data.time={times[0]}, or the model trains on rows later than those it is tested on."
        )
    time = "" if earlier or settings.stream else roles.get("time", "")
    if time and (schema.reads_the_past or schema.replays) and time in surveys[time].constant:
        warnings.append(
            f"Every row has the same {time!r}. Counters, histories and replay see only strictly "
            "earlier rows, so they see none. Give finer times, or number the rows."
        )
    named = {*roles.values(), *(field.column for field in fields)}
    leaks = _leaks(schema, log, joined, named) if log else []
    return Resolved(schema, surveys, warnings + [leak.warning() for leak in leaks], leaks)


def _leaks(
    schema: Schema, log: Survey, joined: list[tuple[SideInput, Survey, np.ndarray]], named: set[str]
) -> list[Leak]:
    """In the log's sample, and in its rows that a side table's sample has a row for."""
    found = find_leaks(schema, log.chunk, log.rows, named)
    for side, looked, rows in joined:
        if rows.max() >= 0:
            table = looked.chunk.table.drop_columns(side.side_key).take(rows[rows >= 0])
            for name in {it.column for it in schema.label_fields()}:
                table = table.append_column(name, log.sample[name].filter(rows >= 0))
            found += find_leaks(schema, replace(looked.chunk, table=table), log.rows, named)
    return found


def _joined_rows(log: Survey, side: SideInput, looked: Survey) -> np.ndarray:
    """For each sampled row of the log, the side table's sampled row with its key, or -1."""
    try:
        keys = spell_ids(looked.sample[side.side_key], looked.chunk.format_of(side.side_key))
        wanted = spell_ids(log.sample[side.key], log.chunk.format_of(side.key))
    except BadCells:
        return np.full(len(log.positions), -1)
    return pc.index_in(wanted, keys).fill_null(-1).to_numpy()


def _surveys(
    sources: Sources, wanted: set[str], whole: bool, report: Report, survey_log: SurveyLog | None
) -> tuple[dict[str, Survey], list[tuple[SideInput, Survey]]]:
    """By column, and for each side table that has a wanted one. Joins' keys are looked at too."""
    advance = partial(report, "looking at the columns")
    surveys: dict[str, Survey] = {}
    joined = [side for side in sources.sides if wanted.intersection(side.columns)]
    own = wanted | {side.key for side in joined}
    if columns := [name for name in sources.log.names if name in own]:
        if whole and survey_log:
            found = survey_log(columns)
        else:
            found = survey(sources.log, columns, sources.malformed(), whole, advance)
        surveys |= dict.fromkeys(columns, found)
    sides = []
    for side in joined:
        columns = [name for name in side.columns if name in wanted]
        found = survey(side.source, [side.side_key, *columns], sources.malformed(), whole, advance)
        surveys |= dict.fromkeys(columns, found)
        sides.append((side, found))
    return surveys, sides


def _require_single_ids(
    sources: Sources, roles: dict[str, str], surveys: dict[str, Survey]
) -> None:
    """Or each list would be one more user or item."""
    settings = sources.settings
    ids = [it.column or name for name, it in settings.features.items() if it.kind == "id"]
    for role in roles.keys() & {"user", "item"}:
        looked = surveys[column := roles[role]]
        problem = (
            f"its cells hold lists, and a row has one {role}. Give each {role} a row of its own "
            "(`explode` in pandas), or read lines of a user's items with data.format=sequences"
        )
        require(looked.stored.get(column) != "list", role, column, problem)
        if not (settings.format or find_column(column, [*settings.ids, *ids])):
            problem += f". If each cell is one id, set data.ids=[{column}]"
            require(not holds_lists(column, looked), role, column, problem)


def _infer(
    sources: Sources,
    columns: list[str],
    surveys: dict[str, Survey],
    roles: dict[str, str],
    outcomes: dict[str, list[np.ndarray]],
) -> dict[str, Decision]:
    """By name, so that the order of a file's columns doesn't change the model."""
    indexes = sources.log.index_columns.union(
        *(side.source.index_columns.intersection(side.columns) for side in sources.sides)
    )
    inferred = {}
    for name in sorted(columns, key=natural_order):
        if isinstance(sources.log.first, LibfmReader) and name in ("features", "values"):
            listed = {
                name: Feature("list", name, weights="values" if "values" in columns else None)
            }
            inferred[name] = Decision(listed if name == "features" else {}, "libFM")
        elif name == roles.get("time"):
            dated = is_time(name, surveys[name], orders_rows=True)
            counter = Decision({}, "only orders the rows")
            inferred[name] = as_times(name, surveys[name]) if dated else counter
        elif name in indexes:
            inferred[name] = Decision({}, "a row number")
        elif _may_vary_later(sources, name, surveys[name]):
            inferred[name] = guess_for_later(name, surveys[name])
        else:
            inferred[name] = guess(name, surveys[name], outcomes.get(name, ()))
    return inferred


def _may_vary_later(sources: Sources, name: str, looked: Survey) -> bool:
    """A side table is whole from the start, and a map or a struct never gives a feature."""
    first = sources.log.first
    inner = (sources.log.fields_of(name) or set()) - {name}
    is_plain = name not in sources.joined and name not in first.column_warnings
    is_blank = name in looked.constant or looked.sample[name].null_count == len(looked.positions)
    return sources.settings.stream and is_plain and is_blank and not inner


def _as_earlier(sources: Sources, columns: list[str], earlier: Schema) -> dict[str, Decision]:
    for name, decision in earlier.inferred.items():
        if decision.features and sources.settings.infer and not find_column(name, sources.names):
            raise UserError(f"{sources.log.path} has no column {name!r}, as the earlier run had.")
    inferred = {}
    for name in sorted(columns, key=natural_order):
        then = find_column(name, list(earlier.inferred))
        decision = earlier.inferred[then] if then else Decision({}, "not in the earlier run")
        specs = {key: replace(spec, column=name) for key, spec in decision.features.items()}
        inferred[name] = replace(decision, features=specs)
    return inferred


def _time_columns(inferred: dict[str, Decision], sources: Sources) -> list[str]:
    return [n for n, it in inferred.items() if it.reason == "times" and n not in sources.joined]


def _only_time(settings: DataSettings, inferred: dict[str, Decision], sources: Sources) -> str:
    times = _time_columns(inferred, sources)
    need = "data.session" if settings.session else "a history or counter"
    need = f"data.split={settings.split}" if settings.split in TIME_SPLITS else need
    problem = f"{need} needs the column that orders the rows, from: "
    require(len(times) == 1, "time", None, problem + ", ".join(times or sources.log.names[:50]))
    return times[0]


def _fitting(
    name: str, spec: Feature, surveys: dict[str, Survey], earlier: Feature | None
) -> Feature:
    """A declared feature, with what only the cells can say."""
    if (column := spec.column) is None:
        return spec
    looked = surveys[column]
    is_stored = looked.stored.get(column) == "list"
    if is_stored and spec.kind == "id":
        return replace(spec, kind="list")
    if "separator" in spec.how.keys and spec.separator is None and not is_stored:
        known = earlier.separator if earlier else None
        spec = replace(spec, separator=known or separator_of(column, looked, sure=True))
    if "width" in spec.how.keys and spec.width is None:
        separator = "|" if is_stored else spec.separator or "|"
        width = (earlier and earlier.width) or usual_length(column, looked, separator)
        problem = f"the rows that were looked at have no vector in column {column!r}. Set it"
        require(width is not None, f"features.{name}.width", width, problem)
        problem = f"column {column!r} has more numbers than the limit of {MAX_WIDTH:,}"
        require((width or 0) <= MAX_WIDTH, f"features.{name}.width", width, problem)
        spec = replace(spec, width=width)
    return spec
