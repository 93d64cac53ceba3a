"""One training step: forward, the ranks' vote, backward with the tables' update, dense update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import DistributedModelParallel

from recsys import distributed
from recsys.batch import Batch
from recsys.data.loading.loader import Loader
from recsys.growing.id_maps import IdMaps
from recsys.growing.tables import GrowingTables
from recsys.optim import Schedule
from recsys.optim.schedule import Scores
from recsys.seeding import derive_key
from recsys.sharding import ShardedTables
from recsys.training.average import DenseAverage
from recsys.training.compiling import CompiledForward
from recsys.training.dense import DenseOptimizer, MakeOptimizer
from recsys.training.device import chosen_precision, keep_freed_memory, on_device, tf32, with_next
from recsys.training.divergence import HaltFlag, StepLoss
from recsys.training.micro_batches import MicroBatches
from recsys.training.muon import hidden_matrices
from recsys.training.objectives import Objective
from recsys.training.settings import TrainerSettings
from recsys.training.stopping import Stopping, Vote

Phase = Callable[[str], AbstractContextManager[Any]]
"""Marks a part of the step by name, for a profiler."""


@dataclass(kw_only=True)
class TrainingStep:
    """Changes the model, and writes nothing. All ranks must call every method."""

    model: DistributedModelParallel
    objective: Objective
    loader: Loader | None
    """None for a stream."""
    make_optimizer: MakeOptimizer
    schedule: Schedule
    settings: TrainerSettings
    growing: GrowingTables | None = None

    def __post_init__(self) -> None:
        self.maps = self.growing.maps if self.growing else IdMaps({})
        self.device = torch.device(self.model.device)
        if self.device.type == "cpu":
            keep_freed_memory()
        self.tables, settings = ShardedTables(self.model), self.settings
        hidden = hidden_matrices(self.model, len(self.model.module.inputs.features.tasks))
        self.optimizer = DenseOptimizer(
            self.tables.dense_parameters(), self.make_optimizer, settings.clip_grad_norm, hidden
        )
        self.average = DenseAverage(self.model, self.tables.dense_state(), settings.average)
        self._scores: Scores = ()
        self.stopping = Stopping(self.device)
        self.steps_per_epoch = None if self.loader is None else self.loader.steps_per_epoch
        self.total = settings.total_steps(self.steps_per_epoch)
        is_tf32 = chosen_precision(settings.precision, self.device) == "tf32"
        self._tf32 = tf32 if is_tf32 else nullcontext
        self._compiled: Callable[[Batch], AbstractContextManager[Any]] = nullcontext
        if settings.compile:
            self._compiled = CompiledForward(self.model.module, settings.batch_size).in_place
        self._halt = None
        if self.device.type == "cuda" and distributed.world_size() == 1 and self.optimizer.can_halt:
            flag = HaltFlag(self.device)
            if self.tables.halt_on(flag.value):
                self.optimizer.halt_on(flag.value)
                self._halt = flag

    def batches(
        self, done: int, last: int, phase: Phase = nullcontext
    ) -> Iterator[tuple[int, Batch, Batch | None]]:
        """The arguments of `take` for the steps after `done`, up to `last`."""
        assert self.loader is not None
        self.model.train()
        pairs = with_next(on_device(self.loader.batches(done, last), self.device))
        for number in range(done + 1, last + 1):
            with phase("waiting for data"):
                batch, upcoming = next(pairs)
            yield number, batch, upcoming

    def take(
        self, number: int, batch: Batch, upcoming: Batch | None = None, phase: Phase = nullcontext
    ) -> tuple[StepLoss, Vote]:
        """Train on `batch` as step `number`, counted from 1. `upcoming` is the next one's.

        A loss that isn't finite changes no weight, nor does any later step. Where a GPU sees to
        that, the host doesn't wait: the caller must read the loss before it stores any weights.
        """
        if self.growing is not None:
            # The next batch has no rows yet, and a map that ran ahead would spoil a checkpoint.
            with phase("admitting ids"):
                batch, upcoming = self.growing.admit(batch), None
        epochs, within = divmod(number - 1, self.steps_per_epoch or number)
        if self.settings.restart_tables and epochs and not within:
            self.tables.start_over()
        factor = self.lr_factor(number)
        self.tables.scale_lr(factor)
        if self.settings.restart_tables and self.steps_per_epoch:
            # Each epoch is then a training of its own, whose noise should die down before it ends.
            factor *= min(1, 2 * (1 - within / self.steps_per_epoch))
        self.optimizer.scale_lr(factor)
        loss, backward = self._forward(batch, phase)
        later = self._halt.watch(loss) if self._halt else None
        count = self.stopping.start_vote(None if later else loss)
        if upcoming is not None:
            with phase("announcing the next ids"):
                self.tables.announce(upcoming.ids)
        with phase("agreeing on the loss"):
            vote = count()
        result = StepLoss(number, later or vote.loss)
        if later is None:
            result.read()
        if upcoming is not None:
            with phase("starting the next id exchange"):
                self.tables.prefetch(upcoming.ids)
        with phase("backward, with the tables' update"), self._tf32():
            backward()
        with phase("dense update"):
            self.optimizer.step()
            self.average.add()
        return result, vote

    def follow(self, scores: Scores) -> None:
        """Tell the schedule of all validations so far."""
        self._scores = scores

    def lr_factor(self, number: int) -> float:
        return self.schedule.factor(number, self.total, self._scores)

    def _forward(self, batch: Batch, phase: Phase) -> tuple[Tensor, Callable[[], None]]:
        """The loss, and the rest of the backward pass, which updates the tables."""
        if self.settings.micro_batches == 1:
            loss = self._loss(batch, phase)
            return loss, loss.backward
        passes, losses = MicroBatches(self.model, batch, self.settings.micro_batches), []
        for part in passes:
            loss = self._loss(part, phase)
            with phase("backward of a micro-batch"), self._tf32():
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(), passes.update_tables

    def _loss(self, batch: Batch, phase: Phase) -> Tensor:
        self._seed_torch(batch)
        autocast = torch.autocast(
            self.device.type, torch.bfloat16, self.settings.precision == "bf16"
        )
        with phase("forward"), self._tf32(), autocast, self._compiled(batch):
            return self.objective.loss(self.model, batch)

    def _seed_torch(self, batch: Batch) -> None:
        """Our layers use `batch.key`. This lets a user's own `nn.Dropout` continue exactly too."""
        seed = derive_key(batch.key, batch.offset)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
