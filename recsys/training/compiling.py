"""Telling the user that a wait is the compiler's, and keeping it out of the time left."""

from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event

from recsys import distributed


class Compilations(event.Listener):
    """Numba reports a kernel only if its cache lacks it."""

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


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """Say so whenever Numba compiles within this block."""
    with event.install_listener("numba:compile", Compilations()):
        yield
