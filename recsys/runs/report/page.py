"""What the report shows. The template escapes every name that comes from a user's files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import yaml

from recsys.errors import UserError
from recsys.runs.record import (
    BASELINE,
    FORMAT,
    RECENT_BASELINE,
    SWEEP,
    WINDOW,
    RunRecord,
    baseline_of,
)
from recsys.runs.report.charts import COLORS, GREY, Chart, Line
from recsys.runs.report.opening import against_a_baseline, what_was_trained
from recsys.storage import write_whole
from recsys.storage.formats import flatten
from recsys.storage.ownership import holds, require_ours

_SPLITS = ("progressive", "valid", "test", "test_frozen")
_COUNTS = ("rows", "users", "rows_of_unknown_users", "events", "sampled_rows", WINDOW)
_PLACES = dict(zip(("device", "host", "disk", "managed", "managed_cached"), COLORS, strict=False))


@dataclass(frozen=True)
class _Run:
    name: str
    color: str
    record: RunRecord

    @property
    def opening(self) -> str:
        return " ".join([what_was_trained(self.record), *against_a_baseline(self.record)]).strip()

    @property
    def metrics(self) -> list[str]:
        return [name for split in _SPLITS for name in self.record.summary.get(split, ())]

    @property
    def validated(self) -> bool:
        return any("valid" in line for line in self.record.lines)

    @property
    def changes(self) -> list[dict[str, Any]]:
        return [line for line in self.record.lines if "changed" in line]

    @staticmethod
    def told(changed: dict[str, list[Any]]) -> str:
        """A new rate for all tables is one change."""
        keys: dict[str, list[str]] = {}
        for key, (then, now) in changed.items():
            keys.setdefault(f"from {then} to {now}", []).append(key)
        return ", ".join(
            f"{first}{f' and {len(more)} more' * bool(more)} {how}"
            for how, (first, *more) in keys.items()
        )

    @property
    def streamed(self) -> bool:
        return "progressive" in self.record.summary

    @property
    def steps(self) -> int:
        return max((line["step"] for line in self.record.lines), default=0)


def is_report(path: Path) -> bool:
    """By the policy and the first rule of style, with which every release's page begins."""
    return holds(path, rb"(?s)default-src 'none'; style-src.*<style>\s*body \{ font: 15px/1.45 sys")


def write_report(runs: Sequence[Path], output: Path) -> Path:
    """Write the page for one run, or a comparison of several or of a sweep's. Returns `output`."""
    winner, sweep = None, {}
    if len(runs) == 1 and (runs[0] / SWEEP).is_file():
        sweep = FORMAT.read(runs[0] / SWEEP)
        winner = sweep["winner"] and runs[0] / sweep["winner"]
        runs = [runs[0] / it["folder"] for it in sweep["runs"] if not it["diverged"]]
    if not runs:
        raise UserError("Give the folder of at least one run.")
    if output.is_dir():
        raise UserError(f"{output} is a folder. Give a file name, such as {output}/report.html.")
    records = [RunRecord.read(path) for path in runs]
    if output.name != "report.html" or output.parent not in runs:
        harm = "The report would overwrite {}".format
        require_ours([output], is_report, harm, "choose another name with --output")
    paths = [Path("/", str(path.resolve())) for path in runs]
    root = os.path.commonpath([path.parent for path in paths])
    named = [
        _Run(str(path.relative_to(root)), COLORS[index % len(COLORS)], record)
        for index, (path, record) in enumerate(zip(paths, records, strict=True))
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number)
    charts = {
        "learning": _learning_charts(named),
        "scores": _score_charts(named),
        "speed": _speed_charts(named),
        "updates": _update_charts(records[0]) if len(runs) == 1 else (),
        "growth": _growth_charts(records[0]) if len(runs) == 1 else (),
    }
    page = environment.get_template("page.html.j2").render(
        runs=named,
        sweep=sweep,
        winner=next((it for it in named if it.record.path == winner), None),
        metrics=list(dict.fromkeys(name for run in named for name in run.metrics)),
        settings=_differing_settings(named) if len(named) > 1 else {},
        **{name: [it for it in its if it.lines] for name, its in charts.items()},
        splits=_SPLITS,
        plans=[_plan(run.record) for run in named],
        places=_PLACES,
    )
    write_whole(output, page)
    return output


def _number(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) >= 1000:
            return f"{value:,.0f}"
        return f"{value:.4f}" if abs(value) >= 0.001 or not value else f"{value:.2e}"
    return f"{value:,}" if isinstance(value, int) else "\N{EN DASH}"


def _lines(runs: Sequence[_Run], *path: str, starred: bool = False) -> list[Line]:
    lines = []
    for run in runs:
        steps, values = run.record.series(*path)
        if steps:
            star = run.record.summary.get("best_step") if starred else None
            label, breaks = run.name * (len(runs) > 1), [it["step"] for it in run.changes]
            lines.append(Line(label, run.color, steps, values, star, breaks))
    return lines


