"""The step that Adam, LAMB and their partly rowwise forms share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from recsys.kernels import simd
from recsys.optim.rule import (
    CompiledRule,
    Kernel,
    require_fraction,
    require_not_negative,
    require_positive,
)


@dataclass(frozen=True)
class MomentRule(CompiledRule):
    """Moves along `u = (m/(1-beta1^t)) / (sqrt(v/(1-beta2^t)) + eps) + weight_decay*w`.

    `m = beta1*m + (1-beta1)*g` and `v = beta2*v + (1-beta2)*g*g`, with `mean(g*g)` where `v` has
    one value a row. `t` is the run's step, not the number of times that the row was touched.
    """

    lr: float = 0.01
    """The learning rate."""
    beta1: float = 0.9
    """The decay of the gradient's average."""
    beta2: float = 0.999
    """The decay of the squared gradient's average."""
    eps: float = 1e-8
    """Added to the denominator."""
    weight_decay: float = 0.0
    """Decoupled, as in AdamW. Reaches only the rows that a step touches."""

    trust_ratio: ClassVar[bool] = False
    """Whether the step is scaled by `norm(w)/norm(u)`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "beta1", "beta2")
        require_positive(self, "eps")
        require_not_negative(self, "weight_decay")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        m, v = state["m"], state["v"]
        squares = (g * g).mean(1, keepdim=True) if self.states["v"] == "row" else g * g
        m.mul_(self.beta1).add_(g, alpha=1 - self.beta1)
        v.mul_(self.beta2).add_(squares, alpha=1 - self.beta2)
        u = (m / (1 - self.beta1**step)) / ((v / (1 - self.beta2**step)).sqrt() + self.eps)
        u += self.weight_decay * w
        if self.trust_ratio:
            w_norm, u_norm = w.norm(dim=1, keepdim=True), u.norm(dim=1, keepdim=True)
            u *= torch.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1)
        w -= lr * u

    def kernel(self, lr: float, step: int, width: int) -> Kernel:
        b1, b2 = self.beta1, self.beta2
        averages = (b1, 1 - b1, 1 / (1 - b1**step), b2, 1 - b2, 1 / (1 - b2**step))
        per_column = 1 / width if self.states["v"] == "row" else 0
        rest = (lr, self.eps, self.weight_decay, per_column, self.trust_ratio)
        return Kernel(_update_row, averages + rest)


def _update_row(w: Any, g: Any, m: Any, v: Any, n: int, k: Any) -> None:
    keep_m, new_m, unbias_m, keep_v, new_v, unbias_v = k[0], k[1], k[2], k[3], k[4], k[5]
    lr, eps, decay, per_column, trust_ratio = k[6], k[7], k[8], k[9], k[10]
    u = g
    if per_column != 0:
        one = simd.scalar(v)
        one[0] = keep_v * one[0] + new_v * simd.sum_of_squares(g, n) * per_column
        scale = unbias_m / (simd.sqrt(one[0] * unbias_v) + eps)
        for j in range(n):
            m[j] = keep_m * m[j] + new_m * g[j]
            u[j] = scale * m[j] + decay * w[j]
    else:
        for j in range(n):
            m[j] = keep_m * m[j] + new_m * g[j]
            v[j] = keep_v * v[j] + new_v * g[j] * g[j]
            u[j] = unbias_m * m[j] / (simd.sqrt(v[j] * unbias_v) + eps) + decay * w[j]
    if trust_ratio != 0:
        w_squares, u_squares = simd.sum_of_squares(w, n), simd.sum_of_squares(u, n)
        if w_squares > 0 and u_squares > 0:
            lr *= simd.sqrt(w_squares) / simd.sqrt(u_squares)
    for j in range(n):
        w[j] -= lr * u[j]
