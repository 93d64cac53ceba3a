"""Running an export's dense part as ONNX, fed with rows of its mapped tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from recsys.data.arrays import offsets_of, ranges
from recsys.data.encoder.rows import Rows
from recsys.errors import UserError
from recsys.serving.export import GRAPH, Export
from recsys.serving.weights import StoredTable

OUTPUTS = ["outputs", "scores"]


class Computed(NamedTuple):
    """A model's outputs and scores for some rows."""

    outputs: np.ndarray
    """What the model's `forward` returned."""
    scores: np.ndarray
    """float64 [rows, score columns]."""


@dataclass(frozen=True)
class Feed:
    """One input of the graph."""

    name: str
    kind: Literal["mask", "numbers", "pooled", "vectors", "ids", "lengths", "weights", "past"]
    """`past` is the array of `InBlocks` that has the feed's name."""
    features: Sequence[str] = ()
    """`pooled` holds several side by side; the kinds after it are of one, row after row."""
    tables: Sequence[str] = ()
    means: Sequence[bool] = ()
    weighted: bool = False
    of_items: bool = False
    """Whether it describes the items of the rows' sequences, in place of the rows."""
    part: Literal["all", "own", "shared"] = "all"
    """A list that all rows share is given once, in `shared`, and then `own` is empty.
    Other lists are in `own`, and then `shared` is empty."""


class FeatureIds(NamedTuple):
    """One feature's ids in all rows; or in the first alone, where all rows have the same."""

    ids: np.ndarray
    lengths: np.ndarray | None
    """None where each row has one id."""
    weights: np.ndarray | None = None


class GraphRows(NamedTuple):
    """Rows as the graph reads them: their numbers, and their ids by feature."""

    numbers: np.ndarray
    bags: Mapping[str, FeatureIds]


class Graph:
    """An ONNX graph with its tables. A call takes one thread, and calls may run side by side."""

    def __init__(self, export: Export, onnx: bytes, facts: dict[str, Any]) -> None:
        """`facts` describe the graph, as `graph` does in an export's manifest."""
        self.session = _session(onnx)
        self.score_columns, self.retrieves = facts["score_columns"], facts["retrieves"]
        self.feeds = [Feed(**feed) for feed in facts["feeds"]]
        self._tables = export.tables(facts["tables"])

    @classmethod
    def of(cls, export: Export, model_class: type | None) -> "Graph":
        """Load an export's newest graph. A class isn't needed, but must be right if given."""
        stored = export.manifest["model"]["model._target_"]
        if model_class is not None and (given := model_class.__name__) != stored.rpartition(".")[2]:
            raise UserError(f"The model's class is {stored!r}, but {given!r} was given.")
        onnx = export.weights.newer.graph or (export.folder / GRAPH).read_bytes()
        return cls(export, onnx, export.manifest["graph"])

    def __call__(self, rows: Rows) -> Computed:
        return self.run(self.inputs(rows))

    def run(self, inputs: Mapping[str, np.ndarray]) -> Computed:
        return Computed(*self.session.run(OUTPUTS, inputs))

    def inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        if rows.past is None:
            return self.inputs_of([_graph_rows(rows)], {})
        items, blocks = rows.sequences()
        return self.inputs_of([_graph_rows(rows), _graph_rows(items)], blocks._asdict())

    def inputs_of(
        self, sources: Sequence[GraphRows], blocks: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """`sources` are the rows, and then the items of the sequences in `blocks`."""
        return {
            f.name: blocks[f.name] if f.kind == "past" else self._input(f, *sources[f.of_items])
            for f in self.feeds
        }

    def _input(self, feed: Feed, numbers: np.ndarray, bags: Mapping[str, FeatureIds]) -> np.ndarray:
        count = len(numbers)
        if feed.kind == "mask":
            return np.ones(count, bool)
        if feed.kind == "numbers":
            return np.ascontiguousarray(numbers)
        if feed.kind == "pooled":
            tables = [self._tables[name] for name in feed.tables]
            pooled = np.empty((count, sum(table.weight.shape[1] for table in tables)), np.float32)
            start = 0
            for name, table, mean in zip(feed.features, tables, feed.means, strict=True):
                stop = start + table.weight.shape[1]
                pooled[:, start:stop] = _pool(table, bags[name], mean, feed.weighted)
                start = stop
            return pooled
        ids, lengths, weights = bags[feed.features[0]]
        is_shared = count > 1 and lengths is not None and len(lengths) == 1
        if feed.part == ("own" if is_shared else "shared"):
            ids, lengths, weights = ids[:0], np.zeros(count, np.int32), None
        if feed.kind == "vectors":
            values = self._tables[feed.tables[0]].rows(ids)
        elif feed.kind == "weights":
            values = np.ones(len(ids), np.float32) if weights is None else weights
        elif feed.kind == "lengths":
            values = np.ones(len(ids), np.int32) if lengths is None else lengths.astype(np.int32)
        else:
            values = ids.astype(np.int64)
        if is_shared and feed.part == "all":
            return np.tile(values, (count, *[1] * (values.ndim - 1)))
        return values


def _graph_rows(rows: Rows) -> GraphRows:
    form, records = rows.format, rows.records
    singles = iter(records["ids"].T)
    places = zip(records["starts"].T, records["lengths"].T, strict=True)
    found = {}
    for place, (name, is_bag) in enumerate(zip(form.keys, form.is_bag, strict=True)):
        found[name] = _bag(rows, *next(places)) if is_bag else FeatureIds(next(singles), None)
        if place in rows.absent:
            found[name] = FeatureIds(np.zeros(0, np.int32), np.zeros(1, np.int32))
    return GraphRows(records["numbers"], found)


def _bag(rows: Rows, starts: np.ndarray, lengths: np.ndarray) -> FeatureIds:
    if len(starts) == 1 or (starts[0] == starts[-1] and (lengths == lengths[0]).all()):
        entries: slice | np.ndarray = slice(starts[0], starts[0] + lengths[0])
        lengths = lengths[:1]
    else:
        entries = ranges(starts, lengths)
    weights = rows.weights[entries] if rows.format.weighted else None
    return FeatureIds(rows.values[entries], lengths, weights)


def _pool(table: StoredTable, bags: FeatureIds, mean: bool, weighted: bool) -> np.ndarray:
    """[rows, width], or one vector that all rows share."""
    ids, lengths = bags.ids, bags.lengths
    if lengths is None:
        is_shared = len(ids) > 1 and ids[0] == ids[-1] and (ids == ids[0]).all()
        return table.rows(ids[:1] if is_shared else ids)
    vectors = table.rows(ids)
    if weighted and bags.weights is not None:
        vectors *= bags.weights[:, None]
    if len(lengths) == 1:
        return vectors.sum(axis=0) / (max(len(vectors), 1) if mean else 1)
    sums, filled = np.zeros((len(lengths), vectors.shape[1]), np.float32), lengths > 0
    sums[filled] = np.add.reduceat(vectors, offsets_of(lengths)[:-1][filled], axis=0)
    return sums / np.maximum(lengths, 1)[:, None] if mean else sums


def _session(onnx: bytes) -> Any:
    # Its builds report their use to their makers, unless told otherwise before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # It would keep a plan for each shape of the inputs, and histories give thousands.
    options.enable_mem_pattern = False
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
