"""What a stream needs of the place that its rows come from."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from recsys.data.encoder.rows import Rows

Order = Callable[[Iterator[Rows], str], Iterator[Rows]]
"""From a segment's rows and its name, the rows in the order of training."""


class RowSource(Protocol):
    """Gives a stream its rows, and saves and restores its position."""

    def segments(self, order: Order) -> Iterator[Iterator[Rows] | None]:
        """The rows that are left of each, with a None now and then while there is none to be had.

        A segment is rows that became available together, such as a file's. No batch spans two.
        They are the same on every rank, and all ranks must take each.
        """
        ...

    def advance(self, rows: Rows | None, finished: bool) -> None:
        """These rows of the latest segment count as trained on."""
        ...

    def position(self) -> tuple[np.ndarray, dict[str, Any]]:
        """What a checkpoint must hold: an int64 matrix, and a little JSON that users can read."""
        ...

    def seek(self, matrix: np.ndarray, values: dict[str, Any]) -> None:
        """Go to a `position`, before `segments` is called."""
        ...
