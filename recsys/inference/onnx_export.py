"""An export's ONNX graph, checked against its model in torch."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
from torch import Tensor

from recsys.data.arrays import offsets_of
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.rows import PastEvents, Rows
from recsys.errors import UserError
from recsys.models import Model, RetrievalModel
from recsys.serving.eager import EagerRunner
from recsys.serving.export import GRAPH, Export
from recsys.serving.onnx_runner import Graph

_TOLERANCE = 1e-5
_TRIAL_SIZES = (1, 1, 2, 7, 64, 500, 9)
"""The first has empty bags, and the rows of the last share theirs."""


class OnnxExporter:
    """Makes the graphs for exports of one model, which it traces once. One rank calls."""

    def __init__(self, shapes: dict[str, tuple[int, int]]) -> None:
        self._shapes, self._no_graph = shapes, ""
        self._traced: Any = None

    def write(self, export: Export, model: Model) -> dict[str, Any]:
        """Write an export's graph, and return `graph` or `no_graph` for its manifest."""
        self._export, self._model = export, model
        try:
            if self._traced is not None or not self._no_graph:  # Only tracing fails for good.
                self._no_graph = ""
                (export.folder / GRAPH).write_bytes(self._graph())
                return {"graph": self._facts()}
        except (OSError, MemoryError):
            raise
        except Exception as error:  # A user's model can fail in any way under the tracer.
            self._no_graph = f"ONNX can't express its model ({_cause(error)})"
        return {"no_graph": self._no_graph}

    def graph_with(self, dense: dict[str, Tensor]) -> bytes | None:
        """The last export's with these dense weights: empty if it has none, None if it fails."""
        if self._no_graph:
            return b""
        self._model.load_state_dict(dense)
        with suppress(UserError):
            return self._graph()
        return None

    def _graph(self) -> bytes:
        from recsys.inference.tracing import Traced  # It takes a second, which only this needs.

        widths = {name: width for name, (_, width) in self._shapes.items()}
        self._traced = self._traced or Traced(self._model, widths)
        onnx = self._traced.graph(self._model.state_dict())
        graph = Graph(self._export, onnx, self._facts())
        _require_equal(graph, EagerRunner(self._model), self._export.encoder)
        return onnx

    def _facts(self) -> dict[str, Any]:
        facts = {
            "score_columns": self._model.score_columns(),
            "retrieves": self._model.trained_on == "interactions",
            "tables": self._shapes,
            "feeds": [asdict(feed) for feed in self._traced.feeds],
        }
        if facts["retrieves"]:
            model = cast(RetrievalModel, self._model)
            warning = model.ranking_warning(bool(self._export.encoder.transforms.state.latest))
            facts |= {"top_k": model.top_k, "ranking_warning": warning}
        return facts


def _require_equal(graph: Graph, eager: EagerRunner, encoder: Encoder) -> None:
    random = np.random.default_rng(0)
    for trial, size in enumerate(_TRIAL_SIZES):
        rows = _random_rows(encoder, size, random, empty_bags=trial == 0)
        if trial == len(_TRIAL_SIZES) - 1:
            longest = rows.records["lengths"].sum(axis=1).argmax()
            for key in ("starts", "lengths"):
                rows.records[key] = rows.records[key][longest].copy()
        if name := encoder.features.sequence:
            items, count = _random_rows(encoder, size, random, False), len(rows.values)
            times = np.where(random.random(count) < 0.1, np.nan, np.arange(count) ** 2)
            now = np.full(count, 1e10)
            past = PastEvents(name, 0, items, random.integers(size, size=count), times, now)
            rows = replace(rows, past=past)
        found, wanted = graph(rows).scores, eager(rows).scores
        if not np.isfinite(wanted).all():
            found, wanted = found[np.isfinite(wanted)], wanted[np.isfinite(wanted)]
        gap = np.abs(found - wanted).max(initial=0)
        if not gap <= _TOLERANCE * np.abs(wanted).max(initial=1):
            raise UserError(f"on {size} trial rows, its scores are {gap:.1e} from torch's")


def _random_rows(
    encoder: Encoder, size: int, random: np.random.Generator, empty_bags: bool
) -> Rows:
    form, features = encoder.transforms.row_format, encoder.features
    table_rows = {table.name: table.rows for table in features.tables}
    records = np.zeros(size, form.dtype)
    records["weight"], records["user_item"] = 1, -1
    records["numbers"] = random.normal(size=records["numbers"].shape)
    singles = iter(records["ids"].T)
    bags = zip(records["starts"].T, records["lengths"].T, strict=True)
    values = np.zeros(0, np.int32)
    for feature, is_bag in zip(features.ids, form.is_bag, strict=True):
        if not is_bag:
            next(singles)[:] = random.integers(table_rows[feature.table], size=size)
            continue
        starts, lengths = next(bags)
        if not empty_bags:
            lengths[:] = random.integers(min(feature.max_length, 50) + 1, size=size)
        starts[:] = len(values) + offsets_of(lengths)[:-1]
        drawn = random.integers(table_rows[feature.table], size=lengths.sum(), dtype=np.int32)
        values = np.append(values, drawn)
    return Rows(form, records, values, random.random(len(values) * form.weighted, np.float32))


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].rstrip(".")
