"""All users or all items of a data set, and batches that describe them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS
from recsys.data.encoder.describing import described, with_past
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms

if TYPE_CHECKING:
    from recsys.batch import Batch


@dataclass(frozen=True)
class Catalog:
    """Every user or every item of any part or side table, or that a warm start remembers."""

    role: str
    transforms: Transforms

    def __len__(self) -> int:
        return len(self.transforms.state.catalogs[self.role])

    @property
    def ids(self) -> pa.Array:
        """Raw, as strings."""
        return self.transforms.state.catalogs[self.role].ids

    @property
    def counts(self) -> np.ndarray:
        """How many training rows each has, with those of earlier runs."""
        return self.transforms.state.catalogs[self.role].counts

    def index_of(self, raw: pa.Array) -> np.ndarray:
        """Positions in the catalog, -1 where unknown."""
        return np.maximum(self.transforms.state.catalogs[self.role].rows_of(raw) - 1, -1)

    def chunks(self, only: np.ndarray | None = None, size: int = CHUNK_ROWS) -> Iterator[Rows]:
        """A row for each, in order, or for `only` these positions.

        It holds the latest known values. What describes the other role is left empty.
        """
        positions = np.arange(len(self)) if only is None else np.asarray(only, np.int64)
        for start in range(0, len(positions), size):
            some = positions[start : start + size]
            ids = self.transforms.state.catalogs[self.role].index.take(some)
            rows = described(self.transforms, self.role, ids, some)
            yield with_past(self.transforms, rows, {})

    def batches(
        self, batch_size: int, rank: int = 0, world_size: int = 1, only: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """A rank's slices of global batches of `chunks`."""
        for rows in self.chunks(only, max(1, CHUNK_ROWS // batch_size) * batch_size):
            yield from rows.in_order(batch_size, rank, world_size)

    def items_of_users(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By position: `users[i]` isn't offered `items[offsets[i] : offsets[i + 1]]` again."""
        assert self.transforms.state.events is not None
        users = np.full_like(users, -1) if self.transforms.schema.repeats else users
        return self.transforms.state.events.items_of_users(users)
