"""The learning-rate schedule, shared by tables and dense weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal

from recsys.errors import require, require_one_of

Scores = Sequence[tuple[int, float]]
"""The step of each validation so far and its score, of which higher is better."""

_KEYS_USED = {
    "constant": (),
    "step": ("every", "gamma"),
    "cosine": ("decay_steps", "final"),
    "polynomial": ("decay_steps", "final", "power"),
    "plateau": ("gamma", "final", "patience"),
}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay. It multiplies each optimizer's own `lr`."""

    kind: Literal["constant", "step", "cosine", "polynomial", "plateau"] = "constant"
    """The decay after the warm-up."""
    warmup_steps: int = 0
    """Step `t` of the warm-up uses the factor `t / warmup_steps`."""
    every: int = 1000
    """`step`: the steps between drops."""
    gamma: float = 0.5
    """`step`, `plateau`: the factor of each drop."""
    decay_steps: int | None = None
    """`cosine`, `polynomial`: the length of the decay; by default the rest of the run."""
    final: float = 0.0
    """`cosine`, `polynomial`: the factor once the decay is over. `plateau`: the least factor."""
    power: float = 2.0
    """`polynomial`: the exponent; 1 is a straight line."""
    patience: int = 1
    """`plateau`: drop after this many validations in a row with no new best."""

    def __post_init__(self) -> None:
        require_one_of("kind", self.kind, _KEYS_USED)
        require(self.warmup_steps >= 0, "warmup_steps", self.warmup_steps, "must be 0 or more.")
        require(self.every >= 1, "every", self.every, "must be 1 or more.")
        require(0 < self.gamma <= 1, "gamma", self.gamma, "must be above 0 and at most 1.")
        length_ok = self.decay_steps is None or self.decay_steps >= 1
        require(length_ok, "decay_steps", self.decay_steps, "must be 1 or more.")
        require(0 <= self.final <= 1, "final", self.final, "must be from 0 to 1.")
        require(self.power > 0, "power", self.power, "must be above 0.")
        require(self.patience >= 1, "patience", self.patience, "must be 1 or more.")
        for field in fields(self):
            kinds = [kind for kind, keys in _KEYS_USED.items() if field.name in keys]
            value = getattr(self, field.name)
            if kinds and self.kind not in kinds:
                problem = f"a {self.kind} schedule has no use for it. Choose {' or '.join(kinds)}."
                require(value == field.default, field.name, value, problem)

    def factor(self, step: int, total_steps: int, scores: Scores = ()) -> float:
        """For training step `step`, counted from 1. The first step of the decay has factor 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = step - 1 - self.warmup_steps
        if self.kind == "constant":
            return 1.0
        if self.kind == "plateau":
            return max(self.final, self.gamma ** self._drops(scores))
        if self.kind == "step":
            return self.gamma ** (done // self.every)
        progress = min(1, done / (self.decay_steps or max(1, total_steps - self.warmup_steps)))
        if self.kind == "cosine":
            left = (1 + math.cos(math.pi * progress)) / 2
        else:
            left = (1 - progress) ** self.power
        return self.final + (1 - self.final) * left

    def _drops(self, scores: Scores) -> int:
        best, stalled, drops = -math.inf, 0, 0
        for step, score in scores:
            stalled = 0 if score > best or step <= self.warmup_steps else stalled + 1
            best = max(best, score)
            if stalled == self.patience:
                stalled, drops = 0, drops + 1
        return drops
