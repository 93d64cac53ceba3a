"""Adam."""

from dataclasses import dataclass
from typing import ClassVar

from recsys.optim.moments import MomentRule
from recsys.optim.rule import States


@dataclass(frozen=True)
class Adam(MomentRule):
    """`w -= lr*u`, with `u` as in `MomentRule` (Kingma and Ba, 2015)."""

    states: ClassVar[States] = {"m": "full", "v": "full"}
    elementwise: ClassVar[bool] = True
