"""A retrieval export's vectors for the users and items that it knows, kept current with events."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import Values
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.data.settings import SPLITS
from recsys.errors import require
from recsys.serving.live import LiveState
from recsys.serving.requests import ROWS_AT_ONCE
from recsys.serving.search import CurrentVectors, ItemVectors


class CatalogVectors:
    """Computes vectors with the export's `runner`, and finds similar items. Any thread may call."""

    def __init__(
        self, encoder: Encoder, rows: RequestEncoder, live: LiveState, runner: Any
    ) -> None:
        self._encoder, self._rows, self._live, self._runner = encoder, rows, live, runner
        self._fitted, self._schema = encoder.transforms, encoder.transforms.schema
        self._current: CurrentVectors | None = None
        self._blank: tuple[CurrentVectors, np.ndarray] | None = None

    def of(self, role: str, only: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Of all users or items in the catalog's order, or of `only` these, in chunks."""
        for rows in self._encoder.catalog(role, SPLITS).chunks(only):
            for chunk in rows.pieces(ROWS_AT_ONCE):
                yield self._runner(chunk).outputs[:, int(role == "item")]

    @cached_property
    def stored(self) -> ItemVectors:
        """The items', from before any event. Computed, where the export holds none."""
        return ItemVectors.of(np.concatenate(list(self.of("item"))))

    def current(self) -> CurrentVectors:
        """The vectors of new and changed items are computed here, when they are next needed."""

        def update(items: np.ndarray) -> None:
            vectors = np.concatenate(list(self.of("item", items)))
            self._current = (self._current or self._unchanged).changed(items, vectors)

        self._live.refresh(update)
        return self._current or self._unchanged

    def similar(self, item: Any, position: int, top_k: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and cosines of the items nearest to `item`, which lies at `position`."""
        items = self.current()
        require(0 <= position < len(items), "item", item, "is not among the export's items")
        blank = self._blank_items(items)
        require(
            position not in blank,
            "item",
            item,
            "has no vector of its own: training saw it too seldom, and no column describes it. "
            "Train with data.min_count=1 on rows that hold it",
        )
        vector, left_out = items.take(np.array([position]))[0], np.append(blank, position)
        if self._without_rows(np.array([position])).size:
            left_out = np.append(left_out, self._without_rows(items.along(vector)))
        return items.best(vector, top_k, left_out, cosine=True)

    @cached_property
    def _unchanged(self) -> CurrentVectors:
        return CurrentVectors.of(self.stored)

    def _blank_items(self, items: CurrentVectors) -> np.ndarray:
        """Those that share the vector of an unknown item of which nothing is known."""
        if (known := self._blank) is None or known[0] is not items:
            values: Values = {self._schema.role("item"): [""]}
            self._rows.add_latest(values, "item", self._schema.log_fields())
            vector = self._runner(self._rows.encode(values, 1)[0]).outputs[0, 1]
            known = self._blank = items, self._without_rows(items.along(vector))
        return known[1]

    def _without_rows(self, items: np.ndarray) -> np.ndarray:
        """Those of these catalog positions whose ids have no row in the item's table."""
        feature = self._schema.feature_of("item")
        if feature is None or feature not in self._rows.counted:
            return items[:0]
        ids = self._fitted.state.catalogs["item"].index.ids_at(items.tolist())
        return items[np.equal(self._fitted.rows_of_few(self._schema.table_of(feature), ids), 0)]
