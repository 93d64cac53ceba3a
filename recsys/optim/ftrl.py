"""Follow the regularised leader."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from recsys.optim.rule import Rule, States, require_not_negative, require_positive


@dataclass(frozen=True)
class Ftrl(Rule):
    """FTRL-Proximal (McMahan et al., 2013, algorithm 1, with their alpha as `lr`).

    `z += g - (sqrt(n+g*g)-sqrt(n))/lr*w; n += g*g`, then `w = 0` where `abs(z) <= l1` and
    `w = (sign(z)*l1 - z)/((beta+sqrt(n))/lr + l2)` elsewhere. A step with `lr = 0` does nothing.
    """

    lr: float = 0.05
    """The learning rate."""
    beta: float = 1e-6
    """Added to `sqrt(n)`. The paper's 1 suits a summed loss; ours is a mean over the batch."""
    l1: float = 0.0
    """The L1 penalty, which makes weights exactly zero."""
    l2: float = 0.0
    """The L2 penalty."""

    states: ClassVar[States] = {"z": "full", "n": "full"}
    elementwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "beta")
        require_not_negative(self, "l1", "l2")

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        # With no branch, one kernel serves every step, also beside a moving average.
        moves, lr = float(lr != 0), lr or 1.0
        z, n, g = state["z"], state["n"], g * moves
        old_root = n.sqrt()
        n += g * g
        z += g - (n.sqrt() - old_root) / lr * w
        leader = (z.clamp(-self.l1, self.l1) - z) / ((self.beta + n.sqrt()) / lr + self.l2)
        w.copy_(leader * moves + w * (1 - moves))
