"""What `recsys inspect` prints, and the data config that it writes."""

import json
import re
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import islice
from typing import Any

import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, fold, shorten
from recsys.data.cells.labels import NEGATIVE, POSITIVE, label_words
from recsys.data.declarations import changed_fields
from recsys.data.encoder.parsing import Parser
from recsys.data.kinds.base import kind_classes
from recsys.data.progress import printable, reporting
from recsys.data.schema import Schema
from recsys.data.schema_inference.describe import aligned, uses
from recsys.data.schema_inference.escaping import escaped
from recsys.data.schema_inference.resolve import Resolved, resolve
from recsys.data.schema_inference.sources import Sources, input_files
from recsys.data.schema_inference.survey import Survey
from recsys.data.settings import DataSettings
from recsys.errors import UserError
from recsys.storage import resolve_path

_LABEL_NAMES = re.compile(r"(is|has)?(label|target|y|click|clicked|converted|conversion|rating)")
_NOT_TEXT_IN_YAML = ("true", "false", "yes", "no", "on", "off", "null", "y", "n")


@dataclass(frozen=True)
class Inspection:
    """The description of a file, and a config for it."""

    text: str
    config: str
    """YAML for the `data` group, which gives the same features as the settings inspected."""


def inspect_file(settings: DataSettings, progress: bool = True) -> Inspection:
    """Read the log once, without preparing it. No label is needed."""
    settings = settings.located()
    sources = Sources(settings, input_files(settings))
    with reporting(progress) as report:
        resolved = resolve(sources, report, look_at_all=True)
    schema = resolved.schema
    log = resolved.surveys[sources.log.names[0]]
    table = [("column", "used as", "why", "distinct", "missing", "examples")]
    for name in sources.names:
        why = schema.inferred[name].reason if name in schema.inferred else "settings"
        table.append((name, uses(schema, name), why, *_figures(name, resolved.surveys[name])))
    lines = [
        printable(f"{settings.path}: {log.rows:,} rows of {sources.log.description}"),
        *aligned(table),
    ]
    if len(log.positions) < log.rows:
        lines.append(f"Distinct and missing values are from {len(log.positions):,} random rows.")
    lines.append("To overrule a guess: data.ids=[A,B], data.numbers=[C] or data.ignore=[D].")
    candidates = []
    if not schema.labels and not schema.has_catalogs:
        candidates = [name for name in sources.log.names if _could_be_label(name, log)]
        likely = f" Likely: {', '.join(candidates[:10])}." if candidates else ""
        lines.append(printable(f"Name the column to predict with data.label=COLUMN.{likely}"))
    opened = [sources.log, *(side.source for side in sources.sides)]
    warnings = [*resolved.warnings, *(it for source in opened for it in source.warnings)]
    warnings += _unreadable_cells(sources, schema)
    lines += [f"Warning: {printable(warning)}" for warning in warnings]
    return Inspection("\n".join(lines), _config(settings, resolved, candidates))


def _unreadable_cells(sources: Sources, schema: Schema) -> list[str]:
    """What would stop training in the log's first rows."""
    own = [it for it in schema.fields(labels=True) if it.column not in schema.joined]
    parser = Parser(schema, own)
    try:
        for _, rest in islice(parser.read(sources.log, skipped := sources.malformed()), 1):
            if not len(rest):
                return [f"training would skip every row: {skipped.example}"]
    except UserError as error:
        return [f"training would stop at {error}"]
    return []


def _figures(name: str, survey: Survey) -> tuple[str, str, str]:
    cells = survey.sample[name]
    distinct = pc.unique(cells.drop_null())
    examples = ", ".join(distinct[:3].to_pylist())
    return (
        f"{len(distinct):,}",
        f"{cells.null_count / len(cells):.1%}",
        shorten(examples, 40)[1:].rstrip("'\""),
    )


def _could_be_label(name: str, survey: Survey) -> bool:
    try:
        words = set(
            label_words(pc.unique(survey.sample[name]), survey.chunk.format_of(name)).to_pylist()
        )
    except BadCells:
        return False
    binary = len(words) == 2 and words <= {*POSITIVE, *NEGATIVE}
    return binary or _LABEL_NAMES.fullmatch(fold(name)) is not None


def _config(settings: DataSettings, resolved: Resolved, candidates: list[str]) -> str:
    schema = resolved.schema
    paths: dict[str, Any] = {
        key: _absolute(path)
        for key in ("path", "valid_path", "test_path")
        if (path := getattr(settings, key))
    }
    joins = tuple(replace(join, path=_absolute(join.path)) for join in settings.joins)
    left_out = [
        name
        for name, decision in schema.inferred.items()
        if not decision.features and name not in candidates and "weights" not in uses(schema, name)
    ]
    # Written out, default counters would outlast `counters: none`, and stop a retrieval model.
    declared = {frozenset(map(fold, it.by)) for it in settings.features.values()}
    by_default = [n for n, it in schema.counters.items() if {*map(fold, it.by)} not in declared]
    leaking = [leak.column for leak in resolved.leaks if leak.is_refused]
    left_out += leaking
    settings = replace(settings, **paths, joins=joins, ids=(), numbers=(), features={})
    settings = replace(
        settings, ignore=(*settings.ignore, *left_out), time=schema.roles.get("time")
    )
    defaults = DataSettings()
    lines = ["_target_: recsys.data.DataSettings"]
    for key in (field.name for field in fields(DataSettings)):
        if (value := getattr(settings, key)) != getattr(defaults, key):
            lines.append(f"{key}: {_yaml(value)}")
        elif key == "label" and not schema.labels and not schema.has_catalogs:
            likely = f"  # likely: {printable(', '.join(candidates[:10]))}" if candidates else ""
            lines.append(f"label: ???{likely}")
    # A likely label is left to inference, so that naming it above is the only edit needed.
    features = {
        name: spec
        for name, spec in schema.features.items()
        if spec.column not in candidates + leaking and name not in by_default
    }
    lines.append(f"# Kinds: {', '.join(sorted(kind_classes()))}.")
    lines.append("# To leave a column out, remove its line and add it to `ignore`.")
    lines.append("features:" if features else "features: {}")
    for name, spec in features.items():
        keys = {"kind": spec.kind, **changed_fields(spec)}
        if spec.column == name and not spec.how.is_history:
            del keys["column"]
        lines.append(f"  {_text(name)}: {_yaml(keys)}")
    if by_default:
        lines.append(
            printable(f"# Unless counters is none, a ranker gets {', '.join(by_default)}.")
        )
    return "\n".join(lines) + "\n"


def _absolute(path: str) -> str:
    return str(resolve_path(path).absolute())


def _yaml(value: Any) -> str:
    if is_dataclass(value):
        value = changed_fields(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    return _text(escaped(value))


def _text(value: str) -> str:
    if (
        re.fullmatch(r"[A-Za-z_/][\w/.-]*", value, re.ASCII)
        and value.lower() not in _NOT_TEXT_IN_YAML
    ):
        return value
    return printable(json.dumps(value, ensure_ascii=False))
