"""What every engine offers, and the one that runs jobs in this process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
Ticket = TypeVar("Ticket")


class Engine:
    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], scratch: Path | None = None
    ) -> Iterator[Result]:
        """Results and errors in the order of the jobs, which may run twice.

        `work` may hold large arrays: the workers of a machine share one copy, and only read it.
        """
        return map(work, jobs)

    def start(self) -> None:
        """Have workers get ready, while this process does something else."""

    def close(self) -> None:
        """End what still runs."""


def in_order(
    tickets: Iterator[Ticket],
    most: int,
    wait: Callable[[Ticket], Result],
    cancel: Callable[[Ticket], object],
) -> Iterator[Result]:
    """Taking a ticket submits a job. At `most` so many are open at a time."""
    waiting = deque(islice(tickets, most))
    try:
        while waiting:
            result = wait(waiting.popleft())
            waiting.extend(islice(tickets, 1))
            yield result
    finally:
        for ticket in waiting:
            cancel(ticket)
