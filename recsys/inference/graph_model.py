"""An export's ONNX graph behind the interface of a model, for the code that takes torch batches."""

from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.batch import Batch
from recsys.data.cells.values import offsets_of
from recsys.data.encoder.blocks import InBlocks
from recsys.models import Inputs, Model
from recsys.serving.export import Export
from recsys.serving.onnx_runner import Computed, FeatureIds, Graph, GraphRows


class GraphModel(Model):
    """A model that runs an export's graph on the CPU, and so needs no class of the user's."""

    def __init__(self, export: Export, model_class: Any, device: torch.device) -> None:
        """`device` is the one on which the ranks exchange its results."""
        super().__init__(Inputs(export.encoder.features))
        self.graph, self.device = Graph.of(export, model_class), device
        self._export, self._facts = export, export.manifest["graph"]
        if self._facts["retrieves"]:
            self.trained_on = "interactions"  # type: ignore[misc]
            self.top_k = self._facts["top_k"]

    def forward(self, batch: Batch) -> Tensor:
        return _padded(self._computed(batch).outputs, batch)

    def scores(self, batch: Batch) -> Tensor:
        """The graph's own, since the model may have had its own `scores_from_outputs`."""
        return _padded(self._computed(batch).scores, batch)

    def score_columns(self) -> list[str]:
        return self._facts["score_columns"]

    def unread_features(self) -> list[str]:
        return self._export.manifest["unread"]

    def ranking_warning(self, latest_values: bool = True) -> str | None:
        return self._facts["ranking_warning"]

    def _computed(self, batch: Batch) -> Computed:
        batch = batch.to(torch.device("cpu"))
        sources, blocks = [_graph_rows(batch)], {}
        if (past := batch.past) is not None and past.items is not None:
            sources.append(_graph_rows(past.items))
            blocks = {name: getattr(past, name).numpy() for name in InBlocks._fields}
            blocks["last"] = blocks["last"][: len(sources[0].numbers)]
        self._export.watch.require_unwritten()
        computed = self.graph.run(self.graph.inputs_of(sources, blocks))
        self._export.watch.require_unwritten()
        return computed


def _graph_rows(batch: Batch) -> GraphRows:
    """Without the padding, but for one row on a rank that has nothing else."""
    ids, count, bags = batch.ids, max(1, int(batch.mask.sum())), {}
    # In NumPy, since `to_dict` would wake torch's threads, which then spin beside the graph.
    values, by_key = ids.values().numpy(), ids.lengths().numpy().reshape(-1, len(batch.mask))
    spans = starmap(slice, pairwise(offsets_of(by_key.sum(axis=1))))
    for name, lengths, span in zip(ids.keys(), by_key[:, :count], spans, strict=True):
        weights = None if ids.weights_or_none() is None else ids.weights().numpy()[span]
        is_single = weights is None and (lengths == 1).all()
        bags[name] = FeatureIds(values[span], None if is_single else lengths, weights)
    return GraphRows(batch.numbers[:count].numpy(), bags)


def _padded(values: np.ndarray, batch: Batch) -> Tensor:
    found = torch.from_numpy(values).to(batch.mask.device)
    return torch.cat([found, found.new_zeros(len(batch.mask) - len(found), *found.shape[1:])])
