"""Starting a run or a sweep as a Hydra application.

Rank 0 alone runs Hydra, and hands each job to the other ranks. So any sweeper works on several
ranks, and Hydra's files and callbacks happen once. A run that asks nothing of Hydra's runtime
starts without it.
"""

import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import hydra
from hydra.core.utils import env_override
from omegaconf import OmegaConf

from recsys import distributed
from recsys.app import sweeping
from recsys.app.training import RUNS, label_of, train_config
from recsys.app.trials import Ended, HydraTask, assignments, is_grid, is_inline
from recsys.config.command import CommandLine
from recsys.config.composing import Composed
from recsys.config.library import Library
from recsys.config.overrides import Argument, parse, quoted
from recsys.config.source import REFUSALS, as_mistakes
from recsys.config.tree import Tree, escape, find, interpolate, parsed, resolving
from recsys.config_files import shipped_configs
from recsys.data.frames import stored_frame
from recsys.errors import UserError
from recsys.runs.run_dir import new_run_dir, same_after_restart
from recsys.storage.paths import refuse_secrets


def train(
    overrides: Sequence[str] = (), *, data: Any = None, config_dir: str | Path | None = None
) -> dict[str, Any]:
    """Train as `recsys train` would with these `key=value` arguments, and return the summary.

    `data` is a pandas or Polars frame or an Arrow table, in place of `data.path`. A bad setting or
    input raises `UserError`. Under torchrun, all ranks must call, and rank 0's `data` counts.
    """
    library = Library(config_dir)
    if data is not None:
        overrides = _with_frame(overrides, library, data)
    return launch(overrides, library, multirun=False)[0]


def _with_frame(overrides: Sequence[str], library: Library, frame: Any) -> list[str]:
    arguments = parse(overrides)
    if any(it.key == "data.path" for it in arguments):
        raise UserError("data.path is set, and data= is given too. Leave one of them out.")
    tree = Composed.single(arguments, library).tree
    if _ranks() > 1:
        distributed.start(tree.get("device", "auto"))
    path = distributed.on_rank_zero(lambda: stored_frame(frame))
    is_default = str(find(tree, ("data", "_target_"))).endswith(".Synthetic")
    return [*["data=file"] * is_default, *overrides, f"data.path={quoted(escape(str(path)))}"]


def sweep(
    overrides: Sequence[str], *, config_dir: str | Path | None = None
) -> list[dict[str, Any]]:
    """Train as `recsys train --multirun` would, and return the summaries of the finished runs."""
    return launch(overrides, Library(config_dir), multirun=True)


def launch(
    overrides: Sequence[str], library: Library, multirun: bool | None
) -> list[dict[str, Any]]:
    """Without `multirun`, `hydra.mode` decides. All ranks must call."""
    line = CommandLine(parse(overrides), library, multirun is not False)
    first = Composed.of(line, next(line.grid()))
    if not (multirun or (multirun is None and first.hydra["mode"] == "MULTIRUN")):
        first = Composed.single(line.arguments, library) if line.swept else first
        line = CommandLine(line.arguments, library, multirun=False)
        if not first.asks_for_hydra:
            return [train_config(first.checked())]
    return _run(line, first)


def ask_hydra(overrides: Sequence[str], library: Library, flag: str) -> None:
    """Have Hydra answer `--info` or `--hydra-help`."""
    run = Composed.single(parse(overrides), library)
    run.checked()
    _main(print, run.line, [flag])


def settings_as_yaml(
    overrides: Sequence[str], library: Library, cfg: str, resolve: bool, package: str | None
) -> str:
    """Answer `--cfg`, with all defaults spelt out."""
    run = Composed.single(parse(overrides), library)
    settings = run.spelt_out(run.checked())
    own = {key: value for key, value in run.hydra.items() if key not in ("help", "hydra_help")}
    whole = {"hydra": own, **settings}
    shown: Any = {"job": settings, "hydra": {"hydra": own}, "all": whole}[cfg]
    if resolve:
        with resolving(whole, None):
            shown = escape(interpolate(shown, whole))
    if package and (shown := find(shown, package.split("."))) is ...:
        raise UserError(f"--package {package}: there is no such key.")
    return OmegaConf.to_yaml(shown).rstrip() if isinstance(shown, dict | list) else str(shown)


def _run(line: CommandLine, first: Composed) -> list[dict[str, Any]]:
    multirun = line.multirun
    settings = OmegaConf.create(parsed(first.tree) | {"hydra": first.hydra}).hydra
    _require_workable(settings, line)
    more = ["hydra.mode=" + ("MULTIRUN" if multirun else "RUN")]
    if multirun and (spans := settings.sweeper.get("params")):
        typed = {it.key for it in line.arguments}
        filed = [it for it in parse(assignments(spans)) if it.key not in typed]
        line = CommandLine([*filed, *line.arguments], line.library, multirun)
        first = Composed.of(line, next(line.grid()))
        more.append("++hydra.sweeper.params=null")
    config = first.checked()
    if _ranks() > 1:
        distributed.start(config.device)
    started = datetime.fromisoformat(same_after_restart(lambda: datetime.now().isoformat()))
    context = first.spelt_out(config) | {"hydra": first.hydra}
    named = distributed.broadcast(_checked_folder(line, settings, context, started), 0)
    label = "sweep" if multirun else label_of(config)
    folder = named or new_run_dir(RUNS, label)
    if multirun:
        distributed.on_rank_zero(lambda: sweeping.require_own_files(folder))
    local = folder if isinstance(folder, Path) else new_run_dir(RUNS, label)
    task = HydraTask(line, folder, local, started)
    more.append(f"hydra.{'sweep' if multirun else 'run'}.dir={quoted(escape(str(local)))}")
    more += sweeping.steering(settings.sweeper, first, config, task) if multirun else []
    return _run_jobs(task, more)


