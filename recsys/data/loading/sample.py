"""A bounded sample of rows that come in chunks."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from recsys.data.encoder.rows import Rows
from recsys.data.shuffle import random_bits

T = TypeVar("T")


class Sample(Generic[T]):
    """A sample of at most `most` rows: all of them, or else a half, a quarter, and so on.

    Every rank draws the same.
    """

    def __init__(
        self, most: int, only: Callable[[T, np.ndarray], T], by_user: bool = False
    ) -> None:
        """`only(chunk, rows)` copies some rows. `by_user` keeps or drops a user's rows together."""
        self._most, self._only, self._by_user = most, only, by_user
        self._kept: list[tuple[np.ndarray, T]] = []
        self._limit, self.offered, self.rows = 2**63, 0, 0

    @property
    def chunks(self) -> list[T]:
        return [chunk for _, chunk in self._kept]

    def add(self, rows: Rows, chunk: T) -> None:
        """`chunk` has something for each of `rows`."""
        names = self.offered + np.arange(len(rows))
        if self._by_user:
            users = rows.records["user_item"][:, 0]
            names = np.where(users < 0, -1 - names, users)
        self.offered += len(rows)
        self._keep(random_bits(0, names) >> 1, chunk)
        while self.rows > self._most:
            kept, self._kept, self.rows, self._limit = self._kept, [], 0, self._limit // 2
            for draws, its in kept:
                self._keep(draws, its)

    def note(self) -> str:
        return f", on a sample of {self.rows:,} of its rows" * (self.rows < self.offered)

    def _keep(self, draws: np.ndarray, chunk: T) -> None:
        if len(chosen := np.flatnonzero(draws < self._limit)):
            self._kept.append((draws[chosen], self._only(chunk, chosen)))
            self.rows += len(chosen)
