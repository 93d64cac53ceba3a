"""The training loop."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recsys import distributed
from recsys.batch import Batch
from recsys.checkpoint.identity import described, identity_of
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.progress import Progress, StepTotals, Validation
from recsys.data import Dataset
from recsys.data.loading.loader import Loader
from recsys.data.schema_inference.describe import aligned
from recsys.data.settings import FROZEN
from recsys.data.stream.stream import Stream
from recsys.distributed import say, warn
from recsys.errors import UserError, require
from recsys.inference.evaluation import Evaluation, figures
from recsys.inference.publishing import ExportSettings, Publisher
from recsys.runs.metrics_log import MetricsLog
from recsys.runs.record import read_metrics_log
from recsys.runs.run_dir import RunFolder
from recsys.training.checkpoint_manager import CheckpointManager
from recsys.training.device import on_device
from recsys.training.display import Display
from recsys.training.divergence import DivergedError
from recsys.training.objectives import Retrieval
from recsys.training.objectives.replay import Replay
from recsys.training.profiling import profiling
from recsys.training.settings import ENDLESS, CheckpointSettings
from recsys.training.step import Phase, TrainingStep
from recsys.training.stopping import Stopped
from recsys.training.totals import Totals
from recsys.training.warm_start import warm_start


@dataclass
class Trainer:
    """Trains a sharded model in a run folder. All ranks must call every method."""

    step: TrainingStep
    data: Dataset | Stream
    folder: RunFolder
    checkpoint: CheckpointSettings
    export: ExportSettings
    identity: Mapping[str, Any]
    """The settings that may not change when the run continues, beside those of its tables."""
    publishes_last: bool = True
    """False where a refit follows, which then does."""
    writes_summary: bool = True
    """False where a recommender's stages follow, whose figures are the run's."""
    mirror: Callable[[dict[str, Any]], None] | None = None
    """Is told of each new line of the metrics log."""

    def __post_init__(self) -> None:
        step, encoder = self.step, self.data.encoder
        self._settings = settings = step.settings
        self._total, self._epoch = step.total, step.steps_per_epoch
        self._eval_every = settings.eval_every or self._epoch or ENDLESS
        rows = -(-settings.batch_size // settings.micro_batches)
        self._held_out = self.data.held_out(rows, distributed.rank(), distributed.world_size())
        self._publisher, self._published, self._resumed_at = None, -1, 0
        if self.export.every is not None or self.export.path is not None:
            self.folder.fence(self.export.folder_for(self.run_dir))
            self._publisher = Publisher(
                self.export, self.run_dir, step.model.module, step.tables, step.maps, encoder
            )
        identity = identity_of(self.identity, step.tables)
        self._checkpoints = step.stopping.checkpoints = CheckpointManager(
            self.folder,
            self.checkpoint,
            identity,
            encoder,
            step.tables,
            step.maps,
            [step.optimizer],
            step.average,
        )
        self._progress = Progress()
        self._collapsed: list[str] = []

    @property
    def run_dir(self) -> Path:
        """The one with which a user continues."""
        return self.folder.path

    def resume(self) -> bool:
        """Load the run's newest good checkpoint. False if it has none."""
        progress = self._checkpoints.resume(self._settings.allow_lr_change)
        self._progress = progress or Progress()
        self._resumed_at = self._progress.step
        if self._checkpoints.changed and self._is_over():
            way = "Raise trainer.epochs, trainer.max_steps or trainer.patience too."
            heading = f"{self.folder.path} has ended, so no step would have these rates:"
            raise UserError("\n".join([heading, *described(self._checkpoints.changed), way]))
        if progress:
            say(f"Continuing {self.folder.path} from step {progress.step:,}.")
        return progress is not None

    def lines_so_far(self) -> list[dict[str, Any]]:
        """Read the metrics log up to the checkpoint that `resume` loaded. Any one rank may call."""
        return read_metrics_log(self.folder.path)[: self._progress.metrics_log_lines]

    def warm_start(self, source: Checkpoint) -> str:
        """Begin with another run's weights and state, and return an account of that."""
        return warm_start(source, self.data, self.step, self._checkpoints.identity)

    def fit(self) -> dict[str, Any]:
        """After `resume`, train to the end, leave the best weights in place and summarise.

        SIGTERM, SIGHUP, SIGUSR2 or Ctrl-C saves at the next step and raises `SystemExit`.
        """
        self._prepare()
        with MetricsLog(self.folder.path, self._progress) as self._metrics_log, self.step.stopping:
            try:
                with distributed.activity("between two steps"):
                    self._loop()
                return self._finish()
            except Stopped as stopped:
                self._save()
                say(
                    f"Stopped by {signal.Signals(stopped.args[0]).name} and saved at step "
                    f"{self._progress.step:,}. Continue with run_dir={self.run_dir}"
                )
                try:
                    self.step.stopping.hand_on(stopped.args[0])
                finally:
                    # A launcher may end rank 0 once another has left.
                    distributed.gather_objects(None)
                raise SystemExit(128 + stopped.args[0]) from None
            except UserError:
                self._checkpoints.wait()  # A run that diverges keeps the checkpoint before.
                raise

    def _loop(self) -> None:
        progress = self._progress
        self.step.follow(progress.scores(self._settings.min_gain))
        self._validate_if_due()  # The last job may have stopped just before it, or during it.
        if self._is_over():
            return
        if self._checkpoints.changed:
            factor = self.step.lr_factor(progress.step + 1)
            say(f"From step {progress.step + 1:,} on, where the schedule's factor is {factor:.3g}:")
            say("\n".join(described(self._checkpoints.changed)))
        profiled = (self._total - progress.step) * self._settings.profile
        may_stop = self._settings.patience is not None and "valid" in self._held_out
        display = Display(progress.step, self._total, self._eval_every, may_stop)
        with display, profiling(self.folder.path, self.step.device, profiled) as (phase, end_step):
            self._clock, first = time.perf_counter(), progress.step
            totals = Totals(progress, display)
            for number, batch, upcoming in self._batches(phase):
                pause = number % self._eval_every == 0 or number == self._total
                logged = pause or number % self._settings.log_every == 0
                if logged:
                    self.step.tables.measure_next_step()
                # The first may compile kernels.
                with distributed.activity(f"in step {number:,}", timed=number > first + 1):
                    loss, vote = self.step.take(number, batch, upcoming, phase=phase)

                # Only now, since a checkpoint of the step before keeps the settings that it had.
                if number == first + 1 and self._checkpoints.changed:
                    self._log(changed=self._checkpoints.changed)
                saves = self._checkpoints.is_due(number, pause, vote.save_overdue)
                stores = saves or vote.signal or self._is_time_to_publish(number)
                waits = bool(logged or stores) or self._epoch is None
                totals.add(loss, batch.examples, self._clock, pause, waits)
                progress.step = number
                end_step()
                if logged:
                    self._log_training()
                if vote.signal:
                    raise Stopped(vote.signal)
                if self._validate_if_due() and self._is_over():
                    return
                if saves:
                    self._save(wait=False)
                if number < self._total and self._is_time_to_publish(number):
                    self._publish()
                self._clock = time.perf_counter()

    def _batches(self, phase: Phase) -> Iterator[tuple[int, Batch, Batch | None]]:
        return self.step.batches(self._progress.step, self._total, phase)

    def _is_time_to_publish(self, step: int) -> bool:
        if self._publisher is None:
            return False
        if "valid" not in self._held_out:
            return self._publisher.is_due(step, since=step - 1)
        best = self._progress.best()
        is_best = best is not None and best.step == step
        return is_best and self._publisher.is_due(step, since=max(self._published, 0))

    def _may_publish(self, publisher: Publisher) -> bool:
        """A job that has learnt nothing must not put an old model in a newer one's place."""
        if self._progress.step > self._resumed_at or not publisher.holds_another_runs():
            return True
        warn(
            f"This job has taken no step, so it leaves the export in {publisher.folder}, which is "
            f"not known to be this run's. To replace it: recsys export {self.run_dir} "
            f"{publisher.folder} --replace"
        )
        return False

    def _publish(self) -> None:
        """A server keeps the model that it has, so training needn't stop if this fails."""
        step = self._progress.step
        if self._publisher and self._published != step:
            try:
                if self._may_publish(self._publisher):
                    with self.step.average.in_place():
                        self._publisher.publish(step)
                self._published = step
            except UserError as error:
                warn(f"Step {step:,} was not published. {error}")

    def _is_over(self) -> bool:
        stalled = self._progress.out_of_patience(self._settings.patience, self._settings.min_gain)
        return stalled or self._progress.step >= self._total

    def _prepare(self) -> None:
        progress = self._progress
        if not self._total:
            return
        if progress.step >= self._total:
            say("Nothing is left to train. To go on, raise trainer.epochs or trainer.max_steps.")
        elif self._is_over():
            say("This run has stopped early. To go on, raise trainer.patience or set it to null.")
        else:
            progress.extend()
            self.folder.remove("summary.json", "curves.json", "report.html")
        options = self.step.tables.options.values()
        rules = [table.optimizer for table in options if not table.frozen]
        for text in dict.fromkeys(text for rule in rules for text in rule.warnings(self._total)):
            warn(text)
        if "valid" not in self._held_out and self._epoch:
            warn("The data has no validation split, so the run keeps its last weights.")

    def _log_training(self, **more: Any) -> None:
        progress = self._progress
        train = {
            "loss": progress.recent.mean_loss,
            "lr_factor": self.step.lr_factor(progress.step),
            "rows_per_second": progress.recent.rows_per_second,
        }
        values: dict[str, Any] = {"train": train, "tables": self.step.tables.statistics()}
        if self.step.growing is not None:
            values["growing"] = self.step.maps.statistics(recent=True)
        self._log(**values | more)
        progress.recent = StepTotals()

    def _log(self, **values: Any) -> None:
        step = self._progress.step
        epoch = {"epoch": step / self._epoch} if self._epoch else {}
        line = {"step": step, **epoch, **values}
        self._metrics_log.write(line)
        if self.mirror:
            self.mirror(line)

    def _validate_if_due(self) -> bool:
        progress, step = self._progress, self._progress.step
        scheduled = step % self._eval_every == 0
        due = scheduled or step >= self._total
        if not due or step == progress.validated_step or "valid" not in self._held_out:
            return False
        result = self._validate()
        validation = Validation(step, result.metrics, result.watched, result.score, scheduled)
        progress.validations.append(validation)
        progress.validated_step = step
        self.step.follow(progress.scores(self._settings.min_gain))
        self._log(valid=result.metrics)
        is_best = progress.best() is validation
        say(f"step {step:,}  valid  {figures(result.metrics)}{'  (best)' * is_best}")
        if is_best:
            self._save(wait=False)
        return True

    def _validate(self) -> Evaluation:
        """Measure the validation split, and score it by `trainer.watch` if that is set."""
        with self.step.average.in_place():
            result, name = self._evaluate("valid")[0], self._settings.watch
        if name is None:
            return result
        problem = "is undefined on the validation split, as AUC is where all labels are alike."
        require(name in result.metrics, "trainer.watch", name, problem)
        score = self.step.objective.directions()[name] * result.metrics[name]
        return replace(result, watched=name, score=score)

    def _evaluate(self, split: str) -> tuple[Evaluation, Evaluation | None]:
        """With events arriving as they happened; and with none, where that is another thing."""
        if isinstance(objective := self.step.objective, Retrieval) and objective.replay:
            return self._replayed(objective.replay, split)
        live = self._measure(split, split)
        if FROZEN[split] not in self._held_out:
            return live, None
        frozen = self._measure(split, FROZEN[split])
        counts = bool(self.data.encoder.transforms.schema.counters)
        return live.with_groups_of(frozen) if counts else live, frozen

    def _replayed(self, replay: Replay, split: str) -> tuple[Evaluation, Evaluation | None]:
        def measure(frozen: bool) -> Evaluation:
            paced = self.step.stopping.until_stopped
            places = replay.places(self.step.model, rows, split, frozen, paced=paced)
            return replay.evaluation(places, rows, counts, frozen)

        loader = self._held_out[split]
        assert isinstance(loader, Loader)
        with distributed.activity("evaluating"):
            rows, counts = replay.sample(loader.data, split)
            return measure(False), measure(True) if split == "test" else None

    def _measure(self, split: str, rows: str) -> Evaluation:
        step = self.step
        batches = step.stopping.until_stopped(on_device(self._held_out[rows], step.device))
        with distributed.activity("evaluating"):
            result = step.objective.evaluate(step.model, batches, split)
        if not math.isfinite(result.score):
            raise DivergedError(f"The model's outputs on the {split} split are not finite")
        if result.collapsed != self._collapsed:
            result.warn_if_collapsed(f"the {split} split")
        self._collapsed = result.collapsed
        return result

    def _save(self, wait: bool = True) -> None:
        self._metrics_log.sync()
        self._checkpoints.save(self._progress, wait)

    def _results(self) -> dict[str, Any]:
        """Put the best weights in place, and tell how far training went."""
        progress, settings = self._progress, self._settings
        best = self._checkpoints.load_best(progress)
        results: dict[str, Any] = {
            "steps": progress.step,
            "epochs": progress.step / (self._epoch or 1),
            "stopped_early": progress.step < self._total,
            "best_step": best.step if best else progress.step,
        }
        if results["stopped_early"]:
            missed = f"gain above {settings.min_gain:g}" if settings.min_gain else "new best"
            say(f"Stopped early: no {missed} in {settings.patience} validations.")
        say(f"{'Best' if best else 'Last'} weights: step {results['best_step']:,}.")
        if best:
            results |= {"watched": best.watched, "score": best.score, "valid": best.metrics}
            say(f"valid  {figures(best.metrics)}")
        return results

    def _finish(self) -> dict[str, Any]:
        """Test the best weights, write `curves.json` and `summary.json`, and publish."""
        self._save()
        results, overall = self._results(), self._progress.overall
        self.step.average.adopt()
        if self.step.growing is not None:
            results["growing"] = self.step.maps.statistics()
            say(_growth_table(results["growing"]))
        if self._held_out:
            split = "test" if "test" in self._held_out else "valid"
            measured, frozen = self._evaluate(split)
            self.folder.write_json("curves.json", {"part": split, "tasks": measured.curves})
            if split == "test":
                results["test"] = measured.metrics
                say(f"test   {figures(measured.metrics)}")
            if split == "test" and frozen is not None:
                results[FROZEN["test"]] = frozen.metrics
                say(f"frozen {figures(frozen.metrics)}  (the test split, if no events arrive)")
        timing = {"rows_per_second": overall.rows_per_second, "seconds": overall.seconds}
        results |= distributed.broadcast(timing, 0)
        results |= {"world_size": distributed.world_size(), "run_dir": str(self.folder.path)}
        written = results | self.data.facts
        if self.writes_summary:
            written = self.folder.write_json("summary.json", written, indent=2)
        if self.publishes_last and self._publisher and self._may_publish(self._publisher):
            if self._published != results["best_step"]:
                self._publisher.publish(results["best_step"])
            say(f"Published step {results['best_step']:,} to {self._publisher.folder}.")
        return written


def _growth_table(tables: Mapping[str, Mapping[str, float]]) -> str:
    header = ["growing table", "ids", "full", "admitted", "evicted", "lookups on row 0"]
    cells = "{ids:,} {occupancy:.0%} {admissions:,} {evictions:,} {row_0_share:.1%}"
    rows = [[name, *cells.format(**its).split()] for name, its in tables.items()]
    return "\n".join(aligned([header, *rows]))
