"""The log's rows of each item, from which drawn negatives take the item's columns."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.array_files import write_table
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.vocabulary import Vocabulary

ITEM_ROW = np.dtype([("time", "<i8"), ("row", "<i8"), ("part", "i1")])


@dataclass(frozen=True)
class ItemRows:
    """Finds a real row of an item near a given time."""

    items: Vocabulary
    by_item: Timeline
    """An `ITEM_ROW` for each row of `values`, by the item's position in `items` and by time."""
    values: pa.Table

    def of_training(self) -> "ItemRows":
        return replace(self, by_item=self.by_item.of_splits(["train"]))

    def nearest(self, ids: pa.Array, times: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Rows of `values`, or -1 for an item with none. `draws` in [0, 1) choose among ties."""
        rows, items = self.by_item, self.items.index.find(ids)
        found = np.full(len(items), -1)
        known = (items >= 0) & (rows.offsets[items + 1] > rows.offsets[items])
        items, times, moments = items[known], times[known], rows.events["time"]
        after = rows.end_before(items, times)
        earlier = moments[np.maximum(after - 1, rows.offsets[items])]
        later = moments[np.minimum(after, rows.offsets[items + 1] - 1)]
        moment = np.where(times - earlier <= later - times, earlier, later)
        first, stop = rows.end_before(items, moment), rows.end_before(items, moment + 1)
        found[known] = rows.events["row"][first + (draws[known] * (stop - first)).astype(np.int64)]
        return found

    def save(self, folder: Path) -> None:
        np.save(folder / "item-row-offsets.npy", self.by_item.offsets)
        np.save(folder / "item-rows.npy", self.by_item.events)
        write_table(self.values, folder / "item-row-values.arrow")
