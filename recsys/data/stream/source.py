"""What a stream needs of the place that its rows come from."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from recsys.data.encode.rows import Rows


class Segment(NamedTuple):
    """Rows that became available together, such as a file's. No batch spans two segments."""

    name: str
    pieces: Iterator[Rows]
    """All of its rows, the same on every rank. All ranks must take each."""
    trained: int
    """How many of them have been trained on."""


class RowSource(Protocol):
    def segments(self) -> Iterator[Segment | None]:
        """Those that are not finished, with a None now and then while there is none to be had.

        All ranks must take each.
        """
        ...

    def advance(self, rows: int, finished: bool) -> None:
        """So many more rows of the latest segment count as trained on."""
        ...

    def position(self) -> tuple[np.ndarray, dict[str, Any]]:
        """What a checkpoint must hold: an int64 matrix, and a little JSON that users can read."""
        ...

    def seek(self, matrix: np.ndarray, values: dict[str, Any]) -> None:
        """Go to a `position`, before `segments` is called."""
        ...
