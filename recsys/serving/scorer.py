"""Scoring and recommending from an export, in one process."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.progress import tell, warn
from recsys.errors import require, require_one_of
from recsys.serving.live import REQUEST_ID
from recsys.serving.requests import for_each
from recsys.serving.rules import Rules
from recsys.serving.served import Ranked, Served
from recsys.storage import atomic_write, resolve_path, writing
from recsys.storage.ownership import require_our_table, sign


class Scorer:
    """A model from `recsys export`. It needs no torch, and many threads may share it.

    scores = Scorer.load("exported").score({"item": ["a", "b"]}, context={"user": "u1"})
    """

    def __init__(self, served: Served) -> None:
        self._served = served
        self._unknown: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._warned: set[str] = set()

    @classmethod
    def load(
        cls,
        folder: str | Path,
        model_class: type | None = None,
        *,
        verify_all: bool = False,
        exact: bool = False,
    ) -> "Scorer":
        """Tables, vocabularies and histories are mapped, not read.

        A damaged file raises `UserError`. Above 4 GiB, each block of an export is verified
        when it is first needed, or here with `verify_all`. `exact` passes over a FAISS index.
        A model of your own needs its `model_class` only if the export has no ONNX graph.
        """
        served = Served.open(folder, model_class, verify_all=verify_all, exact=exact)
        for note in served.notes:
            tell(note)
        return cls(served)

    @property
    def tasks(self) -> list[str]:
        """The labels' names, in the order of the scores' columns."""
        return [task.name for task in self._served.encoder.features.tasks]

    @property
    def unknown(self) -> dict[str, int]:
        """For each feature, how many of the ids given so far were outside its vocabulary."""
        with self._counting:
            return dict(self._unknown)

    def score(self, rows: Any, context: Mapping[str, Any] | None = None) -> np.ndarray:
        """Score a pandas frame, an Arrow table, a dict of lists, a list of dicts or a file.

        `context` holds one value for each column that all rows share. Returns float64 [rows], or
        [rows, tasks] for several tasks: probabilities, predictions of a regression label, or a
        retrieval model's dot products.
        """
        scores, unknown = self._served.score(rows, context)
        self._count(unknown)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def observe(self, rows: Any, context: Mapping[str, Any] | None = None) -> int:
        """Take events into histories, seen items and counters, and return how many were new.

        They are rows of the log, in any form that `score` takes. Each needs its time and, for a
        labelled model, a label. Those that the export holds already are skipped. An error changes
        nothing.
        """
        new = self._served.observe(rows, context)
        if not self._served.live.keeps_events:
            self._warn_once("This model keeps no histories or counters, so events change nothing.")
        self._name_ignored()
        return new

    def add_items(self, rows: Any) -> None:
        """Make items known and recommendable, or change their values.

        Each row has the item's id, and any columns that describe it. A missing value leaves the
        known one in place. An error changes nothing.
        """
        self._served.add_items(rows)
        self._name_ignored()

    def recommend(
        self,
        context: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        top_k: int = 10,
        *,
        exclude_seen: bool | None = None,
        exclude: Collection[Any] | None = None,
        only: Collection[Any] | None = None,
        where: Mapping[str, Any] | None = None,
        max_age: str | float | None = None,
    ) -> pa.Table:
        """`rank`, `item` and `score` for one user, who is named or described by a history.

        By default, seen items are left out unless the model was trained with `data.repeats`.
        `exclude` and `only` list items. `where` gives columns of the item the values that they may
        have, or a `min` and a `max`. `max_age`, such as `6h`, counts from an item's first event.
        For a list of contexts, a first column `context` has each one's place in it, from 0.
        """
        selection = self._served.select(Rules(exclude, only, where, max_age))

        def best(one: Any) -> pa.Table:
            found = self._served.recommend(
                one, top_k, exclude_seen=exclude_seen, selection=selection
            )
            return self._table(found)

        if not isinstance(context, list | tuple):
            return best(context)
        tables = for_each(context, best)
        places = np.arange(len(tables)).repeat([len(it) for it in tables])
        tables = tables or [self._table(Ranked([], np.zeros(0, np.float32), {}))]
        return pa.concat_tables(tables).add_column(0, "context", [places]).combine_chunks()

    def similar_items(self, item: Any, top_k: int = 10) -> pa.Table:
        """`rank`, `item` and `score` of the other items, by the cosine of their vectors."""
        return self._table(self._served.similar(item, top_k))

    def item_vectors(self) -> tuple[list[str], np.ndarray]:
        """All items' raw ids, and their read-only float32 [items, width] vectors."""
        self._served.export.watch.require_unwritten()
        self._served.require_vectors()
        vectors = self._served.vectors.current().whole
        return self._served.encoder.catalog("item").ids[: len(vectors)].to_pylist(), vectors

    def user_vectors(self, rows: Any) -> np.ndarray:
        """float32 [rows, width]. Each row describes a user as the context of `recommend` does."""
        vectors, unknown = self._served.user_vectors(rows)
        self._count(unknown)
        return vectors

    def write_vectors(self, role: str, path: str | Path) -> int:
        """Write every `item` or `user` to Parquet as `id` and `vector`, and return their number."""
        from pyarrow import parquet

        require_one_of("role", role, ("item", "user"))
        path = resolve_path(path)
        require(path.suffix == ".parquet", "output", str(path), "must end in .parquet")
        self._served.require_vectors()
        width = self._served.vectors.stored.vectors.shape[1]
        ids, written = self._served.encoder.transforms.state.catalogs[role].ids, 0
        schema = pa.schema({"id": pa.string(), "vector": pa.list_(pa.float32(), width)})
        require_our_table(path, schema)
        self._served.export.watch.require_unwritten()
        with atomic_write(path) as staging, writing(path):
            with parquet.ParquetWriter(staging, schema) as writer:
                for vectors in self._served.vectors.of(role, np.arange(len(ids))):
                    lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
                    columns = [ids.slice(written, len(lists)), lists]
                    writer.write_table(pa.table(columns, schema=schema))
                    written += len(lists)
            self._served.export.watch.require_unwritten()
            sign(staging)
        return written

    def _table(self, ranked: Ranked) -> pa.Table:
        self._count(ranked.unknown)
        ranks, items = np.arange(1, len(ranked.items) + 1), pa.array(ranked.items, pa.string())
        return pa.table({"rank": ranks, "item": items, "score": ranked.scores})

    def _name_ignored(self) -> None:
        for name in sorted(self._served.live.ignored - {REQUEST_ID}):
            self._warn_once(f"The log had no column {name!r}, so it is left out.")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(text)

    def _count(self, unknown: Mapping[str, int]) -> None:
        if not unknown:
            return
        with self._counting:
            first = [f"{name} {n:,}" for name, n in unknown.items() if name not in self._unknown]
            self._unknown.update(unknown)
        if first:
            warn(
                f"Ids outside the vocabularies, scored as unknown: {', '.join(first)}. This is "
                "said once for each feature; `scorer.unknown` keeps count."
            )
