"""Adagrad with one accumulator a row."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from recsys.errors import require, require_one_of
from recsys.kernels import simd
from recsys.optim.rule import (
    CompiledRule,
    Kernel,
    States,
    require_not_negative,
    require_positive,
)


@dataclass(frozen=True)
class RowwiseAdagrad(CompiledRule):
    """`v += mean(g*g); w -= lr*g/(sqrt(v)+eps)` (Mudigere et al., 2022)."""

    lr: float = 0.1
    """The learning rate."""
    eps: float = 1e-8
    """Added to the denominator."""
    weight_decay: float = 0.0
    """Reaches only the rows that a step touches."""
    weight_decay_mode: Literal["l2", "decoupled"] = "l2"
    """`l2`: `g += weight_decay*w` first. `decoupled`: `w *= 1-lr*weight_decay` before the step."""
    max_norm: float | None = None
    """After the step, a longer row is scaled down to this norm."""

    states: ClassVar[States] = {"v": "row"}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "eps")
        require_not_negative(self, "weight_decay")
        require_one_of("weight_decay_mode", self.weight_decay_mode, ("l2", "decoupled"))
        unset_or_positive = self.max_norm is None or self.max_norm > 0
        require(unset_or_positive, "max_norm", self.max_norm, "must be above 0, or null for none.")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        l2, keep = self._decay(lr)
        g = g + l2 * w
        state["v"] += (g * g).mean(1, keepdim=True)
        w *= keep
        w -= lr * g / (state["v"].sqrt() + self.eps)
        if self.max_norm is not None:
            w *= (self.max_norm / w.norm(dim=1, keepdim=True)).clamp(max=1)

    def kernel(self, lr: float, step: int, width: int) -> Kernel:
        return Kernel(_update_row, (lr, self.eps, 1 / width, *self._decay(lr), self.max_norm or 0))

    def _decay(self, lr: float) -> tuple[float, float]:
        if self.weight_decay_mode == "l2":
            return self.weight_decay, 1.0
        return 0.0, 1 - lr * self.weight_decay


def _update_row(w: Any, g: Any, state: Any, _: Any, n: int, k: Any) -> None:
    lr, eps, per_column, l2, keep, max_norm = k[0], k[1], k[2], k[3], k[4], k[5]
    if l2 != 0:
        for j in range(n):
            g[j] += l2 * w[j]
    v = simd.scalar(state)
    v[0] += simd.sum_of_squares(g, n) * per_column
    rate = lr / (simd.sqrt(v[0]) + eps)
    for j in range(n):
        w[j] = keep * w[j] - rate * g[j]
    if max_norm != 0:
        norm = simd.sqrt(simd.sum_of_squares(w, n))
        if norm > max_norm:
            for j in range(n):
                w[j] *= max_norm / norm
