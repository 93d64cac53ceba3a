"""What a later warm start needs to know of the training rows. Exports hold none of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.array_files import read_table, write_table
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.hashing import hash_fields, name_of
from recsys.data.encoder.row_sample import RowSample, is_above_chance

COUNTED_ROW = np.dtype([("hash", "<u8"), ("idle", "<u2")])
"""`idle` counts the runs since the row was last in a training split."""
_ROWS, _KEPT = "counted-rows.npy", "kept-in-training.npy"
_SAMPLE_ROWS = 2**20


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
    kept: np.ndarray
    """Positions of the log's rows that stay in training, since an earlier run trained on them."""

    def hashes_of(self, parsed: Parsed) -> np.ndarray | None:
        """As in `rows`. None if these rows lack a column that went into those."""
        fields = [it for it in parsed if it.label is None and name_of(it) in self.fields]
        is_comparable = sorted(map(name_of, fields)) == self.fields
        return hash_fields(parsed, fields) if is_comparable else None

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        """Which of these are training rows. None is, unless more match than chance explains."""
        distinct, places = np.unique(hashes, return_inverse=True)
        found, sample = np.zeros(len(distinct), bool), []
        limit = np.uint64(min(2**64 * _SAMPLE_ROWS // max(len(self.rows), 1), 2**64 - 1))
        for start in range(0, len(self.rows), _SAMPLE_ROWS):
            own = self.rows["hash"][start : start + _SAMPLE_ROWS]
            at = np.minimum(np.searchsorted(distinct, own), len(distinct) - 1)
            found[at[distinct[at] == own]] = True
            sample.append(own[own <= limit])
        # A new row equals a training row about as often as a training row equals another.
        copies = np.unique(np.concatenate([distinct[:0], *sample]), return_counts=True)[1]
        by_chance = copies[copies > 1].sum() / max(copies.sum(), 1)
        trained = found[places]
        return trained & is_above_chance(trained.mean(), by_chance, len(trained))

    def save(self, folder: Path) -> dict[str, Any]:
        """Returns what `load` needs beside the folder."""
        np.save(folder / _ROWS, self.rows)
        np.save(folder / _KEPT, self.kept)
        for place, table in enumerate(self.rare.values()):
            write_table(table, folder / f"rare-{place}.arrow")
        return {
            "sample": self.sample.save(folder),
            "fields": self.fields,
            "rare": list(self.rare),
            "kept": len(self.kept),
        }

    @classmethod
    def load(cls, folder: Path, stored: dict[str, Any]) -> "TrainedOn":
        tables = enumerate(stored["rare"])
        return cls(
            RowSample.load(folder, stored["sample"]),
            np.asarray(np.load(folder / _ROWS, mmap_mode="r", allow_pickle=False)),
            stored["fields"],
            {name: read_table(folder / f"rare-{place}.arrow") for place, name in tables},
            np.load(folder / _KEPT) if stored["kept"] else np.zeros(0, np.int64),
        )
