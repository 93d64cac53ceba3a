"""SGD with momentum and a rate adapted to each row."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from recsys.optim.rule import Rule, States, require_fraction, require_not_negative, require_positive


@dataclass(frozen=True)
class LarsSGD(Rule):
    """LARS (You, Gitman and Ginsburg, 2017), with each row as a layer.

    `r = lr*eta*norm(w)/(norm(g)+weight_decay*norm(w)); m = momentum*m + r*(g+weight_decay*w);
    w -= m`. Where `norm(w)` or `norm(g)` is zero, the trust ratio is 1, so that `r = lr`.
    """

    lr: float = 1.0
    """The learning rate."""
    momentum: float = 0.9
    """The decay of the velocity `m`."""
    eta: float = 0.02
    """The trust coefficient: a step adds about `lr*eta` of the row's norm to its velocity."""
    weight_decay: float = 0.0
    """Reaches idle rows only with `reach=all`."""

    states: ClassVar[States] = {"m": "full"}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "momentum")
        require_positive(self, "eta")
        require_not_negative(self, "weight_decay")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        w_norm, g_norm = w.norm(dim=1, keepdim=True), g.norm(dim=1, keepdim=True)
        trust = self.eta * w_norm / (g_norm + self.weight_decay * w_norm)
        rate = lr * torch.where((w_norm > 0) & (g_norm > 0), trust, 1)
        state["m"].mul_(self.momentum).add_(rate * (g + self.weight_decay * w))
        w -= state["m"]
