"""Adagrad with one accumulator a row."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import Tensor

from recsys.errors import require, require_one_of
from recsys.optim.rule import Rule, States, idle_for_nothing, require_not_negative, require_positive


@dataclass(frozen=True)
class RowwiseAdagrad(Rule):
    """`v += mean(g*g); w -= lr*g/(sqrt(v)+eps)` (Mudigere et al., 2022)."""

    lr: float = 0.1
    """The learning rate."""
    eps: float = 1e-8
    """Added to the denominator."""
    weight_decay: float = 0.0
    """Reaches idle rows only with `reach=all`."""
    weight_decay_mode: Literal["l2", "decoupled"] = "l2"
    """`l2`: `g += weight_decay*w` first. `decoupled`: `w *= 1-lr*weight_decay` before the step."""
    max_norm: float | None = None
    """After the step, a longer row is scaled down to this norm."""
    half_life: float | None = field(default=None, kw_only=True)
    """Steps in which every row's `v` halves, so that its rate doesn't die. Null: `v` only grows.
    A stream's default is 500."""

    states: ClassVar[States] = {"v": "row"}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "eps")
        require_not_negative(self, "weight_decay")
        require_one_of("weight_decay_mode", self.weight_decay_mode, ("l2", "decoupled"))
        unset_or_positive = self.max_norm is None or self.max_norm > 0
        require(unset_or_positive, "max_norm", self.max_norm, "must be above 0, or null for none.")
        if self.half_life is not None:
            require_positive(self, "half_life")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        decoupled = self.weight_decay_mode == "decoupled"
        g = g + (0 if decoupled else self.weight_decay) * w
        if self.half_life:
            state["v"] *= 0.5 ** (1 / self.half_life)
        state["v"] += (g * g).mean(1, keepdim=True)
        w *= 1 - lr * self.weight_decay if decoupled else 1
        w -= lr * g / (state["v"].sqrt() + self.eps)
        if self.max_norm is not None:
            w *= (self.max_norm / w.norm(dim=1, keepdim=True)).clamp(max=1)

    def idle(self, w: Tensor, state: dict[str, Tensor], steps: Tensor, lr: Tensor) -> None:
        if self.half_life:
            state["v"] *= (steps * (math.log(0.5) / self.half_life)).exp()

    def warnings(self, total_steps: int) -> list[str]:
        return [] if self.weight_decay or self.max_norm else idle_for_nothing(self, RowwiseAdagrad)
