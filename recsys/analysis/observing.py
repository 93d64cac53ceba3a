"""One pass over held-out rows, which keeps what it takes to measure any subset of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys import distributed
from recsys.analysis.held_out import HeldOut, batches_of
from recsys.analysis.intervals import Measured, of_means, of_predictions
from recsys.analysis.sampling import Sample
from recsys.analysis.slices import Slicer
from recsys.batch import Batch
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.rows import Rows
from recsys.data.engine import quick_hash
from recsys.inference.evaluation import Evaluation
from recsys.inference.load import Trained
from recsys.metrics.tally import EXACT_ROWS
from recsys.training.objectives import Objective, Retrieval

Columns = dict[Any, Any]
"""Arrays of one length: fields of the records and `outputs` by name, and each `Slicer`'s values."""


@dataclass(frozen=True)
class Observed:
    """Rows with a model's outputs, of which any subset can be measured. All ranks must call."""

    trained: Trained
    objective: Objective
    part: str
    columns: Columns

    def measure(
        self, rows: np.ndarray | slice = slice(None), catalogs: Sequence[Catalog] = ()
    ) -> Measured:
        """`catalogs` replace a retrieval model's users and items."""
        its = {name: values[rows] for name, values in self.columns.items() if isinstance(name, str)}
        if not isinstance(self.objective, Retrieval):
            tasks, groups = self.trained.encoder.features.tasks, its["group"].T
            group = np.ascontiguousarray(groups[0]) if len(groups) else None
            return of_predictions(
                tasks, its["outputs"], its["labels"], its["weight"], group, its["unit"]
            )
        label, pairs = self.objective.label, its["user_item"]
        wanted = torch.from_numpy(pairs if label is None else pairs[its["labels"][:, label] > 0])
        users, values = self.objective.by_user(
            self.trained.module, wanted.long(), self.part, catalogs
        )
        ids = self.trained.encoder.transforms.catalogs["user"].ids.take(users)
        return of_means(values, quick_hash(ids), len(pairs))


@dataclass(frozen=True)
class Pass:
    """What one pass over held-out rows has found."""

    evaluation: Evaluation
    """Of all rows."""
    observed: Observed
    sampled: str
    """Words to add, if `observed` is a sample."""
    unseen: Counter[str]


def observe(
    trained: Trained, objective: Objective, rows: HeldOut, slicers: Sequence[Slicer] = ()
) -> Pass:
    """Evaluate a model on held-out rows, and keep a sample of them. All ranks must call."""
    retrieves, unseen = isinstance(objective, Retrieval), Counter[str]()
    sample = Sample(EXACT_ROWS, _only, by_user=retrieves)
    outputs: list[Tensor] = []

    def note(module: object, given: tuple[Batch], found: Any) -> None:
        if not retrieves and isinstance(found, Tensor):
            outputs.append(distributed.gather_rows(found.float())[: given[0].total_rows].cpu())

    def batches() -> Iterator[Batch]:
        for encoded in rows.pieces(trained, [it.name for it in slicers if it.raw]):
            if len(encoded):
                columns = columns_of(encoded.rows, sample.offered)
                columns |= {slicer: slicer.values(encoded) for slicer in slicers}
                columns |= {} if encoded.hashes is None else {"hash": encoded.hashes}
                yield from batches_of(trained, encoded.rows)
                columns |= {"outputs": torch.cat(outputs).numpy()} if outputs else {}
                sample.add(encoded.rows, columns)
                unseen.update(trained.unknown_in(encoded))
                outputs.clear()

    with trained.module.register_forward_hook(note):
        evaluation = objective.evaluate(trained.module, batches(), rows.part)
    pieces = sample.pieces
    columns = {name: _joined([piece[name] for piece in pieces]) for name in pieces[0]}
    return Pass(evaluation, Observed(trained, objective, rows.part, columns), sample.note(), unseen)


def columns_of(rows: Rows, first: int = 0) -> Columns:
    """Return the columns that metrics need. `first` counts the rows before these."""
    columns = {name: rows.records[name] for name in ("labels", "weight", "group", "user_item")}
    alone = first + np.arange(len(rows))
    return columns | {"unit": columns["group"][:, 0] if rows.format.grouped else alone}


def _only(columns: Columns, rows: np.ndarray) -> Columns:
    return {
        name: its[rows] if isinstance(its, np.ndarray) else its.take(rows)
        for name, its in columns.items()
    }


def _joined(pieces: list[Any]) -> Any:
    return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else pa.concat_arrays(pieces)
