"""The settings of the loop and of its checkpoints."""

import math
from dataclasses import dataclass, field
from typing import Literal

from recsys.errors import require, require_one_of

ENDLESS = 2**62
"""Steps, where nobody knows how many there will be."""
_DEFAULT_EPOCHS = 10


@dataclass(frozen=True)
class TrainerSettings:
    """The training loop."""

    batch_size: int = 1024
    """Rows in a step, over all ranks together."""
    micro_batches: int = field(default=1, kw_only=True)
    """Run the dense model on this many parts of a batch in turn, with the same result."""
    epochs: int | None = None
    """The most passes over the training split. Unset: 10, or no limit if `max_steps` is set."""
    max_steps: int | None = None
    """The most steps."""
    eval_every: int | None = None
    """Steps between validations. Unset: one epoch."""
    patience: int | None = 3
    """Stop after this many validations in a row with no new best. Null: never stop early."""
    watch: str | None = field(default=None, kw_only=True)
    """The validation metric that says what is best. Unset: AUC, RMSE or the first recall."""
    min_gain: float = field(default=0.0, kw_only=True)
    """For `patience` and `schedule=plateau`, a new best must lead the last by more than this."""
    refit: bool | None = field(default=None, kw_only=True)
    """After measuring, train on the held-out rows too. Unset: if a `time` split took them all."""
    order: Literal["auto", "shuffled", "time"] = field(default="auto", kw_only=True)
    """Of each epoch's examples. `auto`: by time with counters, unless a table has weight decay."""
    restart_tables: bool | None = field(default=None, kw_only=True)
    """Begin each epoch with fresh tables. Unset: where `order=auto` goes by time, if it can."""
    average: bool | float = field(default=False, kw_only=True)
    """Validate and export a moving average of all weights, with this decay a step. `true` spans
    about an epoch, and at most 1,000 steps."""
    allow_lr_change: bool = field(default=False, kw_only=True)
    """Let a run continue with other learning rates or another schedule."""
    clip_grad_norm: float | None = None
    """Scale the dense weights' gradient down to this norm when it is larger."""
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"
    """`tf32` rounds the factors of the dense model's matrix products on a GPU, and `bf16` trains
    it under autocast. Its weights and evaluation stay in fp32. `auto`: `tf32` where the GPU has
    it, and otherwise `fp32`."""
    compile: bool = field(default=False, kw_only=True)
    """Run the dense model's training steps through `torch.compile`. It is slow to start."""
    log_every: int = 50
    """Steps between the training lines of `metrics.jsonl`."""
    progressive_rows: int = field(default=100_000, kw_only=True)
    """The latest rows of a stream, whose progressive metrics those lines report."""
    profile: bool = False
    """Trace a few steps with the torch profiler and print where their time goes."""

    def __post_init__(self) -> None:
        _require_counts(self, "batch_size", "micro_batches", "epochs", "max_steps", "eval_every")
        _require_counts(self, "patience", "log_every", "progressive_rows")
        parts = self.micro_batches
        require(parts <= self.batch_size, "micro_batches", parts, "must not exceed batch_size")
        require(0 <= self.min_gain < math.inf, "min_gain", self.min_gain, "must be 0 or more")
        norm = self.clip_grad_norm
        require(norm is None or 0 < norm < math.inf, "clip_grad_norm", norm, "must be above 0")
        usable = self.average is True or 0 <= self.average < 1
        require(usable, "average", self.average, "must be true, false or a decay below 1")
        require_one_of("order", self.order, ("auto", "shuffled", "time"))
        require_one_of("precision", self.precision, ("auto", "fp32", "tf32", "bf16"))

    def total_steps(self, steps_per_epoch: int | None) -> int:
        """The length of a run that does not stop early. A stream has no epochs."""
        if steps_per_epoch is None:
            return self.max_steps or ENDLESS
        if self.epochs is None and self.max_steps is not None and steps_per_epoch:
            return self.max_steps
        steps = (self.epochs or _DEFAULT_EPOCHS) * steps_per_epoch
        return min(steps, self.max_steps or steps)


@dataclass(frozen=True)
class CheckpointSettings:
    """When to save. A run also saves at each new best, at its end and when it is told to stop."""

    every: int | None = None
    """Steps between checkpoints. Unset: at each validation, and at least every 15 minutes."""
    keep: int = 3
    """How many of the newest checkpoints stay. The best one stays as well."""
    buffer_gb: float | None = None
    """RAM on each rank, in GiB, for the copy that is written while training goes on. Unset: up to
    a quarter of what is free."""

    def __post_init__(self) -> None:
        size = self.buffer_gb
        require(size is None or 0 <= size < math.inf, "buffer_gb", size, "must be 0 or more")
        _require_counts(self, "every", "keep")


def _require_counts(settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        require(value is None or value >= 1, key, value, "must be 1 or more")
