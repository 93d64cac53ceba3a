"""What a later warm start needs to know of the training rows. Exports hold none of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.encode.row_sample import RowSample
from recsys.data.encode.vocabulary import read_table, write_table

COUNTED_ROW = np.dtype([("hash", "<u8"), ("idle", "<u2")])
"""`idle` counts the runs since the row was last in a training part."""
_ROWS = "counted-rows.npy"


@dataclass(frozen=True)
class TrainedOn:
    """Of a data set and of those that it was warm-started from."""

    sample: RowSample
    """By features and labels, to notice rows that are held out later."""
    rows: np.ndarray
    """A `COUNTED_ROW` for each row that the counts of ids include, so that none counts twice."""
    fields: list[str]
    """What the hashes of `rows` are made of."""
    rare: dict[str, pa.Table]
    """By table: `id`, `count` and `idle` of the ids that have no row of their own."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Returns what `load` needs beside the folder."""
        np.save(folder / _ROWS, self.rows)
        for place, table in enumerate(self.rare.values()):
            write_table(table, folder / f"rare-{place}.arrow")
        return {"sample": self.sample.save(folder), "fields": self.fields, "rare": list(self.rare)}

    @classmethod
    def load(cls, folder: Path, stored: dict[str, Any]) -> "TrainedOn":
        tables = enumerate(stored["rare"])
        return cls(
            RowSample.load(folder, stored["sample"]),
            np.asarray(np.load(folder / _ROWS, mmap_mode="r", allow_pickle=False)),
            stored["fields"],
            {name: read_table(folder / f"rare-{place}.arrow") for place, name in tables},
        )
