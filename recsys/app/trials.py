"""What Hydra calls for each job. A launcher may pickle it, and call it in another process."""

import gc
import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from recsys import distributed
from recsys.app.training import train_config
from recsys.config.command import CommandLine
from recsys.config.composing import Composed
from recsys.config.tree import Tree, escape
from recsys.errors import UserError
from recsys.storage import write_whole, writing
from recsys.training.divergence import DivergedError


class Ended(BaseException):
    """Carries a failure past Hydra, which would start the next job while ranks are in this one."""


@dataclass(frozen=True)
class Trial:
    """One job of a sweep, and its result."""

    number: int
    subdir: str
    values: dict[str, str]
    """What tells it from the others, by key."""
    summary: dict[str, Any] | None
    """None if it diverged."""


@dataclass
class HydraTask:
    """Trains each job from the config that Hydra composed for it."""

    line: CommandLine
    folder: Path
    """Of the run or the sweep."""
    local: Path
    """Hydra's own folder: the same, unless that is in an object store."""
    started: datetime
    sign: int = 0
    """1 if the sweeper seeks high values, -1 if low ones, and 0 if it heeds none."""
    _done: list[Trial] = field(default_factory=list)

    def __call__(self, config: DictConfig) -> float | None:
        """Train, and return the watched metric, negated if the sweeper would seek its wrong end."""
        settings: Any = HydraConfig.get()
        whole = {**_plain(config), "hydra": _plain(settings)}
        values = self.line.chosen(whole["hydra"]["overrides"]["task"])
        subdir = str(settings.sweep.subdir) if self.line.multirun else ""
        job = whole, subdir, values
        if is_inline(settings) or not self.line.multirun:
            try:
                return self._run(*distributed.broadcast(job, 0))
            except Exception as error:
                if settings.sweeper.get("max_failure_rate") and distributed.world_size() == 1:
                    raise
                raise Ended from error
        if settings.launcher.get("tasks_per_node", 1) * settings.launcher.get("nodes", 1) > 1:
            from submitit.helpers import TorchDistributedEnvironment

            TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        value = self._run(*job)
        if distributed.rank() == 0:
            with writing(self._notes):
                self._notes.mkdir(exist_ok=True)
            write_whole(
                self._notes / f"{settings.job.num}.json", json.dumps(asdict(self._done[-1]))
            )
        return value

    def follow(self) -> None:
        """Join each job that rank 0 starts, until it has no more."""
        job: Any = None
        while job := distributed.broadcast(job, 0):
            os.environ.update(OmegaConf.create(job[0]).hydra.job.env_set)
            try:
                self._run(*job)
            except Exception as error:
                raise Ended from error

    def collect(self) -> list[Trial]:
        """The jobs that have ended, wherever they ran."""
        trials = {trial.number: trial for trial in self._done}
        for note in self._notes.glob("*.json"):
            trials[int(note.stem)] = Trial(**json.loads(note.read_text("utf-8")))
            note.unlink()
        with suppress(OSError):
            self._notes.rmdir()
        return [trials[number] for number in sorted(trials)]

    @property
    def _notes(self) -> Path:
        return self.local / f".trials-{self.started:%H%M%S%f}"

    def _run(self, whole: Tree, subdir: str, values: dict[str, str]) -> float | None:
        if not self.line.multirun:
            self._done.append(Trial(0, "", {}, self._train(whole, {}, self.folder)))
            return None
        number = whole["hydra"]["job"]["num"]
        for other in (it for it in self._done if it.subdir == subdir and it.values != values):
            raise UserError(
                f"hydra.sweep.subdir gives runs {other.number} and {number} one folder, "
                f"{subdir}. Put ${{hydra.job.num}} in it."
            )
        if os.environ.get("RANK", "0") == "0":
            print(f"\nRun {number}: {' '.join(assignments(values))}", flush=True)
        try:
            summary = self._train(whole, values, self.folder / subdir)
        except DivergedError as error:
            distributed.warn(f"Run {number} diverged, and the sweep goes on. {error.symptom}.")
            summary = None
        gc.collect()  # A sharded model has cycles, and the next one needs its memory.
        self._done.append(Trial(number, subdir, values, summary))
        return self._value(summary, number)

    def _train(self, whole: Tree, values: dict[str, str], folder: Path) -> dict[str, Any]:
        run = Composed(whole, self.line, self.line.run_with(values))
        run.tree["run_dir"] = escape(str(folder))
        config = run.checked(run.tree | {"hydra": run.hydra}, self.started)
        if run.hydra["output_subdir"] and os.environ.get("RANK", "0") == "0":
            settings: Any = HydraConfig.get()
            copy = Path(settings.runtime.output_dir, settings.output_subdir, "config.yaml")
            write_whole(copy, OmegaConf.to_yaml(run.spelt_out(config)))
        return train_config(config)

    def _value(self, summary: dict[str, Any] | None, number: int) -> float | None:
        if not self.sign:
            return summary["valid"][summary["watched"]] if summary and "score" in summary else None
        if summary is None:
            return -self.sign * math.inf
        if "score" not in summary:
            raise UserError(
                "The sweeper chooses by validation, and this run had none. "
                "Set data.valid_fraction or data.valid_path."
            )
        value, watched = self.sign * summary["score"], summary["watched"]
        if value != summary["valid"][watched] and number == 0:
            seeks, better = ("high", "low")[:: self.sign]
            reason = f"The sweeper seeks {seeks} values and a {better} {watched} is better"
            distributed.say(f"{reason}, so it sees -{watched}.")
        return value


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, enum_to_str=True)


def is_grid(sweeper: Any) -> bool:
    """Whether it runs every combination, whatever their results."""
    return sweeper._target_.endswith(".BasicSweeper")


def is_inline(settings: Any) -> bool:
    """Whether Hydra's launcher runs the jobs in this process, one after the other."""
    return settings.launcher._target_.endswith(".BasicLauncher")


def assignments(values: dict[str, str]) -> Sequence[str]:
    """The values as `key=value` arguments."""
    return [f"{key}={text}" for key, text in values.items()]
