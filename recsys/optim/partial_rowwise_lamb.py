"""LAMB with one second moment a row."""

from dataclasses import dataclass
from typing import ClassVar

from recsys.optim.moments import MomentRule
from recsys.optim.rule import States


@dataclass(frozen=True)
class PartialRowwiseLamb(MomentRule):
    """LAMB with `mean(g*g)` in `v`, which nearly halves its state."""

    states: ClassVar[States] = {"m": "full", "v": "row"}
    trust_ratio: ClassVar[bool] = True
