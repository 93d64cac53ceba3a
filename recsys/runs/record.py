"""Reading back what a run folder records. It needs no torch."""

import json
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recsys.errors import UserError
from recsys.storage import Format, migrations

FORMAT = Format(1)
METRICS_LOG = "metrics.jsonl"
SLICES, IMPORTANCE, SWEEP, RACE = "slices.json", "worth.json", "sweep.json", "race.json"
BASELINE = "popularity_"
"""Before a metric's name: the same for ranking by popularity."""
RECENT_BASELINE, WINDOW = "recent_popularity_", "recent_popularity_seconds"
"""In a replay: the same for ranking by the events of the last so many seconds, and that number."""


@dataclass(frozen=True)
class RunRecord:
    """A run that has not finished has no summary and no curves."""

    path: Path
    config: str
    lines: list[dict[str, Any]]
    summary: dict[str, Any]
    curves: dict[str, Any]
    plan: dict[str, Any]
    about: dict[str, Any]
    slices: dict[str, Any]
    importance: dict[str, Any]
    """Both are empty unless they were computed, and for the best weights."""

    @classmethod
    def read(cls, run: Path) -> "RunRecord":
        if not (run / METRICS_LOG).is_file():
            problem = f"has no {METRICS_LOG}" if run.exists() else "does not exist"
            raise UserError(f"{run} {problem}. Give the folder of a run.")
        config, summary = run / "config.yaml", _read_json(run / "summary.json")
        slices, importance = (
            migrations.analysis(it) if it and it.get("step") == summary.get("best_step") else {}
            for it in map(_read_json, (run / SLICES, run / IMPORTANCE))
        )
        text = config.read_text("utf-8", errors="replace") if config.exists() else ""
        curves, plan, data = (_read_json(run / f"{it}.json") for it in ("curves", "plan", "data"))
        lines, about = read_metrics_log(run), data.get("about", {})
        return cls(run, text, lines, summary, curves, plan, about, slices, importance)

    def series(self, *path: str) -> tuple[list[int], list[float]]:
        """The steps and the values of one number in the lines, such as ("valid", "auc")."""
        steps, values = [], []
        for line in self.lines:
            value: Any = line
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, int | float):
                steps.append(line["step"])
                values.append(value)
        return steps, values


def baseline_of(names: Container[str]) -> tuple[str, str]:
    """The prefix of the baseline that is shown beside these metrics, and its name."""
    return (RECENT_BASELINE, "recent popularity") if WINDOW in names else (BASELINE, "popularity")


def _read_json(path: Path) -> dict[str, Any]:
    return FORMAT.read(path) if path.exists() else {}


def read_metrics_log(run: Path) -> list[dict[str, Any]]:
    """The lines up to the first that a kill has torn."""
    lines = []
    if (run / METRICS_LOG).exists():
        for text in (run / METRICS_LOG).read_bytes().splitlines():
            try:
                line = json.loads(text)
            except ValueError:
                break
            if not isinstance(line, dict) or "step" not in line:
                break
            lines.append(line)
    return lines


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
