"""Training on a stream: each batch is scored and then trained on, and rows may be slow to come."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from recsys import distributed
from recsys.batch import Batch
from recsys.checkpoint.events import EVENTS, event_parts, with_events
from recsys.checkpoint.load import LocalShards, load_whole, read_together
from recsys.checkpoint.manifest import Checkpoint
from recsys.data.loading.loader import Loader
from recsys.data.progress import printable
from recsys.data.stream.events import Described
from recsys.data.stream.files import FileSource
from recsys.data.stream.stream import Stream
from recsys.distributed import say, warn
from recsys.errors import UserError
from recsys.inference.evaluation import Evaluation, figures
from recsys.metrics.progressive import Progressive, ProgressiveRecall
from recsys.models.outputs import evaluating
from recsys.training.objectives.ranking import checked_outputs
from recsys.training.objectives.retrieval import Retrieval
from recsys.training.objectives.stream_retrieval import StreamRetrieval
from recsys.training.settings import TrainerSettings
from recsys.training.step import Phase
from recsys.training.stopping import Stopped
from recsys.training.trainer import Trainer

_SECONDS_BETWEEN_LINES = 10.0
_LOOKS_BETWEEN_TRIES = 50
"""At the folder, before a publication that failed is tried again. Ranks share no clock."""
_POSITION = "stream.position"


@dataclass
class StreamTrainer(Trainer):
    """The training loop of a stream, with progressive validation."""

    data: Stream

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = self._settings
        if settings.min_gain or settings.patience not in (None, TrainerSettings.patience):
            warn("A stream never stops early, so trainer.patience and min_gain do nothing.")
        objective, window = self.step.objective, settings.progressive_rows
        self._progressive: Progressive | ProgressiveRecall
        self._retrieval = None
        if isinstance(objective, Retrieval) and self.data.events:
            self._retrieval = StreamRetrieval(objective, self.data.events)
            self._progressive = ProgressiveRecall(objective.top_k, window)
        else:
            self._progressive = Progressive(self.data.features.tasks, window)
        self._source = FileSource(self.data.settings, self.data.encoder)
        self._said_at = time.monotonic()
        self._checkpoints.others.append(self)
        if self._publisher:
            self._publisher.events = self.data.events

    def snapshot(self) -> tuple[dict[str, LocalShards], dict[str, Any]]:
        """What a checkpoint holds of the stream: its position, its metrics and its events."""
        matrix, values = self._source.position()
        tensors = {f"progressive.{name}": it for name, it in self._progressive.state().items()}
        tensors[_POSITION] = torch.from_numpy(matrix)
        parts, more = event_parts(self.data.events) if self.data.events else ({}, {})
        parts |= {key: LocalShards.whole(tensor) for key, tensor in tensors.items()}
        return parts, {"stream": values} | more

    def restore(self, checkpoint: Checkpoint) -> None:
        keys = {name: f"progressive.{name}" for name in self._progressive.state()}
        stored = load_whole([*keys.values(), _POSITION], checkpoint)
        if events := self.data.events:
            cells = checkpoint.values[EVENTS]["cells"]
            read_together(lambda: events.restore(with_events(events.encoder, checkpoint), cells))
        self._progressive.load({name: stored[key] for name, key in keys.items()})
        self._source.seek(stored[_POSITION].numpy(), checkpoint.values["stream"])

    def _batches(self, phase: Phase) -> Iterator[tuple[int, Batch, Batch | None]]:
        step, seed, looks = self.step, self.identity["seed"], 0
        coming = self.data.batches(self._source, step.settings.batch_size, seed)
        step.model.train()
        while self._progress.step < self._total:
            try:
                with phase("waiting for data"):
                    found = next(coming)
            except StopIteration:
                return
            except UserError as error:
                if not self._progress.step:
                    raise
                self._save()
                way_on = (
                    f"Once that is mended, run_dir={self.folder.path} goes on with the next row."
                )
                raise UserError(f"{error} {way_on}") from None
            if found is None:
                self._wait(looks)
            else:
                done = self._progress.step
                loader = self.data.loader(found.rows, step.settings.batch_size, seed)
                with phase("scoring the batch"), evaluating(step.model), step.average.in_place():
                    self._score(found, loader, done)
                if self._retrieval:
                    loader = self._retrieval.training_loader(found, loader)
                yield done + 1, loader.batch(done).uploaded(step.device), None
            looks = looks + 1 if found is None else 0

    def _score(self, found: Described, loader: Loader, done: int) -> None:
        model = self.step.model
        if isinstance(self._progressive, Progressive):
            batch = replace(loader, unknown_rate=0).batch(done).uploaded(self.step.device)
            self._progressive.add(
                checked_outputs(model(batch), batch, batch.labels.shape[1]), batch
            )
        elif self._retrieval:
            places = self._retrieval.places(model, found, done, self.step.device)
            self._progressive.add(places, len(found.rows))
            self._retrieval.events.encoder.transforms.popularity_window = self._progressive.best()

    def _evaluate(self, split: str) -> tuple[Evaluation, Evaluation | None]:
        if self._retrieval is None:
            return super()._evaluate(split)
        with distributed.activity("evaluating"):
            return self._retrieval.evaluate(
                self.step.model, str(self.data.settings.test_path)
            ), None

    def _wait(self, looks: int) -> None:
        """All ranks vote on, so no collective waits for longer than a look at the folder."""
        if self._progress.step and looks % _LOOKS_BETWEEN_TRIES == 0:
            self._publish()
        if self._progress.step and not looks:
            self._say_latest(" Waiting for rows.")
        vote = self.step.stopping.start_vote()()
        if vote.signal:
            raise Stopped(vote.signal)
        if vote.save_overdue:
            self._save(wait=False)
        self._clock = time.perf_counter()

    def _log_training(self, **more: Any) -> None:
        super()._log_training(progressive=self._progressive.of_latest(), **more)
        if time.monotonic() > self._said_at + _SECONDS_BETWEEN_LINES:
            self._say_latest()

    def _say_latest(self, more: str = "") -> None:
        name, self._said_at = self._source.position()[1]["file"], time.monotonic()
        latest = figures(self._progressive.of_latest())
        say(f"step {self._progress.step:,}  progressive  {latest}  in {printable(name)}.{more}")

    def _results(self) -> dict[str, Any]:
        progress, position = self._progress, self._source.position()[1]
        whole = self._progressive.of_all()
        say(f"Last weights: step {progress.step:,}.\nprogressive  {figures(whole)}")
        steps = {"steps": progress.step, "stopped_early": False, "best_step": progress.step}
        skipped = {key: it for key, it in position.items() if key.startswith("skipped_") and it}
        return steps | {"progressive": whole, "files": position["files"]} | skipped

    def _finish(self) -> dict[str, Any]:
        if self._progress.recent.rows:
            self._log_training(tables={})
        return super()._finish()
