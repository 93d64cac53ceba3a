"""From raw ids to the rows of a table."""

import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsys.data.arrays import whole
from recsys.data.cells.chunk import BadCells
from recsys.data.cells.values import spell_ids
from recsys.data.column_format import ColumnFormat
from recsys.data.encoder.id_index import IdIndex, StoredIndex
from recsys.data.settings import Reading
from recsys.errors import UserError


class Vocabulary:
    """A table's known ids. Row 0 is for all others, so `ids[i]` is row `i + 1`."""

    def __init__(
        self, table: pa.Table, reading: Reading | None = None, index: StoredIndex | None = None
    ) -> None:
        self.table = table
        """`id`; `count`; `idle`, the runs since it was last seen; perhaps `own`."""
        self.reading = reading or Reading()
        self.index = IdIndex(whole(table["id"]), index)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def ids(self) -> pa.Array:
        return self.index.all_ids()

    @property
    def counts(self) -> np.ndarray:
        """In the training splits of this run and of those that it was warm-started from."""
        return np.pad(self.table["count"].to_numpy().astype(np.int64), (0, self.index.added))

    @property
    def own_counts(self) -> np.ndarray:
        """In this run's training split alone."""
        if "own" not in self.table.column_names:
            return self.counts
        return np.pad(self.table["own"].to_numpy(), (0, self.index.added))

    def fork(self) -> "Vocabulary":
        """An equal one, whose new ids this one doesn't get."""
        other = copy.copy(self)
        other.index = self.index.fork()
        return other

    def compacted(self) -> "Vocabulary":
        """With the ids that were added to its index in its table, where their counts are 0."""
        if not (added := self.index.added):
            return self
        counts = self.table.drop_columns("id")
        padded = {it: np.pad(counts[it].to_numpy(), (0, added)) for it in counts.column_names}
        return Vocabulary(pa.table({"id": self.ids, **padded}), self.reading)

    def rows_of(self, raw: pa.Array) -> np.ndarray:
        """The int64 row of each raw id of any type, -1 where it is unknown."""
        found = self.index.find(spelled(raw, self.reading))
        return np.where(found < 0, -1, found + 1)


def spelled(raw: pa.Array, reading: Reading) -> pa.Array:
    """Raw ids of any type, as the strings that tables know them by."""
    array = raw if isinstance(raw, pa.Array | pa.ChunkedArray) else pa.array(raw)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    try:
        return spell_ids(array, ColumnFormat(reading=reading))
    except BadCells as error:
        raise UserError(f"{array[int(error.bad.argmax())]} {error.problem}") from None


@dataclass(frozen=True)
class Carried:
    """What became of an earlier run's table in a new data set."""

    kept: int
    added: int
    dropped: int
    new_rows: np.ndarray
    """For each old row, its new one, or -1 where it was dropped."""
