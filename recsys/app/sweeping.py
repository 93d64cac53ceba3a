"""A sweep's ends: which way its sweeper is to search, and then its table and its winner."""

import shlex
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from recsys.app.trials import HydraTask, Trial, assignments, is_grid
from recsys.config import Config
from recsys.config.composing import Composed
from recsys.config.overrides import spelled
from recsys.config.tree import escape
from recsys.data import DataSettings
from recsys.distributed import say
from recsys.errors import UserError, require
from recsys.runs.record import FORMAT, SWEEP, baseline_of
from recsys.runs.report import write_report
from recsys.runs.report.page import is_report
from recsys.storage.ownership import require_ours, stored_json
from recsys.training.objectives.ranking import LOWER_IS_BETTER


def steering(sweeper: Any, first: Composed, config: Config, task: HydraTask) -> list[str]:
    """Overrides for the sweeper. `task` learns which end of its values is sought."""
    if is_grid(sweeper):
        return []
    if "direction" not in sweeper:
        task.sign = -1
        return []
    if sweeper.get("storage") and "optuna" in sweeper._target_:
        _require_working_storage()
    more = []
    typed = any(it.key == "hydra.sweeper.direction" for it in first.arguments)
    if typed or first.files_set("sweeper.direction"):
        direction = sweeper.direction
        problem = "must be minimize or maximize: a run has one watched metric."
        known = direction in ("minimize", "maximize")
        require(known, "hydra.sweeper.direction", direction, problem)
    else:
        direction = "minimize" if _seems_to_watch_a_loss(config) else "maximize"
        more.append(f"hydra.sweeper.direction={direction}")
    task.sign = 1 if direction == "maximize" else -1
    if sweeper.get("storage") is None and sweeper.get("sampler", {}).get("seed", 0) is None:
        # The same command then makes the same trials, and so continues the sweep.
        more.append(f"hydra.sweeper.sampler.seed={config.seed % 2**32}")
    return more


def _require_working_storage() -> None:
    optuna, sqlalchemy = version("optuna"), version("sqlalchemy")
    if optuna.startswith("2.") and not sqlalchemy.startswith("1."):
        raise UserError(
            f"hydra.sweeper.storage: Optuna {optuna} can't use SQLAlchemy {sqlalchemy}. Run "
            "pip install 'sqlalchemy<2', or leave it out: the same command with the same run_dir "
            "continues a search too."
        )


def _seems_to_watch_a_loss(config: Config) -> bool:
    """Only the data tells for sure. A wrong guess changes the sign that the sweeper shows."""
    if config.trainer.watch:
        return config.trainer.watch.rpartition("/")[2] in LOWER_IS_BETTER
    tasks = config.data.tasks() if isinstance(config.data, DataSettings) else {}
    return any(label.kind == "regression" for label in tasks.values())


def require_own_files(folder: Path) -> None:
    """Before the first run: those that `conclude` will replace."""

    def is_ours(file: Path) -> bool:
        return is_report(file) or bool(stored_json(file, FORMAT, "runs", "winner"))

    files = [folder / SWEEP, folder / "report.html"]
    require_ours(
        files, is_ours, "The sweep would overwrite {}".format, "give a new or an empty folder"
    )


def conclude(task: HydraTask, trials: Sequence[Trial]) -> None:
    """Write the report and `sweep.json`, and name the winner. Rank 0 alone calls."""
    finished = [trial for trial in trials if trial.summary]
    if not finished:
        raise UserError("Every run of the sweep diverged. Try lower learning rates.")
    winner, verdict = _winner(finished)
    command = winner and _command(task, winner)
    runs = [{"folder": it.subdir, "values": it.values, "diverged": not it.summary} for it in trials]
    record = {"runs": runs, "winner": winner and winner.subdir, "command": command}
    FORMAT.write(task.folder / SWEEP, {"format": FORMAT.version, **record}, 2)
    say(f"Compared in {write_report([task.folder], task.folder / 'report.html')}")
    say(verdict)
    if winner:
        say(f"It is in {task.folder / winner.subdir}. To repeat it:\n  {command}")


def _winner(finished: Sequence[Trial]) -> tuple[Trial | None, str]:
    scored = [(trial, it) for trial in finished if (it := trial.summary) and "score" in it]
    watched = sorted({summary["watched"] for _, summary in scored})
    if not scored:
        return None, "There is no winner, since no run had a validation split."
    if len(watched) > 1:
        return None, f"There is no winner, since the runs watch {' and '.join(watched)}."
    best, summary = max(scored, key=lambda pair: pair[1]["score"])
    figure = f"valid {watched[0]} {summary['valid'][watched[0]]:.4f}"
    return best, f"Winner: run {best.number}, with {figure}: {' '.join(assignments(best.values))}"


def _command(task: HydraTask, trial: Trial) -> str:
    """It trains the same model in a new folder."""
    arguments = task.line.run_with(trial.values)
    arguments = [it for it in arguments if not it.is_hydras and it.key != "run_dir"]
    run = Composed.single(arguments, task.line.library)
    if run.asks_for_hydra or run.tree.get("run_dir") or "${run_dir" in str(run.tree):
        recipe = spelled(escape(str(task.folder / trial.subdir / "config.yaml")))
        words = [f"experiment={recipe}", "run_dir=null"]
    else:
        words = [it.typed if it.deletes else f"{it.key}={it.text}" for it in arguments]
        words = [*run.line.library.flags, *words]
    return shlex.join(["recsys", "train", *words])


def _headline(summary: dict[str, Any]) -> list[str]:
    """The watched metric; with no validation split, the first of the test split's."""
    return [summary["watched"]] if "watched" in summary else list(summary.get("test", ()))[:1]


def compare(trials: Sequence[Trial]) -> str:
    """A row for each run. The test figures are shown, but choose by the validation ones."""
    summaries = [trial.summary or {} for trial in trials]
    shown = [name for summary in summaries for name in _headline(summary)]
    prefixes = [baseline_of(it.get("valid") or it.get("test") or ())[0] for it in summaries]
    shown += [*(prefix + name for name in shown for prefix in prefixes), "logloss"]
    metrics = [
        (split, name)
        for split in ("valid", "test")
        for name in dict.fromkeys(shown)
        if any(name in (summary.get(split) or {}) for summary in summaries)
    ]
    keys = dict.fromkeys(key for trial in trials for key in trial.values)
    table = Table("run", *keys, box=box.SIMPLE_HEAD, pad_edge=False)
    for header in ["steps", *(f"{split} {name}" for split, name in metrics)]:
        table.add_column(header, justify="right")
    for trial, summary in zip(trials, summaries, strict=True):
        figures = [(summary.get(split) or {}).get(name) for split, name in metrics]
        cells = ["" if figure is None else f"{figure:.4f}" for figure in figures]
        values = [trial.values.get(key, "") for key in keys]
        table.add_row(str(trial.number), *values, str(summary.get("steps", "diverged")), *cells)
    console = Console(width=1000, markup=False, emoji=False, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
