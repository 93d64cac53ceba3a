"""Adding each step to the run's totals and its display, once its loss has arrived."""

import time
from collections import deque

from recsys.checkpoint.progress import Progress
from recsys.training.display import Display
from recsys.training.divergence import StepLoss


class Totals:
    """Steps are taken in order, and one whose loss isn't finite raises."""

    def __init__(self, progress: Progress, display: Display) -> None:
        self._progress, self._display = progress, display
        self._unread: deque[tuple[StepLoss, int, float, bool]] = deque()

    def add(self, loss: StepLoss, examples: int, began: float, pause: bool, wait: bool) -> None:
        """With `wait`, all steps so far are in the totals afterwards. The wait is this step's."""
        for unread in [*(it[0] for it in self._unread), loss] if wait else ():
            unread.read()
        self._unread.append((loss, examples, time.perf_counter() - began, pause))
        while self._unread and self._unread[0][0].has_arrived:
            loss, examples, seconds, pause = self._unread.popleft()
            self._progress.recent.add(value := loss.read(), examples, seconds)
            self._progress.overall.add(value, examples, seconds)
            self._display.advance(loss.number, value, examples, seconds, pause)
