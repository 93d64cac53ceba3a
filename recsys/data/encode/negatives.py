"""`data.negatives`: each positive row again, with other items and the label 0.

The draws follow from the row's user, item and time, so a file that is evaluated later gets the
negatives that it would have had as the test part.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS
from recsys.data.encode.fields import Parsed, floats, length_of, plain
from recsys.data.encode.parsing import join_sides, stored_values
from recsys.data.encode.transforms import Transforms
from recsys.data.engine import stable_hash
from recsys.data.shuffle import random_bits


def columns_of_the_item(fitted: Transforms) -> list[str]:
    """The log's own columns that change with it."""
    return [column for column, role in fitted.follows.items() if role == "item"]


class DrawnNegatives:
    """For the rows of one part. Those of the training part know of no held-out event."""

    def __init__(self, fitted: Transforms, part: str) -> None:
        assert fitted.events is not None
        self._fitted, self._schema = fitted, fitted.schema
        self._events = fitted.events.of_parts(["train"]) if part == "train" else fitted.events
        unknown = ["test"] if part == "test" else ["valid", "test"]
        known = (fitted.latest_before[it] for it in unknown if it in fitted.latest_before)
        self._latest = next(known, fitted.latest)["item"]

    @cached_property
    def _pool(self) -> np.ndarray:
        """The catalog's positions of the items that somebody has met."""
        return np.flatnonzero(np.bincount(self._events.events["item"]))

    def added_to(self, parsed: Parsed) -> Iterator[tuple[Parsed, np.ndarray]]:
        """Pieces in which a row's negatives follow it, and the row of `parsed` behind each row."""
        rows, size = length_of(parsed), max(1, CHUNK_ROWS // (1 + self._schema.negatives))
        for start in range(0, rows, size):
            piece = {field: values[start : start + size] for field, values in parsed.items()}
            both, sources = self._with_negatives(piece)
            yield both, start + sources

    def _with_negatives(self, parsed: Parsed) -> tuple[Parsed, np.ndarray]:
        (label,), rows = self._schema.task_fields(), length_of(parsed)
        parsed = {label: pa.array(np.ones(rows))} | parsed
        drawn = self._draw(parsed)
        drawn[~(floats(parsed[label]) > 0)] = -1
        kept = np.column_stack([np.ones(rows, bool), drawn >= 0])
        sources, places = np.nonzero(kept)
        others = self._described(drawn[drawn >= 0])
        others[label] = pa.array(np.zeros(len(sources) - rows))
        either = np.where(places == 0, sources, rows + np.cumsum(places > 0) - 1)
        both = {}
        for field, values in parsed.items():
            if field in others:
                own = plain(values)
                found = pa.concat_arrays([own, plain(others[field]).cast(own.type)]).take(either)
            else:
                found = plain(values).take(sources)
            both[field] = found.dictionary_encode() if field.kind == "id" else found
        return both, sources

    def _described(self, items: np.ndarray) -> Parsed:
        fitted, schema, columns = self._fitted, self._schema, columns_of_the_item(self._fitted)
        fields = [field for field in schema.log_fields() if field.column in columns]
        found = stored_values(self._latest, items, fields)
        ids = fitted.catalogs["item"].ids.take(items).cast(pa.string())
        found[schema.role("item")] = ids.dictionary_encode()
        join_sides(found, fitted.sides, schema.fields(labels=False))
        return found

    def _draw(self, parsed: Parsed) -> np.ndarray:
        """[rows, negatives] positions in the catalog, or -1 where no item is new to the user.

        A row's draws are spread evenly over its choices, so they seldom repeat.
        """
        count, pool = self._schema.negatives, self._pool
        users, items = (
            self._fitted.catalogs[role].index.find(parsed[self._schema.role(role)])
            for role in ("user", "item")
        )
        distinct, owners = np.unique(users, return_inverse=True)
        offsets, met = self._events.items_met(distinct[distinct >= 0])
        offsets = np.append(np.zeros(np.count_nonzero(distinct < 0), np.int64), offsets)
        lengths, met = np.diff(offsets), np.searchsorted(pool, met)
        choices = (len(pool) - lengths)[owners, None]
        # Before a user's j-th met item lie this many new ones.
        of_user = np.repeat(np.arange(len(distinct)), lengths)
        gaps = of_user << 32 | met - (np.arange(len(met)) - offsets[of_user])

        def new_item(place: np.ndarray) -> np.ndarray:
            before = np.searchsorted(gaps, owners[:, None] << 32 | place, "right")
            found = place + before - offsets[owners, None]
            return np.append(pool, -1)[np.where(choices > 0, found, -1)]

        bits = random_bits(0, self._hashes(parsed)[:, None] + np.arange(count, dtype=np.uint64))
        places = (np.arange(count) + (bits >> 32) / 2**32) / count * choices
        places = places.astype(np.int64)
        drawn = new_item(places)
        # A row of a later file is not among the events.
        if (own := drawn == items[:, None]).any():
            drawn = np.where(own, new_item((places + 1) % np.maximum(choices, 1)), drawn)
        return np.where(drawn == items[:, None], -1, drawn)

    def _hashes(self, parsed: Parsed) -> np.ndarray:
        schema, total = self._schema, np.zeros(length_of(parsed), np.uint64)
        if "time" in schema.roles:
            total += parsed[schema.role("time")].fill_null(0).to_numpy().view(np.uint64)
        for role in ("user", "item"):
            ids = plain(parsed[schema.role(role)]).dictionary_encode()
            total = random_bits(0, total) + stable_hash(ids.dictionary)[ids.indices.to_numpy()]
        return random_bits(0, total)
