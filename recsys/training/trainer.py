"""The training loop."""

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torchrec.distributed import DistributedModelParallel

from recsys import comm
from recsys.batch import Batch
from recsys.data.loader import Loader
from recsys.data.vocabulary import Carried
from recsys.errors import UserError
from recsys.optim import Schedule
from recsys.seeding import derive_key
from recsys.sharding import ShardedTables
from recsys.training.allocator import keep_freed_memory
from recsys.training.checkpoint.keeper import Keeper
from recsys.training.checkpoint.manifest import Checkpoint
from recsys.training.checkpoint.store import Saveable
from recsys.training.checkpoint.warm_start import warm_start
from recsys.training.dense import DenseOptimizer, MakeOptimizer
from recsys.training.display import Display, figures, say, warn
from recsys.training.folder import RunFolder
from recsys.training.journal import Journal
from recsys.training.objectives import Evaluation, Objective
from recsys.training.pipeline import on_device, with_next
from recsys.training.profiling import StepProfiler
from recsys.training.progress import Progress, Tally, Validation
from recsys.training.settings import CheckpointSettings, TrainerSettings
from recsys.training.signals import StopRequest

_EVALUATION_BATCHES_BETWEEN_VOTES = 16


class _Vote(NamedTuple):
    """What all ranks agree on, once a step."""

    loss: float
    signal: int
    save_overdue: bool


class _Stopped(Exception):
    """All ranks have agreed to obey a signal, whose number is the argument."""


