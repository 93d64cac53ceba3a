"""The words that tell a user what was made of their columns."""

import textwrap
from collections.abc import Sequence

from recsys.data.declarations import Feature, Label
from recsys.data.encoder.transforms import Transforms
from recsys.data.kinds.base import BinnedKind, DenseKind
from recsys.data.progress import printable
from recsys.data.schema import Schema

OVERRULE = (
    "To overrule a guess: data.ids=[COLUMN], data.numbers=[COLUMN] or data.ignore=[COLUMN]. "
    "`recsys inspect FILE` writes a config to edit."
)
_MOST_LINES = 60


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of text as lines with aligned columns."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(44, max(map(len, column))) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def uses(schema: Schema, column: str, fitted: Transforms | None = None) -> str:
    """What a column is used for."""
    found = [_label(label) for label in schema.labels.values() if label.column == column]
    for name, spec in schema.features.items():
        if spec.weights == column:
            found.append(f"weights of {name}")
        elif spec.column == column:
            found.append(_feature(name, spec, fitted))
        elif column in spec.columns:
            found.append(f"in cross {name}")
    if column in schema.formats and (padding := schema.formats[column].padding) is not None:
        found.append(f"without its padding {padding!r}")
    roles = [role for role, name in schema.roles.items() if name == column]
    found += [f"the {role}" for role in roles if role != "group" or "user" not in roles]
    if not found and column in schema.joined.values():
        found.append("a join's key")
    return ", ".join(found) or "left out"


def _label(label: Label) -> str:
    if label.at_least is not None:
        return f"label (at least {label.at_least:g})"
    if label.positive is not None:
        return f"label (is {label.positive!r})"
    return "label" if label.kind == "binary" else "label (regression)"


def _feature(name: str, spec: Feature, fitted: Transforms | None) -> str:
    how = spec.how
    kind = how.words or how.name
    if fitted is None or (isinstance(how, BinnedKind) and name not in fitted.edges):
        return kind
    if isinstance(how, DenseKind):
        return f"{kind} ({how.details(fitted.scalers[name])})"
    if fitted.schema.table_of(name) in fitted.schema.growing:
        return f"{kind} (growing)"
    rows = fitted.table_rows(fitted.schema.table_of(name))
    return f"{kind} ({rows:,} row{'s' * (rows > 1)})"


def describe_columns(columns: Sequence[str], fitted: Transforms) -> list[str]:
    """A line for each guess, and the declared features in brief."""
    schema = fitted.schema
    guessed = [name for name in columns if name in schema.inferred]
    declared = [
        (name, uses(schema, name, fitted)) for name in columns if name not in schema.inferred
    ]
    declared += [
        (name, _feature(name, spec, fitted))
        for name, spec in schema.features.items()
        if spec.how.is_built or spec.columns or spec.by
    ]
    declared = [(name, use) for name, use in declared if use != "left out"]
    rows = [(name, use, "") for name, use in declared]
    lines = []
    if len(declared) > 12 + len(schema.counters):
        labels = [f"{name}: {use}" for name, use in declared if use.startswith("label")]
        counts = f"{len(schema.id_features)} id features, {len(fitted.scalers)} numbers"
        rows, lines = [], ["  " + printable("; ".join([*labels, counts]))]
    rows += [(n, uses(schema, n, fitted), f"guessed: {schema.inferred[n].reason}") for n in guessed]
    lines += aligned(rows[:_MOST_LINES])
    if len(rows) > _MOST_LINES:
        lines.append(f"  ... and {len(rows) - _MOST_LINES:,} more, which `recsys inspect` lists")
    if guessed:
        lines += textwrap.wrap(OVERRULE, 100, initial_indent="  ", subsequent_indent="  ")
    return lines
