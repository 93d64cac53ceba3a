"""What a user is told about a prepared data set."""

from collections.abc import Sequence
from typing import Any

from recsys.data.encode.transforms import Transforms
from recsys.data.infer.describe import describe_columns
from recsys.data.infer.sources import Sources
from recsys.data.preparation.staging import Staged
from recsys.data.progress import printable
from recsys.errors import require


def describe(
    sources: Sources,
    staged: Staged,
    fitted: Transforms,
    facts: dict[str, Any],
    notes: Sequence[str],
    warnings: Sequence[str],
) -> str:
    opened = [*sources.parts.values(), *(side.source for side in sources.sides)]
    warnings = [*warnings, *_join_warnings(sources, staged)]
    warnings += [warning for source in opened for warning in source.warnings]
    lines = [_heading(sources, staged, facts), *describe_columns(sources.names, fitted)]
    lines += [f"  {printable(note)}" for note in (*staged.notes, *notes)]
    return "\n".join(lines + [f"Warning: {printable(warning)}" for warning in warnings])


def _join_warnings(sources: Sources, staged: Staged) -> list[str]:
    warnings = []
    for i, (side, count) in enumerate(zip(sources.sides, staged.unmatched, strict=True)):
        problem = f"no row of the log has a {side.key!r} that {side.source.path.name} knows"
        require(count < len(staged.parts), f"joins.{i}.key", side.key, problem)
        if count:
            warnings.append(
                f"{count:,} rows have a {side.key!r} that {side.source.path.name} lacks; "
                "its columns are missing there."
            )
    return warnings


def _heading(sources: Sources, staged: Staged, facts: dict[str, Any]) -> str:
    sizes = ", ".join(f"{rows:,} {part}" for part, rows in staged.rows.items() if rows)
    split = f" ({sources.settings.split} split)" if any(sources.settings.fractions()) else ""
    if not facts.get("synthetic"):
        return f"Data: {sizes} rows{split}, from {sources.log.description}"
    best = ", ".join(f"{auc:.4f} on {part}" for part, auc in facts["best_auc"].items())
    return f"Data: SYNTHETIC clicks, {sizes} rows{split}. The best possible AUC is {best}"
