"""What an update rule is."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from recsys.errors import require, require_one_of
from recsys.optim.backlog import Timeline

States = Mapping[str, Literal["full", "row"]]


@dataclass(frozen=True)
class Stored:
    """An array of a table, as its rule declares it."""

    per_row: bool = False
    """One value a row, or else as wide as the table."""
    by_events: frozenset[str] = frozenset()
    """If events maintain it, and not `update`: the rule's settings that give it its meaning."""
    starts_from_weights: bool = False
    """Or else from zeros."""
    stays_zero: bool = False
    dtype: torch.dtype | None = None
    """None leaves it to the user."""
    beside: str | None = None
    """Bookkeeping has no place of its own, and no user sees it: it lies where this state does."""

    @property
    def is_bookkeeping(self) -> bool:
        return self.beside is not None


@dataclass(frozen=True)
class Rule:
    """Updates the rows of a table that a step looked up, or all of them.

    A rule of your own sets `states` and implements `update`; it is then compiled, sharded, placed
    and saved like the built-in ones. One that can't be compiled runs on the `portable` backend.
    """

    lr: float = 0.01
    """The learning rate, before the schedule."""
    reach: Literal["touched", "all"] = field(default="touched", kw_only=True)
    """Which rows a step updates. Under `all` idle rows have `g = 0`, and cost as much as others."""

    states: ClassVar[States] = {}
    """Each state's name, and whether it is as wide as the table or has one value a row."""
    elementwise: ClassVar[bool] = False
    """True if columns never affect each other, so that the table may be split by column."""

    def __post_init__(self) -> None:
        require_not_negative(self, "lr")
        require_one_of("reach", self.reach, ("touched", "all"))

    def update(self, w: Tensor, g: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        """Change `w` and `state` in place.

        `w` and `g` are [rows, width] float32: the touched rows and their gradients, summed over
        the global batch. Each state is [rows, width] or [rows, 1] and starts at zero. `lr` follows
        the schedule, and `step` counts from 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement update()")

    def idle(self, w: Tensor, state: dict[str, Tensor], steps: Tensor, lr: Tensor) -> None:
        """Change `w` and `state` in place, as `steps` calls of `update` with `g = 0` would.

        `steps` and `lr`, the sum of those steps' rates, are [rows, 1] and may be 0. It is applied
        when a row is next read, so idle rows cost nothing. By default they stay as they are.
        """

    def stored_arrays(self) -> dict[str, Stored]:
        """All that a table keeps beside its weights: the states, and then any bookkeeping."""
        return {name: Stored(per_row=kind == "row") for name, kind in self.states.items()}

    def new_timeline(self) -> Timeline | None:
        """For a rule with events that change every row, whether a step touches it or not."""
        return None

    def warnings(self, total_steps: int) -> list[str]:
        """What is legal but probably not meant, in a run of this length."""
        return []

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()


def idle_for_nothing(rule: Rule, owner: type[Rule]) -> list[str]:
    """The warning of an `owner` whose `update` does nothing where `g = 0`, unless overridden."""
    if rule.reach == "touched" or type(rule).update is not owner.update:
        return []
    return [
        f"reach=all only costs time here: this {rule.name} leaves a row with no gradient as it is."
    ]


def require_not_negative(rule: Rule, *keys: str) -> None:
    """Refuse these settings of a rule unless they are finite, and 0 or more."""
    for key in keys:
        value = getattr(rule, key)
        require(0 <= value < math.inf, key, value, "must be a finite number, 0 or more.")


def require_positive(rule: Rule, *keys: str) -> None:
    """Refuse these settings of a rule unless they are finite and above 0."""
    for key in keys:
        value = getattr(rule, key)
        require(1e-30 <= value < math.inf, key, value, "must be a finite number above 0.")


def require_fraction(rule: Rule, *keys: str) -> None:
    """Refuse these settings of a rule unless they lie in [0, 1)."""
    for key in keys:
        value = getattr(rule, key)
        require(0 <= value < 1, key, value, "must be at least 0 and below 1.")