class Trainer:
    """Trains a sharded model in a run folder. All ranks must call every method.

    `identity` holds the settings that may not change when the run continues. `encoder` is saved
    with each checkpoint.
    """

    def __init__(
        self,
        *,
        model: DistributedModelParallel,
        objective: Objective,
        train: Loader,
        valid: Loader | None,
        test: Loader | None,
        make_optimizer: MakeOptimizer,
        schedule: Schedule,
        settings: TrainerSettings,
        checkpoint: CheckpointSettings,
        folder: RunFolder,
        identity: Mapping[str, Any],
        encoder: Saveable | None = None,
    ) -> None:
        self._model, self._objective, self._schedule = model, objective, schedule
        self._train = train
        self._parts = {name: part for name, part in (("valid", valid), ("test", test)) if part}
        self._settings, self._folder = settings, folder
        self._device = torch.device(model.device)
        if self._device.type == "cpu":
            keep_freed_memory()
        self._tables = ShardedTables(model)
        parameters = self._tables.dense_parameters()
        self._dense = DenseOptimizer(parameters, make_optimizer, settings.clip_grad_norm)
        identity = {**identity, "trainer.batch_size": settings.batch_size}
        self._keeper = Keeper(folder, checkpoint, self._tables, self._dense, identity, encoder)
        self._total = settings.total_steps(train.steps_per_epoch)
        self._eval_every = settings.eval_every or train.steps_per_epoch
        self._progress = Progress()
        self._resumed = False
        self._stop = StopRequest()
        self._profiler = StepProfiler(folder.path, self._device, steps=0)

    def resume(self) -> bool:
        """Load the run's newest good checkpoint. False if it has none."""
        progress = self._keeper.resume()
        self._progress = progress or Progress()
        self._resumed = True
        if progress:
            say(f"Continuing {self._folder.path} from step {progress.step:,}.")
        return progress is not None

    def warm_start(self, source: Checkpoint, carried: Mapping[str, Carried]) -> None:
        """Begin with another run's weights and state. `carried` maps its rows to this run's."""
        say(warm_start(source, carried, self._tables, self._dense, self._keeper.identity))

    def fit(self, about: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Train to the end, leave the best weights in the model and return the summary.

        SIGTERM or Ctrl-C saves at the next step and raises `SystemExit`.
        """
        if not self._resumed:
            self.resume()
        self._resumed = False
        self._prepare()
        with Journal(self._folder.path, self._progress) as self._journal, self._stop:
            try:
                self._loop()
                return self._finish(about or {})
            except _Stopped as stopped:
                self._save()
                say(
                    f"Stopped by {signal.Signals(stopped.args[0]).name} and saved at step "
                    f"{self._progress.step:,}. Continue with run_dir={self._folder.path}"
                )
                comm.gather_objects(None)  # A launcher may end rank 0 once another has left.
                raise SystemExit(128 + stopped.args[0]) from None

    def train_steps(self, steps: int) -> None:
        """Take bare steps, with no validation, log or checkpoint. For benchmarks."""
        for batch, upcoming in self._batches(self._progress.step + steps):
            self._step(batch, upcoming)

    def _loop(self) -> None:
        progress = self._progress
        self._validate_if_due()  # The last job may have stopped just before it, or during it.
        if self._is_over():
            return
        with Display(progress.step, self._total) as display, self._profiler:
            clock = time.perf_counter()
            for batch, upcoming in self._batches(self._total):
                step = progress.step + 1
                pause = step % self._eval_every == 0 or step == self._total
                logged = pause or step % self._settings.log_every == 0
                if logged:
                    self._tables.measure_next_step()
                vote = self._step(batch, upcoming)

                seconds = time.perf_counter() - clock
                progress.recent.add(vote.loss, batch.total_rows, seconds)
                progress.overall.add(vote.loss, batch.total_rows, seconds)
                display.advance(step, vote.loss, batch.total_rows, seconds, pause)
                self._profiler.step()
                if logged:
                    self._log_training()
                if vote.signal:
                    raise _Stopped(vote.signal)
                if self._validate_if_due() and self._is_over():
                    return
                if self._keeper.is_due(step, pause, vote.save_overdue):
                    self._save()
                clock = time.perf_counter()

    def _step(self, batch: Batch, upcoming: Batch | None) -> _Vote:
        step, phase = self._progress.step + 1, self._profiler.phase
        factor = self._schedule.factor(step, self._total)
        self._tables.scale_lr(factor)
        self._dense.scale_lr(factor)
        self._seed_torch(batch)
        bf16 = self._settings.precision == "bf16"
        with phase("forward"), torch.autocast(self._device.type, torch.bfloat16, enabled=bf16):
            loss = self._objective.loss(self._model, batch)
        count = self._start_vote(loss)
        if upcoming is not None:
            with phase("starting the next id exchange"):
                self._tables.prefetch(upcoming.ids)
        with phase("agreeing on the loss"):
            vote = count()
        if not math.isfinite(vote.loss):
            raise self._diverged(f"The loss of step {step:,} is {vote.loss}")
        with phase("backward, with the tables' update"):
            loss.backward()
        with phase("dense update"):
            self._dense.step()
        self._progress.step = step
        return vote

    def _batches(self, stop: int) -> Iterator[tuple[Batch, Batch | None]]:
        self._model.train()
        pairs = with_next(on_device(self._train.batches(self._progress.step, stop), self._device))
        while True:
            with self._profiler.phase("waiting for data"):
                pair = next(pairs, None)
            if pair is None:
                return
            yield pair

    def _seed_torch(self, batch: Batch) -> None:
        """Our layers use `batch.key`. This lets a user's own `nn.Dropout` continue exactly too."""
        seed = derive_key(batch.key, batch.offset)
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _start_vote(self, loss: torch.Tensor | None = None) -> Callable[[], _Vote]:
        """The loop's one collective. Signals and clocks differ between ranks; this does not."""
        number = self._stop.number
        mine = [0.0, number == signal.SIGTERM, number == signal.SIGINT, self._keeper.is_overdue()]
        votes = torch.tensor(mine, dtype=torch.float64, device=self._device)
        if loss is not None:
            votes[0] = loss.detach()
        summed = comm.start_sum(votes)

        def count() -> _Vote:
            total, terminate, interrupt, overdue = summed().tolist()
            number = signal.SIGTERM if terminate else signal.SIGINT if interrupt else 0
            return _Vote(total / comm.world_size(), number, overdue > 0)

        return count

    def _diverged(self, symptom: str) -> UserError:
        return UserError(
            f"{symptom}, so training stopped before the next update. Start a new run with a lower "
            "optimizer.lr or dense_optimizer.lr, with warm-up, or with trainer.clip_grad_norm."
        )

    def _is_over(self) -> bool:
        progress = self._progress
        return progress.step >= self._total or progress.out_of_patience(self._settings.patience)

    def _prepare(self) -> None:
        progress = self._progress
        if progress.step >= self._total:
            say("Nothing is left to train. To go on, raise trainer.epochs or trainer.max_steps.")
        elif self._is_over():
            say("This run has stopped early. To go on, raise trainer.patience or set it to null.")
        else:
            progress.extend()
            self._folder.remove("summary.json", "curves.json", "report.html")
            if self._settings.profile:
                steps = self._total - progress.step
                self._profiler = StepProfiler(self._folder.path, self._device, steps)
        options = self._tables.options.values()
        rules = [table.optimizer for table in options if not table.frozen]
        for text in dict.fromkeys(text for rule in rules for text in rule.warnings(self._total)):
            warn(text)
        if "valid" not in self._parts:
            warn("The data has no validation part, so the run keeps its last weights.")

    def _log_training(self) -> None:
        progress = self._progress
        train = {
            "loss": progress.recent.mean_loss,
            "lr_factor": self._schedule.factor(progress.step, self._total),
            "rows_per_second": progress.recent.rows_per_second,
        }
        self._log(train=train, tables=self._tables.statistics())
        progress.recent = Tally()

    def _log(self, **values: Any) -> None:
        step = self._progress.step
        self._journal.write({"step": step, "epoch": step / self._train.steps_per_epoch, **values})

    def _validate_if_due(self) -> bool:
        progress, step = self._progress, self._progress.step
        scheduled = step % self._eval_every == 0
        due = scheduled or step >= self._total
        if not due or step == progress.validated_step or "valid" not in self._parts:
            return False
        result = self._evaluate("valid")
        validation = Validation(step, result.metrics, result.watched, result.score, scheduled)
        progress.validations.append(validation)
        progress.validated_step = step
        self._log(valid=result.metrics)
        is_best = progress.best() is validation
        say(f"step {step:,}  valid  {figures(result.metrics)}{'  (best)' * is_best}")
        if is_best:
            self._save()
        return True

    def _evaluate(self, part: str) -> Evaluation:
        batches = self._until_stopped(on_device(self._parts[part], self._device))
        result = self._objective.evaluate(self._model, batches, part)
        if not math.isfinite(result.score):
            raise self._diverged(f"The model's outputs on the {part} part are not finite")
        return result

    def _until_stopped(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A long evaluation must not use up the seconds that a launcher allows for saving."""
        for index, batch in enumerate(batches, start=1):
            due = index % _EVALUATION_BATCHES_BETWEEN_VOTES == 0
            if due and (number := self._start_vote()().signal):
                raise _Stopped(number)
            yield batch

    def _save(self) -> None:
        self._journal.sync()
        self._keeper.save(self._progress)

    def _finish(self, about: Mapping[str, Any]) -> dict[str, Any]:
        progress = self._progress
        self._save()
        best = self._keeper.load_best(progress)
        summary: dict[str, Any] = {
            "steps": progress.step,
            "epochs": progress.step / self._train.steps_per_epoch,
            "stopped_early": progress.step < self._total,
            "best_step": best.step if best else progress.step,
        }
        if summary["stopped_early"]:
            say(f"Stopped early: no new best in {self._settings.patience} validations.")
        say(f"{'Best' if best else 'Last'} weights: step {summary['best_step']:,}.")
        if best:
            summary |= {"watched": best.watched, "valid": best.metrics}
            say(f"valid  {figures(best.metrics)}")
        if self._parts:
            part = "test" if "test" in self._parts else "valid"
            result = self._evaluate(part)
            self._folder.write_json("curves.json", {"part": part, "tasks": result.curves})
            if part == "test":
                summary["test"] = result.metrics
                say(f"test   {figures(result.metrics)}")
        timing = {
            "rows_per_second": progress.overall.rows_per_second,
            "seconds": progress.overall.seconds,
        }
        summary |= comm.gather_objects(timing)[0]
        summary |= {"world_size": comm.world_size(), "run_dir": str(self._folder.path), **about}
        return self._folder.write_json("summary.json", summary, indent=2)
