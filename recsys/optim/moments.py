"""The step that Adam, LAMB and their partly rowwise forms share."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from recsys.errors import require_one_of
from recsys.optim.rule import Rule, require_fraction, require_not_negative, require_positive


@dataclass(frozen=True)
class MomentRule(Rule):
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
    """Reaches idle rows only with `reach=all`."""
    weight_decay_mode: Literal["l2", "decoupled"] = field(default="decoupled", kw_only=True)
    """`decoupled`: a term of `u`, as in AdamW. `l2`: `g += weight_decay*w` first, in its place."""

    trust_ratio: ClassVar[bool] = False
    """Whether the step is scaled by `norm(w)/norm(u)`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "beta1", "beta2")
        require_positive(self, "eps")
        require_not_negative(self, "weight_decay")
        require_one_of("weight_decay_mode", self.weight_decay_mode, ("l2", "decoupled"))

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        m, v = state["m"], state["v"]
        if self.weight_decay_mode == "l2":
            g = g + self.weight_decay * w
        squares = (g * g).mean(1, keepdim=True) if self.states["v"] == "row" else g * g
        m.mul_(self.beta1).add_(g, alpha=1 - self.beta1)
        v.mul_(self.beta2).add_(squares, alpha=1 - self.beta2)
        u = (m / (1 - self.beta1**step)) / ((v / (1 - self.beta2**step)).sqrt() + self.eps)
        if self.weight_decay_mode == "decoupled":
            u += self.weight_decay * w
        if self.trust_ratio:
            w_norm, u_norm = w.norm(dim=1, keepdim=True), u.norm(dim=1, keepdim=True)
            u *= torch.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1)
        w -= lr * u
