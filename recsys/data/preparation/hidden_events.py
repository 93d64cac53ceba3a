"""Keeping held-out events out of the histories that a log's own columns hold."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import list_lengths, offsets_of
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.transforms import Transforms
from recsys.data.field import Field
from recsys.data.settings import Split


@dataclass(frozen=True)
class HiddenEvents:
    """Unless a split goes by time, a row's history column may name a later part's answer."""

    fitted: Transforms
    fields: list[Field]
    pairs: np.ndarray
    """Of a user and an item, ascending."""
    parts: np.ndarray
    """The first that has each pair."""

    @classmethod
    def of(cls, fitted: Transforms, split: Split | None) -> "HiddenEvents | None":
        schema, log = fitted.schema, fitted.state.events
        histories = (it for it in schema.features.values() if it.of == schema.feature_of("item"))
        fields = [field for spec in histories if spec.of for field in spec.how.fields]
        if not (
            fields and log is not None and schema.hides_held_out and split in ("random", "stable")
        ):
            return None
        users = np.repeat(np.arange(len(log.offsets) - 1), np.diff(log.offsets))
        order = np.argsort(log.events["part"], kind="stable")
        pairs, first = np.unique((users << 32 | log.events["item"])[order], return_index=True)
        return cls(fitted, fields, pairs, log.events["part"][order[first]]) if len(pairs) else None

    def removed_from(self, parsed: Parsed, parts: np.ndarray) -> Parsed:
        """With the items that a row's user meets only in a later part made empty."""
        catalogs, parsed = self.fitted.state.catalogs, dict(parsed)
        users = catalogs["user"].index.find(parsed[self.fitted.schema.role("user")])
        for field in filter(parsed.__contains__, self.fields):
            items, lengths = parsed[field].flatten(), list_lengths(parsed[field])
            pairs = users.astype(np.int64).repeat(lengths) << 32 | catalogs["item"].index.find(
                items
            )
            at = np.minimum(np.searchsorted(self.pairs, pairs), len(self.pairs) - 1)
            later = (self.pairs[at] == pairs) & (self.parts[at] > parts.repeat(lengths))
            kept = pc.if_else(later, "", items)
            parsed[field] = pa.LargeListArray.from_arrays(offsets_of(lengths), kept)
        return parsed
