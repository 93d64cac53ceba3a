"""Starting a run or a sweep as a Hydra application.

Rank 0 alone runs Hydra, and hands each job to the other ranks. So any sweeper works on several
ranks, and Hydra's files and callbacks happen once. A run that asks nothing of Hydra's runtime
starts without it.
"""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import hydra
from hydra.core.utils import env_override

from recsys import comm
from recsys.config.composing import Merged
from recsys.config.library import Library
from recsys.config.overrides import Argument, parse
from recsys.config.source import searching
from recsys.config.tree import escape, find
from recsys.config_files import shipped_configs
from recsys.data.frames import stored_frame
from recsys.errors import UserError
from recsys.run import sweeping
from recsys.run.training import RUNS, label_of, train_config
from recsys.run.translating import (
    STAND_INS,
    Translation,
    as_mistakes,
    asks_for_hydra,
    quoted,
    resolving,
    spelt_out,
)
from recsys.run.trials import Ended, HydraTask, assignments, is_grid, is_inline
from recsys.runs.folder import new_run_dir, same_after_restart
from recsys.storage.addresses import refuse_secrets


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
    tree = Merged(arguments, library).tree
    if _ranks() > 1:
        comm.start(tree.get("device", "auto"))
    path = comm.on_rank_zero(lambda: stored_frame(frame))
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
    arguments = parse(overrides)
    translation = Translation(library, arguments, multirun is not False)
    first = Merged(next(translation.grid()), library)
    if multirun is None:
        modes = [it.text for it in arguments if it.key == "hydra.mode"]
        multirun = [first.hydra.get("mode"), *modes][-1] == "MULTIRUN"
    if not multirun:
        first = Merged(arguments, library) if translation.swept() else first
        if not asks_for_hydra(first, arguments):
            return [train_config(first.checked())]
    return _run(Translation(library, arguments, multirun))


def show(overrides: Sequence[str], library: Library, flags: Sequence[str]) -> None:
    """Let Hydra answer `--cfg`, `--info` or `--hydra-help`."""
    translation = Translation(library, parse(overrides))
    merged = Merged(translation.arguments, library)
    with resolving(translation.composed(rough=True)):
        translation.hold(spelt_out(merged, merged.checked()))
    more = STAND_INS * ("--resolve" in flags)
    _main(print, library, [*translation.overrides(values=False), *more, *flags])


@contextmanager
def composing(overrides: Sequence[str], **files: Any) -> Iterator[Library]:
    """Within, these settings' `${hydra:...}` is filled in, though no job runs."""
    arguments, library = parse(overrides), Library(**files)
    asks = asks_for_hydra(Merged(arguments, library), arguments)
    with resolving(Translation(library, arguments).composed(rough=True) if asks else None):
        yield library


def _run(translation: Translation) -> list[dict[str, Any]]:
    multirun = translation.multirun
    draft = _first_job(translation, rough=True)
    _require_workable(draft.hydra, translation)
    more = ["hydra.mode=" + ("MULTIRUN" if multirun else "RUN")]
    if multirun and (spans := draft.hydra.sweeper.get("params")):
        typed = {it.key for it in translation.arguments}
        filed = [it for it in parse(assignments(spans)) if it.key not in typed]
        translation.arguments = [*filed, *translation.arguments]
        more.append("++hydra.sweeper.params=null")
        draft = _first_job(translation, rough=True)
    with resolving(draft):
        merged = Merged(next(translation.grid()), translation.library)
        config = merged.checked()
    if _ranks() > 1:
        comm.start(config.device)
    started = datetime.fromisoformat(same_after_restart(lambda: datetime.now().isoformat()))
    translation.hold(spelt_out(merged, config))
    with resolving(_first_job(translation), started):
        named = comm.broadcast(_checked_folder(translation, draft.hydra), 0)
    label = "sweep" if multirun else label_of(config)
    folder = named or new_run_dir(RUNS, label)
    if multirun:
        comm.on_rank_zero(lambda: sweeping.require_own_files(folder))
    local = folder if isinstance(folder, Path) else new_run_dir(RUNS, label)
    task = HydraTask(translation, folder, local, started)
    more.append(f"hydra.{'sweep' if multirun else 'run'}.dir={quoted(escape(str(local)))}")
    more += sweeping.steering(draft.hydra.sweeper, config, task) if multirun else []
    return _run_jobs(task, more)


def _run_jobs(task: HydraTask, more: Sequence[str]) -> list[dict[str, Any]]:
    translation, mistake = task.translation, None
    try:
        if comm.rank():
            task.follow()
        else:
            try:
                _main(task, translation.library, [*translation.overrides(), *more])
            except UserError as error:
                mistake = error
            comm.broadcast(None, 0)
    except Ended as ended:
        raise ended.__cause__ or ended from None
    finally:
        trials = task.collect() if comm.rank() == 0 else []
        if trials and translation.multirun:
            comm.say(sweeping.compare(trials))

    def end() -> list[dict[str, Any]]:
        if mistake:
            raise mistake
        if translation.multirun:
            sweeping.conclude(task, trials)
        return [trial.summary for trial in trials if trial.summary]

    return comm.on_rank_zero(end)


