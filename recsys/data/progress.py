"""What the data stages tell the user: how far they have got, and warnings."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[str, float], None]
"""Hears a stage's name and the share of it that is done."""

_SECONDS_BETWEEN_LINES = 10


def tell(text: str) -> None:
    """On the first rank alone, since all ranks may read the same file."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Print a warning about the data."""
    tell(f"Warning: {text}")


def printable(text: str) -> str:
    """Users' text, unable to steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def reporting(shown: bool) -> Iterator[Report]:
    """A bar on a terminal, and a line now and then elsewhere."""
    if not shown:
        yield lambda stage, share: None
    elif sys.stderr.isatty():
        # Here, so that serving needs no `rich`.
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Preparing data", total=1)

            def draw(stage: str, share: float) -> None:
                if bar.tasks[0].description != (description := f"Preparing data: {stage}"):
                    bar.reset(task, description=description)
                bar.update(task, completed=share)

            yield draw
    else:
        last = time.monotonic()

        def write(stage: str, share: float) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                print(f"Preparing data: {stage}, {share:.0%}", file=sys.stderr, flush=True)
                last = time.monotonic()

        yield write
