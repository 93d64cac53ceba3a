"""What a run prints, from rank 0 alone: a progress bar on a terminal, plain lines elsewhere."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from recsys import comm
from recsys.runs.progress import StepTotals
from recsys.training.settings import ENDLESS

_PLAIN_SECONDS = 10.0
_BAR_SECONDS = 0.2


class Display:
    """Loss, rows a second and time left. Lines printed meanwhile appear above the bar."""

    def __init__(self, step: int, total: int) -> None:
        self._total = total
        self._first = step
        self._began = self._shown = time.monotonic()
        self._bar: Progress | None = None
        self._recent = StepTotals()
        console = Console(highlight=False, soft_wrap=True)
        if comm.rank() == 0 and sys.stdout.isatty() and not console.is_dumb_terminal:
            self._bar = Progress(
                BarColumn(bar_width=16),
                TextColumn("{task.description}", markup=False),
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stderr=sys.stderr.isatty(),
            )
            length = None if total == ENDLESS else total
            self._task = self._bar.add_task(self._place(step), total=length, completed=step)

    def __enter__(self) -> "Display":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, step: int, loss: float, rows: int, seconds: float, pause: bool) -> None:
        """Count a step. Before a `pause`, such as a validation, a plain line is always printed."""
        self._recent.add(loss, rows, seconds)
        now = time.monotonic()
        if step == self._first + 1:  # It may have compiled kernels, so it says little of the rest.
            self._began = now
        if not pause and now < self._shown + (_BAR_SECONDS if self._bar else _PLAIN_SECONDS):
            return
        left = (
            ((now - self._began) or seconds) / max(1, step - self._first - 1) * (self._total - step)
        )
        text = f"{self._place(step)}  loss {self._recent.mean_loss:.4f}  "
        text += f"{self._recent.rows_per_second:,.0f} rows/s"
        text += "" if self._total == ENDLESS else f"  {timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        else:
            comm.say(text)
        self._recent = StepTotals()
        self._shown = now

    def _place(self, step: int) -> str:
        return f"step {step:,}" + f"/{self._total:,}" * (self._total != ENDLESS)
