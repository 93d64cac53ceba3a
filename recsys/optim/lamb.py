"""LAMB."""

from dataclasses import dataclass
from typing import ClassVar

from recsys.optim.moments import MomentRule
from recsys.optim.rule import States


@dataclass(frozen=True)
class Lamb(MomentRule):
    """`w -= lr*(norm(w)/norm(u))*u`, with `u` as in `MomentRule` (You et al., 2020).

    The norms run over one row; where either is zero, their ratio counts as 1.
    """

    states: ClassVar[States] = {"m": "full", "v": "full"}
    trust_ratio: ClassVar[bool] = True