def _learning_charts(runs: Sequence[_Run]) -> Iterator[Chart]:
    yield Chart("Training loss", _lines(runs, "train", "loss"))
    moving = (name for run in runs for it in run.record.lines for name in it.get("progressive", ()))
    for name in dict.fromkeys(moving):
        if name not in _COUNTS:
            yield Chart(f"Progressive {name}, latest rows", _lines(runs, "progressive", name))
    watched = [run.record.summary.get("watched") for run in runs]
    seen = [name for run in runs for line in run.record.lines for name in line.get("valid", ())]
    baselines = {prefix + name for name in seen for prefix in (BASELINE, RECENT_BASELINE)}
    prefix, words = baseline_of(
        {it for line in runs[0].record.lines for it in line.get("valid", ())}
    )
    for name in dict.fromkeys(watched + seen):
        if name and name.rpartition("/")[2] not in _COUNTS and name not in baselines:
            lines = _lines(runs, "valid", name, starred=True)
            steps, values = runs[0].record.series("valid", prefix + name)
            lines += [Line(words, GREY, steps, values)] if steps else []
            yield Chart(f"Validation {name}", lines)


def _score_charts(runs: Sequence[_Run]) -> Iterator[Chart]:
    kinds = (
        ("ROC", "roc", "fpr", "tpr", "false positive rate", "true positive rate"),
        ("Calibration", "calibration", "predicted", "observed", "predicted rate", "observed rate"),
    )
    by_task = defaultdict(list)
    for run in runs:
        for task, curves in run.record.curves.get("tasks", {}).items():
            by_task[task, run.record.curves["part"]].append((run, curves))
    for (task, split), entries in by_task.items():
        for title, kind, x, y, x_label, y_label in kinds:
            lines = [
                Line(run.name * (len(runs) > 1), run.color, curves[kind][x], curves[kind][y])
                for run, curves in entries
                if curves.get(kind, {}).get(x)
            ]
            yield Chart(f"{title} of {task}, {split} split", lines, x_label, y_label, diagonal=True)


def _speed_charts(runs: Sequence[_Run]) -> Iterator[Chart]:
    yield Chart("Rows a second", _lines(runs, "train", "rows_per_second"), counts=True)
    factors = _lines(runs, "train", "lr_factor")
    if any(set(line.y) != {1} for line in factors):
        yield Chart("Learning-rate factor", factors)


def _update_charts(record: RunRecord) -> Iterator[Chart]:
    tables = dict.fromkeys(name for line in record.lines for name in line.get("tables", ()))
    ranked = sorted(tables, key=lambda name: -(_mean(record, name, "update_norm") or 0))
    lines = partial(_table_lines, record, "tables", ranked)
    yield Chart("Update size (L2 norm)", lines("update_norm"), logarithmic=True)
    yield Chart("Rows touched in a step", lines("touched_rows"), logarithmic=True, counts=True)


def _growth_charts(record: RunRecord) -> Iterator[Chart]:
    latest: dict[str, Any] = next(
        (line["growing"] for line in reversed(record.lines) if "growing" in line), {}
    )
    ranked = sorted(latest, key=lambda name: -latest[name]["ids"])
    lines = partial(_table_lines, record, "growing", ranked)
    yield Chart("Share of the rows that hold an id", lines("occupancy"))
    yield Chart("Admissions between two points", lines("admissions"), counts=True)
    yield Chart("Evictions between two points", lines("evictions"), counts=True)
    yield Chart("Share of lookups on row 0", lines("row_0_share"))


def _table_lines(record: RunRecord, group: str, ranked: Sequence[str], key: str) -> list[Line]:
    lines = []
    for index, name in enumerate(ranked):
        label, color = (name, COLORS[index]) if index < len(COLORS) else ("others", GREY)
        steps, values = record.series(group, name, key)
        if steps:
            lines.append(Line(label, color, steps, values))
    return lines


def _mean(record: RunRecord, table: str, key: str) -> float | None:
    _, values = record.series("tables", table, key)
    return sum(values) / len(values) if values else None


def _plan(record: RunRecord) -> dict[str, Any]:
    by_table = defaultdict(list)
    for shard in record.plan.get("shards", ()):
        by_table[shard["table"]].append(shard)
    ranks = range(record.plan.get("world_size", 0))
    tables = [
        {
            "name": name,
            "rows": max(shard["row_start"] + shard["rows"] for shard in shards),
            "dim": max(shard["col_start"] + shard["cols"] for shard in shards),
            "first": shards[0],
            "touched_rows": _mean(record, name, "touched_rows"),
            "update_norm": _mean(record, name, "update_norm"),
            "cells": [_cell([shard for shard in shards if shard["rank"] == r]) for r in ranks],
        }
        for name, shards in by_table.items()
    ]
    everything = record.plan.get("shards", ())
    return {
        "tables": tables,
        "totals": [_cell([shard for shard in everything if shard["rank"] == r]) for r in ranks],
        "largest": max((cell["total"] for t in tables for cell in t["cells"]), default=0) or 1,
        "places": [p for p in _PLACES if any(shard["bytes"].get(p) for shard in everything)],
    }


def _cell(shards: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    for shard in shards:
        sizes.update(shard["bytes"])
    return {"shards": shards, "bytes": +sizes, "total": sizes.total()}


def _differing_settings(runs: Sequence[_Run]) -> dict[str, list[Any]]:
    settings = [_settings(run.record) for run in runs]
    keys = sorted({key for each in settings for key in each} - {"run_dir"})
    values = {key: [each.get(key, "\N{EN DASH}") for each in settings] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def _settings(record: RunRecord) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(record.config)
    except yaml.YAMLError:
        raise UserError(f"{record.path / 'config.yaml'} is not plain YAML.") from None
    return dict(flatten(tree, ".")) if isinstance(tree, dict) else {}
