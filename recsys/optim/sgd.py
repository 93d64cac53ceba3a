"""Plain stochastic gradient descent."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from recsys.optim.rule import (
    CompiledRule,
    Kernel,
)


@dataclass(frozen=True)
class SGD(CompiledRule):
    """`w -= lr*g` (Robbins and Monro, 1951)."""

    lr: float = 1.0
    """The learning rate. The loss is a mean over the batch, so a row's gradient is small."""

    elementwise: ClassVar[bool] = True

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        w -= lr * g

    def kernel(self, lr: float, step: int, width: int) -> Kernel:
        return Kernel(_update_row, (lr,))


def _update_row(w: Any, g: Any, _a: Any, _b: Any, n: int, k: Any) -> None:
    lr = k[0]
    for j in range(n):
        w[j] -= lr * g[j]
