"""Plain stochastic gradient descent."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from recsys.optim.rule import Rule, idle_for_nothing


@dataclass(frozen=True)
class SGD(Rule):
    """`w -= lr*g` (Robbins and Monro, 1951)."""

    lr: float = 1.0
    """The learning rate. The loss is a mean over the batch, so a row's gradient is small."""

    elementwise: ClassVar[bool] = True

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        w -= lr * g

    def warnings(self, total_steps: int) -> list[str]:
        return idle_for_nothing(self, SGD)
