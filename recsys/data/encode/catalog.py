"""All users or all items of a data set, and batches that describe them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS, Chunk, Malformed, Notation
from recsys.data.cells.values import offsets_of, ranges
from recsys.data.encode.interactions import Events
from recsys.data.encode.parsing import Parser
from recsys.data.encode.transforms import Transforms

if TYPE_CHECKING:
    from recsys.batch import Batch


@dataclass(frozen=True)
class Catalog:
    """Every user or every item of any part or side table."""

    role: str
    transforms: Transforms

    def __len__(self) -> int:
        return len(self.transforms.catalogs[self.role])

    @property
    def ids(self) -> pa.Array:
        """Raw, as strings."""
        return self.transforms.catalogs[self.role].ids

    @property
    def counts(self) -> np.ndarray:
        """How many training rows each has."""
        return self.transforms.catalogs[self.role].counts

    def index_of(self, raw: pa.Array) -> np.ndarray:
        """Positions in the catalog, -1 where unknown."""
        return np.maximum(self.transforms.catalogs[self.role].rows_of(raw) - 1, -1)

    def batches(
        self, batch_size: int, rank: int = 0, world_size: int = 1, only: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """In order, or `only` these positions. What doesn't describe this role is left empty."""
        ids = self.ids if only is None else self.ids.take(only)
        schema = self.transforms.schema
        key = schema.role(self.role)
        fields = [
            f for f in schema.fields(False) if schema.joined.get(f.column, f.column) == key.column
        ]
        parser = Parser(schema, fields, self.transforms.sides)
        stride = max(1, CHUNK_ROWS // batch_size) * batch_size
        for start in range(0, len(ids), stride):
            table = pa.table({key.column: ids.slice(start, stride)})
            chunk = Chunk(
                table, lambda row: f"The catalog of {self.role}s", Notation(schema.reading)
            )
            rows, _ = self.transforms.encode(parser.parse(chunk, Malformed())[0], only=self.role)
            yield from rows.in_order(batch_size, rank, world_size)

    def items_met(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By position: `users[i]` met `items[offsets[i] : offsets[i + 1]]`, each listed once."""
        log = self.transforms.events
        assert log is not None
        starts = log.offsets[users]
        lengths = log.offsets[users + 1] - starts
        return Events(offsets_of(lengths), log.events[ranges(starts, lengths)]).distinct_items()
