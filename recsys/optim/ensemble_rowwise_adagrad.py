"""Rowwise Adagrad with a second, slow copy of the weights."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch

from recsys.errors import require, require_one_of
from recsys.optim.backlog import SLOW, STAMP, Timeline
from recsys.optim.rowwise_adagrad import RowwiseAdagrad
from recsys.optim.rule import States, Stored

_MODES = ("scaling", "nesterov", "ema")
_DEFAULT_COEFFICIENTS = {"scaling": 0.02, "nesterov": -0.3, "ema": 0.5}
EVENT_SETTINGS = frozenset(
    {"step_mode", "step_ema", "step_swap", "step_start", "step_ema_coef", "ema_reset"}
)


@dataclass(frozen=True)
class EnsembleRowwiseAdagrad(RowwiseAdagrad):
    """Rowwise Adagrad, and at the start of step `t`, for every row, touched or not:

        c = 0 if reset(t) else step_ema_coef
        before = w
        if t % step_ema  == 0:  ema = c*ema + (1-c)*before
        if t % step_swap == 0:  w = ema
        if t % step_ema  == 0:  finish by step_mode

    The `ema` mode is Lookahead (Zhang et al., 2019).
    """

    step_mode: Literal["scaling", "nesterov", "ema", 0, 1, 2] = "ema"
    """`scaling` (0) finishes with `ema = 0`, `nesterov` (1) with `ema = before`, `ema` (2) not."""
    step_ema: int = 10
    """Steps between updates of the slow weights."""
    step_swap: int = 10
    """Steps between copies of the slow weights into the fast ones."""
    step_start: int = 0
    """The step or period of `ema_reset`."""
    step_ema_coef: float | None = None
    """`c`. By default 0.02 for `scaling`, -0.3 for `nesterov` and 0.5 for `ema`."""
    ema_reset: Literal["warmup", "periodic", "both"] = "warmup"
    """`c` is 0 while `t <= step_start` (`warmup`), when `t % step_start == 0`, or in both cases."""
    ema_init: Literal["weights", "zeros"] = "weights"
    """The first slow weights. `zeros` reproduces FBGEMM; `scaling` always starts from zeros."""

    states: ClassVar[States] = {"v": "row", SLOW: "full"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.step_mode) is int and 0 <= self.step_mode < len(_MODES):
            object.__setattr__(self, "step_mode", _MODES[self.step_mode])
        problem = "must be scaling (0), nesterov (1) or ema (2)."
        require(self.step_mode in _MODES, "step_mode", self.step_mode, problem)
        require_one_of("ema_reset", self.ema_reset, ("warmup", "periodic", "both"))
        require_one_of("ema_init", self.ema_init, ("weights", "zeros"))
        for key, least in (("step_ema", 1), ("step_swap", 1), ("step_start", 0)):
            value = getattr(self, key)
            whole = isinstance(value, int) and value >= least
            require(whole, key, value, f"must be a whole number, {least} or more.")
        has_period = self.ema_reset == "warmup" or self.step_start > 0
        problem = f"must be above 0 with ema_reset={self.ema_reset}."
        require(has_period, "step_start", self.step_start, problem)
        c = self.coefficient
        if self.step_mode == "nesterov":
            require(-1 < c < 1, "step_ema_coef", c, "must lie between -1 and 1.")
        else:
            problem = f"must be at least 0 and below 1 with step_mode={self.step_mode}."
            require(0 <= c < 1, "step_ema_coef", c, problem)

    @property
    def coefficient(self) -> float:
        default = _DEFAULT_COEFFICIENTS[str(self.step_mode)]
        return default if self.step_ema_coef is None else self.step_ema_coef

    @property
    def starts_from_weights(self) -> bool:
        return self.ema_init == "weights" and self.step_mode != "scaling"

    def stored_arrays(self) -> dict[str, Stored]:
        slow = Stored(
            by_events=EVENT_SETTINGS,
            starts_from_weights=self.starts_from_weights,
            stays_zero=self.step_mode == "scaling",
        )
        stamps = Stored(per_row=True, by_events=EVENT_SETTINGS, dtype=torch.int16, beside="v")
        return super().stored_arrays() | {SLOW: slow, STAMP: stamps}

    def new_timeline(self) -> Timeline:
        return Timeline(self)

    def events_until(self, step: int) -> int:
        """How many of the steps 1 to `step` update the slow weights or swap."""
        both = math.lcm(self.step_ema, self.step_swap)
        return step // self.step_ema + step // self.step_swap - step // both

    def event(self, step: int) -> np.ndarray:
        """The 2x2 matrix that the start of `step` applies to `(w, ema)`."""
        before, ema = np.eye(2)
        averages = step % self.step_ema == 0
        if averages:
            c = 0 if self._resets(step) else self.coefficient
            ema = c * ema + (1 - c) * before
        w = ema if step % self.step_swap == 0 else before
        if averages:
            ema = {"scaling": np.zeros(2), "nesterov": before, "ema": ema}[str(self.step_mode)]
        return np.stack([w, ema])

    def _resets(self, step: int) -> bool:
        warming = self.ema_reset != "periodic" and step <= self.step_start
        return warming or (self.ema_reset != "warmup" and step % self.step_start == 0)

    def warnings(self, total_steps: int) -> list[str]:
        found = super().warnings(total_steps)
        if total_steps < self.step_swap:
            found.append(
                f"step_swap={self.step_swap} is more than the run's {total_steps} steps, so the "
                "ensemble never changes the weights. Lower step_swap and step_ema."
            )
        if self.step_mode == "scaling" and self.step_swap % self.step_ema:
            found.append(
                f"step_mode=scaling with step_swap={self.step_swap} swaps zeros into the weights. "
                f"Make step_swap a multiple of step_ema={self.step_ema}."
            )
        elif self.ema_init == "zeros" and self.step_swap < self.step_ema:
            found.append(
                f"ema_init=zeros with step_swap={self.step_swap} below step_ema={self.step_ema} "
                "swaps zeros into the weights. Use ema_init=weights, or raise step_swap."
            )
        if self.step_mode == "nesterov" and self.coefficient > 0:
            found.append(
                f"step_ema_coef={self.coefficient} slows training down: step_mode=nesterov "
                "accelerates only with a negative coefficient."
            )
        return found