def _first_job(translation: Translation, rough: bool = False) -> Any:
    """Hydra's config for it."""
    arguments = next(translation.grid())
    return Translation(translation.library, arguments, False, translation.settings).composed(rough)


def _checked_folder(translation: Translation, settings: Any) -> Path | None:
    """Compose the jobs that are known before any starts, and return the folder that they name."""
    key, configs = "sweep.dir" if translation.multirun else "run.dir", []
    jobs = translation.grid() if is_grid(settings.sweeper) else translation.each_choice()
    for arguments in islice(jobs, 1 if settings.sweeper.get("max_failure_rate") else None):
        merged = Merged(arguments, translation.library)
        refuse_secrets(str((merged.tree, merged.tables)))  # Hydra stores them before a run starts.
        _require_own_export(merged, translation.swept())
        if _hydra_names_the_folder(merged, arguments, key):
            merged.tree["run_dir"] = f"${{hydra:{key}}}"
        configs.append(merged.checked())
    for name in ("run_dir", "device"):
        is_swept = any(it.key == name for it in translation.swept())
        if is_swept or len({getattr(config, name) for config in configs}) > 1:
            hint = " hydra.sweep.subdir names each run's folder in it." * (name == "run_dir")
            raise UserError(f"{name} must be the same for all runs of a sweep.{hint}")
    return configs[0].run_dir


def _require_own_export(merged: Merged, swept: Sequence[Argument]) -> None:
    path = find(merged.tree, ("export", "path"))
    is_fixed = isinstance(path, str) and "${" not in path
    if is_fixed and swept and all(it.key != "export.path" for it in swept):
        raise UserError(
            f"export.path={path} would hold the sweep's last run, not its winner. Give each run "
            "its own with 'export.path=${run_dir}/export', or use `recsys export` on the winner."
        )


def _hydra_names_the_folder(merged: Merged, arguments: Sequence[Argument], key: str) -> bool:
    """An argument beats a file, and in files `run_dir` comes first."""
    typed = {it.key: it.text for it in arguments}
    if merged.tree.get("run_dir") == "${hydra:runtime.output_dir}":
        return True
    if (given := typed.get(f"hydra.{key}")) is None:
        return find(merged.hydra, key.split(".")) is not ... and not merged.tree.get("run_dir")
    if typed.get("run_dir", given) not in (given, "null"):
        raise UserError(f"run_dir and hydra.{key} both name the folder. Give one of them.")
    return True


def _require_workable(settings: Any, translation: Translation) -> None:
    if settings.job.chdir:
        raise UserError(
            "hydra.job.chdir=true: relative paths start from the working directory, so a job "
            "stays in it. ${hydra:runtime.output_dir} is the run's folder."
        )
    both = {"hydra.run.dir", "hydra.sweep.dir"} <= {it.key for it in translation.arguments}
    for it in translation.arguments:
        of_sweeps = re.match(
            r"hydra[./](launcher|sweeper)" if both else r"hydra[./](launcher|sweep)", it.key
        )
        if of_sweeps and not translation.multirun:
            raise UserError(f"{it.typed} applies to a sweep alone. Add --multirun.")
        if translation.multirun and it.key == "hydra.run.dir" and not both:
            raise UserError(f"{it.typed} applies to a single run. A sweep's is hydra.sweep.dir.")
        if (
            is_grid(settings.sweeper)
            and re.search(r"\binterval *\(", it.text)
            and translation.multirun
        ):
            raise UserError(f"{it.key}={it.text}: to search an interval, add hydra/sweeper=optuna.")
    if translation.multirun and _ranks() > 1 and not is_inline(settings):
        raise UserError(
            f"hydra/launcher={settings.runtime.choices['hydra/launcher']} starts processes of its "
            "own, which can't join torchrun's ranks. Leave it out, and the runs take all ranks in "
            "turn. Or start without torchrun: a submitit launcher gives each run "
            f"{_ranks()} ranks with hydra.launcher.tasks_per_node={_ranks()}."
        )


def _ranks() -> int:
    return max(comm.world_size(), int(os.environ.get("WORLD_SIZE", 1)))


def _main(task: Callable[[Any], Any], library: Library, arguments: Sequence[str]) -> None:
    """`hydra.main` reads the process's arguments and sets up its logging, so both are put back."""
    named = partial(task)
    named.__module__ = "recsys.train"  # Hydra names the job after it.
    application = partial(hydra.main, str(shipped_configs()), library.name, version_base="1.3")
    root = logging.getLogger()
    with searching(library.folders), env_override({"HYDRA_FULL_ERROR": "1"}), as_mistakes():
        before = sys.argv, root.handlers, root.level
        sys.argv, root.handlers = [sys.argv[0], *arguments], []
        try:
            application()(named)()
        finally:
            sys.argv, root.handlers, level = before
            root.setLevel(level)