def _run_jobs(task: HydraTask, more: Sequence[str]) -> list[dict[str, Any]]:
    line, mistake = task.line, None
    try:
        if distributed.rank():
            task.follow()
        else:
            try:
                _main(task, line, more)
            except UserError as error:
                mistake = error
            distributed.broadcast(None, 0)
    except Ended as ended:
        raise ended.__cause__ or ended from None
    finally:
        trials = task.collect() if distributed.rank() == 0 else []
        if trials and line.multirun:
            distributed.say(sweeping.compare(trials))

    def end() -> list[dict[str, Any]]:
        if mistake:
            raise mistake
        if line.multirun:
            sweeping.conclude(task, trials)
        return [trial.summary for trial in trials if trial.summary]

    return distributed.on_rank_zero(end)


def _checked_folder(line: CommandLine, settings: Any, context: Tree, now: datetime) -> Path | None:
    """Check the runs that are known before any starts, and return the folder that they name."""
    key, configs = "sweep.dir" if line.multirun else "run.dir", []
    runs = line.grid() if is_grid(settings.sweeper) else line.each_choice()
    for arguments in islice(runs, 1 if settings.sweeper.get("max_failure_rate") else None):
        run = Composed.of(line, arguments)
        refuse_secrets(str((run.tree, run.tables)))  # Hydra stores them before a run starts.
        _require_own_export(run, line.swept)
        if _hydra_names_the_folder(run, key):
            run.tree["run_dir"] = f"${{hydra:{key}}}"
        configs.append(run.checked(context, now))
    for name in ("run_dir", "device"):
        is_swept = any(it.key == name for it in line.swept)
        if is_swept or len({getattr(config, name) for config in configs}) > 1:
            hint = " hydra.sweep.subdir names each run's folder in it." * (name == "run_dir")
            raise UserError(f"{name} must be the same for all runs of a sweep.{hint}")
    return configs[0].run_dir


def _require_own_export(run: Composed, swept: Sequence[Argument]) -> None:
    path = find(run.tree, ("export", "path"))
    is_fixed = isinstance(path, str) and "${" not in path
    if is_fixed and swept and all(it.key != "export.path" for it in swept):
        raise UserError(
            f"export.path={path} would hold the sweep's last run, not its winner. Give each run "
            "its own with 'export.path=${run_dir}/export', or use `recsys export` on the winner."
        )


def _hydra_names_the_folder(run: Composed, key: str) -> bool:
    """An argument beats a file, and in files `run_dir` comes first."""
    typed = {it.key: it.text for it in run.arguments}
    if run.tree.get("run_dir") == "${hydra:runtime.output_dir}":
        return True
    if (given := typed.get(f"hydra.{key}")) is None:
        return run.files_set(key) and not run.tree.get("run_dir")
    if typed.get("run_dir", given) not in (given, "null"):
        raise UserError(f"run_dir and hydra.{key} both name the folder. Give one of them.")
    return True


def _require_workable(settings: Any, line: CommandLine) -> None:
    if settings.job.chdir:
        raise UserError(
            "hydra.job.chdir=true: relative paths start from the working directory, so a job "
            "stays in it. ${hydra:runtime.output_dir} is the run's folder."
        )
    both = {"hydra.run.dir", "hydra.sweep.dir"} <= {it.key for it in line.arguments}
    for it in line.arguments:
        of_sweeps = re.match(
            r"hydra[./](launcher|sweeper)" if both else r"hydra[./](launcher|sweep)", it.key
        )
        if of_sweeps and not line.multirun:
            raise UserError(f"{it.typed} applies to a sweep alone. Add --multirun.")
        if line.multirun and it.key == "hydra.run.dir" and not both:
            raise UserError(f"{it.typed} applies to a single run. A sweep's is hydra.sweep.dir.")
        if is_grid(settings.sweeper) and re.search(r"\binterval *\(", it.text) and line.multirun:
            raise UserError(f"{it.key}={it.text}: to search an interval, add hydra/sweeper=optuna.")
    if line.multirun and _ranks() > 1 and not is_inline(settings):
        raise UserError(
            f"hydra/launcher={settings.runtime.choices['hydra/launcher']} starts processes of its "
            "own, which can't join torchrun's ranks. Leave it out, and the runs take all ranks in "
            "turn. Or start without torchrun: a submitit launcher gives each run "
            f"{_ranks()} ranks with hydra.launcher.tasks_per_node={_ranks()}."
        )


def _ranks() -> int:
    return max(distributed.world_size(), int(os.environ.get("WORLD_SIZE", 1)))


def _main(task: Callable[[Any], Any], line: CommandLine, more: Sequence[str]) -> None:
    """`hydra.main` reads the process's arguments and sets up its logging, so both are put back."""
    named = partial(task)
    named.__module__ = "recsys.train"  # Hydra names the job after it.
    application = partial(hydra.main, str(shipped_configs()), line.library.name, version_base="1.3")
    root = logging.getLogger()
    with line.searching(), env_override({"HYDRA_FULL_ERROR": "1"}), as_mistakes(REFUSALS):
        before = sys.argv, root.handlers, root.level
        sys.argv, root.handlers = [sys.argv[0], *line.overrides(), *more], []
        try:
            application()(named)()
        finally:
            sys.argv, root.handlers, level = before
            root.setLevel(level)
