"""Several runs in a row, in one process group, and a table that compares them."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from recsys import comm
from recsys.comm import say
from recsys.config import compose
from recsys.config import overrides as arguments
from recsys.errors import UserError
from recsys.run.training import RUNS, train_config
from recsys.runs.folder import new_run_dir
from recsys.runs.record import BASELINE
from recsys.runs.report import write_report

Trial = tuple[dict[str, str], dict[str, Any]]


def sweep(
    overrides: Sequence[str], *, config_dir: str | Path | None = None
) -> list[dict[str, Any]]:
    """Train once for each combination of the values in `key=a,b,c`, and return the summaries.

    Run n lives in `<run_dir>/<n>`, so the same `run_dir` again continues the sweep. A run that
    fails ends the sweep: ranks that went on to the next would pair up with the wrong job.
    """
    jobs = arguments.sweep(overrides)
    configs = [compose(job, config_dir) for job, _ in jobs]
    for key in ("run_dir", "device"):
        if len({getattr(config, key) for config in configs}) > 1:
            raise UserError(f"{key} must be the same for all runs of a sweep.")
    comm.start(configs[0].device)
    folder = configs[0].run_dir or new_run_dir(RUNS, "sweep")
    results: list[Trial] = []
    try:
        for index, (config, (_, values)) in enumerate(zip(configs, jobs, strict=True)):
            described = " ".join(f"{key}={value}" for key, value in values.items())
            say(f"\nRun {index} ({len(jobs) - index - 1} more to come): {described}")
            results.append((values, train_config(replace(config, run_dir=folder / str(index)))))
            gc.collect()  # A sharded model has cycles, and the next one needs its memory.
    finally:
        if results:
            say(compare(results))
    runs = [folder / str(index) for index in range(len(jobs))]
    report = comm.on_rank_zero(lambda: write_report(runs, folder / "report.html"))
    say(f"Compared in {report}")
    return [summary for _, summary in results]


def _headline(summary: dict[str, Any]) -> list[str]:
    """The watched metric; with no validation part, the first of the test part's."""
    return [summary["watched"]] if "watched" in summary else list(summary.get("test", ()))[:1]


def compare(results: Sequence[Trial]) -> str:
    """A row for each run. The test figures are shown, but choose by the validation ones."""
    shown = [name for _, summary in results for name in _headline(summary)]
    shown += [*(BASELINE + name for name in shown), "logloss"]
    metrics = [
        (part, name)
        for part in ("valid", "test")
        for name in dict.fromkeys(shown)
        if any(name in (summary.get(part) or {}) for _, summary in results)
    ]
    table = Table("run", *results[0][0], box=box.SIMPLE_HEAD, pad_edge=False)
    for header in ["steps", *(f"{part} {name}" for part, name in metrics)]:
        table.add_column(header, justify="right")
    for index, (values, summary) in enumerate(results):
        figures = [(summary.get(part) or {}).get(name) for part, name in metrics]
        cells = ["" if figure is None else f"{figure:.4f}" for figure in figures]
        table.add_row(str(index), *values.values(), str(summary["steps"]), *cells)
    console = Console(width=1000, markup=False, emoji=False, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
