"""Adagrad."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from recsys.optim.rule import Rule, States, idle_for_nothing, require_positive


@dataclass(frozen=True)
class Adagrad(Rule):
    """`v += g*g; w -= lr*g/(sqrt(v)+eps)` (Duchi, Hazan and Singer, 2011)."""

    lr: float = 0.05
    """The learning rate."""
    eps: float = 1e-8
    """Added to the denominator."""

    states: ClassVar[States] = {"v": "full"}
    elementwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "eps")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        state["v"] += g * g
        w -= lr * g / (state["v"].sqrt() + self.eps)

    def warnings(self, total_steps: int) -> list[str]:
        return idle_for_nothing(self, Adagrad)
