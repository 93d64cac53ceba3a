"""RMSProp with one value of state a row, and a penalty on all rows."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from recsys.optim.rule import (
    Rule,
    States,
    require_fraction,
    require_not_negative,
    require_positive,
)

_VANISHES_AT = 20.0
"""A larger exponent leaves 0, and not numbers so small that they slow a CPU's arithmetic."""


@dataclass(frozen=True)
class RowwiseRmsprop(Rule):
    """RMSProp (Tieleman and Hinton, 2012) by row, with an L2 penalty that reaches idle rows too.

        s = mean(g*g);  if s > 0: v = beta*v + (1-beta)*s
        rate = lr / (sqrt(v) + eps);  w = (w - rate*g) * exp(-rate*weight_decay)

    `v` stands still while a row is idle, so the penalty costs no more than the touched rows.
    """

    lr: float = 0.001
    """The learning rate."""
    beta: float = 0.99
    """The decay of the squared gradient's average, at each step that touches the row."""
    eps: float = 0.001
    """Added to the denominator. It keeps the first steps of a rare id small."""
    weight_decay: float = 0.0
    """The L2 penalty, on every row at every step."""

    states: ClassVar[States] = {"v": "row"}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "beta")
        require_positive(self, "eps")
        require_not_negative(self, "weight_decay")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        v, s = state["v"], (g * g).mean(1, keepdim=True)
        v += (s - v) * (s > 0) * (1 - self.beta)
        rate = lr / (v.sqrt() + self.eps)
        w -= rate * g
        self._shrink(w, rate)

    def idle(self, w: Tensor, state: dict[str, Tensor], steps: Tensor, lr: Tensor) -> None:
        self._shrink(w, lr / (state["v"].sqrt() + self.eps))

    def warnings(self, total_steps: int) -> list[str]:
        if self.reach == "touched" or type(self).update is not RowwiseRmsprop.update:
            return []
        return ["reach=all only costs time here: rowwise_rmsprop gives the same result without it."]

    def _shrink(self, w: Tensor, rate: Tensor) -> None:
        if self.weight_decay:
            exponent = rate * -self.weight_decay
            w *= torch.where(exponent < -_VANISHES_AT, 0.0, exponent.exp())
