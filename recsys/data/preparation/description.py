"""What a user is told about a prepared data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recsys.data.encoder.transforms import Transforms
from recsys.data.preparation.fit import Fit
from recsys.data.preparation.parsed_log import ParsedLog
from recsys.data.progress import printable
from recsys.data.schema_inference.describe import describe_columns
from recsys.data.schema_inference.sources import Sources
from recsys.errors import require


def describe(
    sources: Sources,
    log: ParsedLog,
    fitted: Transforms,
    facts: dict[str, Any],
    notes: Sequence[str],
    warnings: Sequence[str],
) -> str:
    """The text that training prints about its data."""
    opened = [*sources.parts.values(), *(side.source for side in sources.sides)]
    warnings = [*warnings, *_join_warnings(sources, log)]
    warnings += [warning for source in opened for warning in source.warnings]
    lines = [_heading(sources, log, facts), *describe_columns(sources.names, fitted)]
    lines += [f"  {printable(note)}" for note in (*log.notes, *notes)]
    return "\n".join(lines + [f"Warning: {printable(warning)}" for warning in warnings])


def remembered_notes(fitted: Transforms, found: Fit, own_side_rows: int) -> list[str]:
    """What a warm start kept of the earlier run's data."""
    kept, notes = [], []
    if (old := found.remembered) is not None:
        for role, positions in old.positions.items():
            dropped = int(np.count_nonzero(positions < 0))
            kept.append(f"{len(positions) - dropped:,} {role}s" + _more(dropped, "dropped"))
        repeated = int(np.count_nonzero(old.repeated))
        kept.append(
            f"{len(old.interactions) - repeated:,} events" + _more(repeated, "in this log too")
        )
    elif fitted.schema.has_catalogs:
        notes.append(
            "The earlier run had other columns for users and items, so these start afresh."
        )
    if fitted.sides:
        rows = sum(len(side.table) for side in fitted.sides) - own_side_rows
        kept.append(f"{rows:,} side-table rows")
    if found.rows.is_comparable:
        again = np.count_nonzero(found.rows.counted_before)
        kept.append("the counts of ids" + f" ({again:,} rows were counted before)" * bool(again))
    else:
        notes.append(
            "The earlier run's rows can't be compared with these, so each id has the larger of "
            "its two counts, and not their sum."
        )
    return [f"Remembered from the earlier run: {', '.join(kept)}."] * bool(kept) + notes


def _more(count: int, fate: str) -> str:
    return f" ({count:,} more {fate})" if count else ""


def _join_warnings(sources: Sources, log: ParsedLog) -> list[str]:
    warnings = []
    for i, (side, count) in enumerate(zip(sources.sides, log.unmatched, strict=True)):
        problem = f"no row of the log has a {side.key!r} that {side.source.path.name} knows"
        require(count < len(log), f"joins.{i}.key", side.key, problem)
        if count:
            warnings.append(
                f"{count:,} {'row has' if count == 1 else 'rows have'} a {side.key!r} that "
                f"{side.source.path.name} lacks; "
                "its columns are missing there."
            )
    return warnings


def _heading(sources: Sources, log: ParsedLog, facts: dict[str, Any]) -> str:
    sizes = ", ".join(f"{rows:,} {part}" for part, rows in log.rows.items() if rows)
    split = f" ({log.split} split)" if log.split else ""
    if not facts.get("synthetic"):
        return f"Data: {sizes} rows{split}, from {sources.log.description}"
    best = ", ".join(f"{auc:.4f} on {part}" for part, auc in facts["best_auc"].items())
    return f"Data: SYNTHETIC clicks, {sizes} rows{split}. The best possible AUC is {best}"
