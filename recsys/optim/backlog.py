"""The ensemble's events that rows have yet to see.

An event applies one 2x2 matrix to `(w, ema)` of every row. Instead of sweeping the table, each row
is stamped with the last event that it saw, and is multiplied by the product of the later ones when
it is next looked up.
"""

import bisect
from dataclasses import dataclass
from typing import Protocol

import numpy as np

SLOW = "ema"
STAMP = "stamp"
"""The names of a table's slow weights and of its rows' stamps."""

EVENTS_PER_SWEEP = 4096
"""After this many events all rows are caught up and stamped 0. Stored stamps depend on it."""


class EventSource(Protocol):
    """A rule that applies a matrix to all rows at some steps."""

    def events_until(self, step: int) -> int: ...

    def event(self, step: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Backlog:
    """The matrices that bring a row from any stamp up to date."""

    stamp: int
    """The stamp of a row that is up to date."""
    matrices: np.ndarray
    """[stamp + 2, 4] float32: for each stamp, the row-major matrix that catches a row up."""

    @property
    def full(self) -> bool:
        return self.stamp == EVENTS_PER_SWEEP


class Timeline:
    """Backlogs as a function of the step alone, so that a checkpoint needs only the stamps."""

    def __init__(self, rule: EventSource) -> None:
        self._rule = rule
        self._restart(0)

    def during(self, step: int) -> Backlog:
        """Within training step `step`, its own event included."""
        return self._backlog(step, swept_by=step - 1)

    def after(self, step: int) -> Backlog:
        """Between `step` and the next one, as evaluation sees it."""
        return self._backlog(step, swept_by=step)

    def has_event(self, step: int) -> bool:
        return self._rule.events_until(step) != self._rule.events_until(step - 1)

    def step_of_event(self, number: int) -> int:
        return bisect.bisect_left(range(2**48), number, key=self._rule.events_until)

    def _restart(self, swept: int) -> None:
        self._swept = swept
        self._products = np.eye(2)[None]
        self._latest: Backlog | None = None

    def _backlog(self, step: int, swept_by: int) -> Backlog:
        count = self._rule.events_until
        swept = count(swept_by) // EVENTS_PER_SWEEP * EVENTS_PER_SWEEP
        stamp = count(step) - swept
        if swept != self._swept or stamp < len(self._products) - 1:
            self._restart(swept)
        if self._latest is None or self._latest.stamp != stamp:
            identity = np.eye(2)[None]
            for number in range(swept + len(self._products), swept + stamp + 1):
                event = self._rule.event(self.step_of_event(number))
                old = self._products
                new = event[:, :1] * old[:, :1] + event[:, 1:] * old[:, 1:]
                self._products = np.concatenate([new, identity])
            # The spare identity serves rows that a forward pass with no backward stamped early.
            matrices = np.concatenate([self._products, identity]).reshape(-1, 4)
            # Denormal factors would slow every lookup down.
            matrices[np.abs(matrices) < 1e-25] = 0
            self._latest = Backlog(stamp, matrices.astype(np.float32))
        return self._latest
