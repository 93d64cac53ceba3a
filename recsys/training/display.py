"""What a run prints, from rank 0 alone: a progress bar on a terminal, plain lines elsewhere."""

import math
import sys
import time
from datetime import timedelta

from numba.core import event
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from recsys import distributed
from recsys.checkpoint.progress import StepTotals
from recsys.training.settings import ENDLESS

_PLAIN_SECONDS = 10.0
_BAR_SECONDS = 0.2
_STEPS_TO_JUDGE_BY = 3


class Compilations(event.Listener):
    """Says that a wait is the compiler's. Numba reports a kernel only if its cache lacks it."""

    count = 0
    """In this process."""

    def on_start(self, _: event.Event) -> None:
        if not Compilations.count:
            distributed.say(
                "Compiling kernels for this machine. Later runs like this one reuse them."
            )
        Compilations.count += 1

    def on_end(self, _: event.Event) -> None:
        pass


class Forecast:
    """The time left, from steps that compiled nothing and from the shortest pause so far."""

    def __init__(self, total: int, pause_every: int) -> None:
        self._total, self._pause_every = total, pause_every
        self._steps, self._seconds = 0, 0.0
        self._compilations: int | None = None
        self._paused_at: float | None = None
        self._pause: float | None = None

    def note(self, seconds: float, pause: bool, now: float) -> bool:
        """Whether the step was a usual one. A job's first loads or compiles kernels."""
        is_usual, self._compilations = self._compilations == Compilations.count, Compilations.count
        if is_usual:
            self._steps, self._seconds = self._steps + 1, self._seconds + seconds
            if self._paused_at is not None:
                self._pause = min(now - seconds - self._paused_at, self._pause or math.inf)
        self._paused_at = now if pause else None
        return is_usual

    def seconds_left(self, step: int) -> float | None:
        if self._total == ENDLESS or self._steps < _STEPS_TO_JUDGE_BY or step == self._total:
            return None
        pauses = math.ceil(self._total / self._pause_every) - step // self._pause_every
        return self._seconds / self._steps * (self._total - step) + pauses * (self._pause or 0)


class Display:
    """Loss, rows a second and time left. Lines printed meanwhile appear above the bar."""

    def __init__(self, step: int, total: int, pause_every: int, may_stop: bool) -> None:
        self._total, self._may_stop = total, may_stop
        self._forecast = Forecast(total, pause_every)
        self._shown = time.monotonic()
        self._bar: Progress | None = None
        self._recent, self._usual = StepTotals(), StepTotals()
        console = Console(highlight=False, soft_wrap=True)
        if distributed.rank() == 0 and sys.stdout.isatty() and not console.is_dumb_terminal:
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
        if self._forecast.note(seconds, pause, now):
            self._usual.add(loss, rows, seconds)
        if not pause and now < self._shown + (_BAR_SECONDS if self._bar else _PLAIN_SECONDS):
            return
        text = f"{self._place(step)}  loss {self._recent.mean_loss:.4f}"
        if self._usual.rows:
            text += f"  {self._usual.rows_per_second:,.0f} rows/s"
        if (left := self._forecast.seconds_left(step)) is not None:
            text += f"  {'at most ' * self._may_stop}{timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        else:
            distributed.say(text)
        self._recent, self._usual = StepTotals(), StepTotals()
        self._shown = now

    def _place(self, step: int) -> str:
        return f"step {step:,}" + f"/{self._total:,}" * (self._total != ENDLESS)
