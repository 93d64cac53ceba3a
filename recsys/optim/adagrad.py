"""Adagrad."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from recsys.kernels import simd
from recsys.optim.rule import (
    CompiledRule,
    Kernel,
    States,
    require_positive,
)


@dataclass(frozen=True)
class Adagrad(CompiledRule):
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

    def kernel(self, lr: float, step: int, width: int) -> Kernel:
        return Kernel(_update_row, (lr, self.eps))


def _update_row(w: Any, g: Any, v: Any, _: Any, n: int, k: Any) -> None:
    lr, eps = k[0], k[1]
    for j in range(n):
        v[j] += g[j] * g[j]
        w[j] -= lr * g[j] / (simd.sqrt(v[j]) + eps)
