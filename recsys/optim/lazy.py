"""What idle steps do to a row, applied when the row is next read.

Each row notes on a clock when it was last updated. `Lazy` wraps a rule into one whose states
include those clocks, so the update kernels need not know of them.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys.kernels.rules.program import Bound
from recsys.kernels.rules.stand_in import record
from recsys.optim.backlog import Timeline
from recsys.optim.rule import Rule, Stored

STEPS, RATES, AVERAGE = "clock-steps", "clock-rates", "moving-average"
"""The names of a table's arrays. They are no identifiers, so no rule's own state has one."""

STEPS_PER_REWIND = 4096
"""The clocks are float32, so this often the present is made their zero again."""


class Clocks(NamedTuple):
    """The present, for one table."""

    steps: int = 0
    rates: float = 0.0
    """The steps since the last rewind, and the sum of their learning rates."""
    age: int = 0
    """The steps that the moving average has seen."""

    def after(self, lr: float) -> "Clocks":
        return Clocks(self.steps + 1, self.rates + lr, self.age + 1)

    def of(self, name: str) -> float:
        """What this array holds for a row that is new."""
        return self.steps if name == STEPS else self.rates if name == RATES else 0


@dataclass(frozen=True, kw_only=True)
class Lazy(Rule):
    """A rule with its `idle`, and perhaps a moving average of the weights, at one moment."""

    rule: Rule
    reads: tuple[str, ...]
    """The clocks that `rule.idle` reads."""
    moves_weights: bool
    """Whether `rule.idle` changes them."""
    average: float | None
    """The decay of the average, which starts at zero and is corrected for that as in Adam."""
    now: Clocks = field(default_factory=Clocks)

    def __post_init__(self) -> None:
        added = dict.fromkeys(self.reads, "row")
        added |= {STEPS: "row", AVERAGE: "full"} if self.average else {}
        object.__setattr__(self, "states", {**self.rule.states, **added})

    @property
    def name(self) -> str:
        return self.rule.name

    @property
    def clocks(self) -> list[str]:
        return [name for name in (STEPS, RATES) if name in self.states]

    def at(self, now: Clocks) -> "Lazy":
        return replace(self, now=now)

    def stored_arrays(self) -> dict[str, Stored]:
        beside = next(iter(self.rule.states), STEPS)
        added = dict.fromkeys(self.clocks, Stored(per_row=True, dtype=torch.float32, beside=beside))
        # In bf16, the rounding of its many small steps would add up to a tenth of a weight.
        added |= {AVERAGE: Stored(dtype=torch.float32)} if self.average else {}
        return self.rule.stored_arrays() | added

    def new_timeline(self) -> Timeline | None:
        return self.rule.new_timeline()

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        own = self._catch_up(w, state)
        self.rule.update(w, g, own, lr, step)
        state.update(own)
        if self.average:
            state[AVERAGE].lerp_(w, 1 - self.average)
        for name in self.clocks:
            state[name].fill_(self.now.after(lr).of(name))

    def changes_reads(self, training: bool) -> bool:
        """Whether a lookup gives anything but the stored weights."""
        return self.moves_weights or (bool(self.average) and not training)

    def reader(self, width: int, training: bool) -> Bound:
        """The program that turns stored rows into the present ones. Evaluation sees the average."""
        read = partial(self._read, bool(self.average) and not training)
        return Bound(("weight", *self.states), *record(read, self.states, width, 0, 0))

    def _read(
        self, averaged: bool, w: Tensor, g: Tensor, state: dict[str, Tensor], *_: Any
    ) -> None:
        state.update(self._catch_up(w, state))
        if averaged and self.average:
            seen = 1 - self.average**self.now.age
            w.copy_(state[AVERAGE] * (seen and 1 / seen) + w * (not seen))

    def _catch_up(self, w: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the rule's own states."""
        own = {name: state[name] for name in self.rule.states}
        idle = {name: self.now.of(name) - state[name] for name in self.clocks}
        # A clock that is not kept has no effect on the result.
        steps, rates = (idle.get(name, next(iter(idle.values()))) for name in (STEPS, RATES))
        before = after_one = w
        if self.average and self.moves_weights:
            before, after_one = w.clone(), w.clone()
            copies = {name: it.clone() for name, it in own.items()}
            self.rule.idle(after_one, copies, steps.clamp(max=1), rates / steps.clamp(min=1))
        if self.reads:
            self.rule.idle(w, own, steps.clone(), rates.clone())
        if self.average and self.moves_weights:
            _average_over_decay(state[AVERAGE], self.average, steps, before, after_one, w)
        elif self.average:
            state[AVERAGE].copy_(w + (state[AVERAGE] - w) * (steps * math.log(self.average)).exp())
        return own


def _average_over_decay(
    average: Tensor, c: float, steps: Tensor, before: Tensor, after_one: Tensor, after: Tensor
) -> None:
    """Add the idle steps' weights, as a geometric series. For a decay at one rate that is exact."""
    lost = (steps * math.log(c)).expm1()
    gap = before * (c - 1) - (after_one - before)
    series = after_one * (before * lost - (after - before)) / gap
    # Where a weight falls as fast as the average forgets, the series has equal terms.
    total = torch.where(gap.abs() <= before.abs() * (0.01 * (1 - c)), steps * after, series)
    average.mul_(1 + lost).add_(total, alpha=1 - c)
