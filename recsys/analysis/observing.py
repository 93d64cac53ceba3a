"""One pass over held-out rows, which keeps what it takes to measure any subset of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys import distributed
from recsys.analysis.held_out import HeldOut, batches_of
from recsys.analysis.intervals import Measured, of_events, of_means, of_predictions
from recsys.analysis.slices import Slicer
from recsys.batch import Batch
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.rows import Rows
from recsys.data.engine import quick_hash
from recsys.data.loading.sample import Sample
from recsys.inference.evaluation import grouped
from recsys.inference.load import Trained
from recsys.metrics.formulas import event_metrics
from recsys.metrics.tally import EXACT_ROWS
from recsys.training.objectives import Objective, Retrieval
from recsys.training.objectives.replay import MOST_EVENTS, Replay

Columns = dict[Any, Any]
"""Arrays of one length: fields of the records and `outputs` by name, and each `Slicer`'s values."""


class Observed:
    """A model's `evaluation` on held-out rows, and a sample of them. All ranks must call."""

    def __init__(
        self, trained: Trained, objective: Objective, rows: HeldOut, slicers: Sequence[Slicer] = ()
    ) -> None:
        self.trained, self.objective, self._split = trained, objective, rows.split
        self.unseen = Counter[str]()
        self._frozen: Observed | None = None
        if isinstance(objective, Retrieval) and objective.replay:
            self._replay(objective.replay, rows, slicers)
            return
        retrieves = isinstance(objective, Retrieval)
        sample = Sample(EXACT_ROWS, _only, by_user=retrieves)
        outputs: list[Tensor] = []

        def note(module: object, given: tuple[Batch], found: Any) -> None:
            if not retrieves and isinstance(found, Tensor):
                outputs.append(gathered(found, given[0]))

        def batches() -> Iterator[Batch]:
            for its, columns in self._chunks(rows, slicers):
                yield from batches_of(trained, its)
                columns |= {"outputs": torch.cat(outputs).numpy()} if outputs else {}
                sample.add(its, columns)
                outputs.clear()

        with trained.module.register_forward_hook(note):
            self.evaluation = objective.evaluate(trained.module, batches(), rows.split)
        chunks, self.sampled = sample.chunks, sample.note()
        self.columns = {name: _joined([chunk[name] for chunk in chunks]) for name in chunks[0]}
        if rows.frozen and grouped(self.evaluation.metrics):
            self._frozen = Observed(trained, objective, rows.frozen)
            self.evaluation = self.evaluation.with_groups_of(self._frozen.evaluation)

    def _chunks(self, rows: HeldOut, slicers: Sequence[Slicer]) -> Iterator[tuple[Rows, Columns]]:
        self._rows = 0
        for it in filter(len, rows.chunks(self.trained, [it.name for it in slicers if it.raw])):
            columns = columns_of(it.rows, self._rows)
            columns |= {slicer: slicer.values(it) for slicer in slicers}
            yield it.rows, columns | ({} if it.hashes is None else {"hash": it.hashes})
            self.unseen.update(self.trained.unknown_in(it))
            self._rows += len(it)

    def _replay(self, replay: Replay, rows: HeldOut, slicers: Sequence[Slicer]) -> None:
        """The columns are those of the events that were ranked, with their `places`."""
        sample = Sample(MOST_EVENTS[rows.split], _only)
        for its, columns in self._chunks(rows, slicers):
            if len(own := replay.positives(its)):
                sample.add(its.only(own), _only(columns | {"rows": its}, own))
        chunks, self.sampled = sample.chunks, sample.note()
        events = replay.joined([chunk.pop("rows") for chunk in chunks], rows.split)
        events = events.only(asked := replay.asked_for(events, rows.split))
        self.columns = _only(
            {it: _joined([each[it] for each in chunks]) for it in chunks[0]}, asked
        )
        self.columns["places"] = places = replay.places(self.trained.module, events, rows.split)
        self.evaluation = replay.evaluation(places, events, replay.counts(self._rows, sample))

    def measure(self, rows: np.ndarray | slice = slice(None)) -> Measured:
        """Measure the sample, or some of its rows."""
        its = {name: values[rows] for name, values in self.columns.items() if isinstance(name, str)}
        live = measure(self.trained, self.objective, self._split, its)
        if self._frozen is None:
            return live
        outputs = {"outputs": self._frozen.columns["outputs"][rows]}
        frozen = measure(self.trained, self.objective, self._split, its | outputs)
        values, influences = grouped(frozen.values), grouped(frozen.influences)
        return Measured(live.values | values, live.influences | influences, live.units)


def measure(
    trained: Trained,
    objective: Objective,
    split: str,
    its: Columns,
    catalogs: Sequence[Catalog] = (),
) -> Measured:
    """Measure rows by their columns. `catalogs` replace a retrieval model's users and items."""
    if not isinstance(objective, Retrieval):
        tasks, groups = trained.encoder.features.tasks, its["group"].T
        group = np.ascontiguousarray(groups[0]) if len(groups) else None
        return of_predictions(
            tasks, its["outputs"], its["labels"], its["weight"], group, its["unit"]
        )
    if "places" in its:
        # Guests share an empty id, but not their luck.
        units = np.where(its["user_item"][:, 0] < 0, np.arange(len(its["unit"])), its["unit"])
        return of_events(event_metrics(its["places"], objective.top_k), units)
    label, pairs = objective.label, its["user_item"]
    wanted = torch.from_numpy(pairs if label is None else pairs[its["labels"][:, label] > 0])
    users, values = objective.per_user.by_user(trained.module, wanted.long(), split, catalogs)
    return of_means(
        values, quick_hash(trained.encoder.transforms.state.catalogs["user"].ids.take(users))
    )


def gathered(outputs: Tensor, batch: Batch) -> Tensor:
    """All ranks' outputs for a batch, on the CPU and without the padding."""
    return distributed.gather_rows(outputs.float())[: batch.total_rows].cpu()


def columns_of(rows: Rows, first: int = 0) -> Columns:
    """Return the columns that metrics need. `first` counts the rows before these."""
    columns = {name: rows.records[name] for name in ("labels", "weight", "group", "user_item")}
    alone = first + np.arange(len(rows))
    return columns | {"unit": columns["group"][:, 0] if rows.format.grouped else alone}


def _only(columns: Columns, rows: np.ndarray) -> Columns:
    def only(its: Any) -> Any:
        if isinstance(its, Rows):
            return its.copy_of(rows)
        return its[rows] if isinstance(its, np.ndarray) else its.take(rows)

    return {name: only(its) for name, its in columns.items()}


def _joined(chunks: list[Any]) -> Any:
    return np.concatenate(chunks) if isinstance(chunks[0], np.ndarray) else pa.concat_arrays(chunks)
