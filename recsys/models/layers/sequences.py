"""Unpooled lookups: a vector for each id of a feature."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig

from recsys.batch import Batch
from recsys.features import module_key
from recsys.models.base import Inputs
from recsys.models.layers.indexing import sum_rows
from recsys.models.layers.tables import META


@dataclass
class Entries:
    """One feature's ids in a batch, row after row."""

    vectors: Tensor
    """[entries, width], times the id's weight where ids have weights."""
    rows: Tensor
    """[entries]: the batch row of each."""
    lengths: Tensor
    """[B]."""
    mean: bool
    """Whether its table pools by the mean."""

    def weighted_sum(self, weights: Tensor | float) -> Tensor:
        """[B, width], given [entries, 1]."""
        return sum_rows(self.vectors * weights, self.rows, self.lengths.shape[0])

    def pool(self) -> Tensor:
        """[B, width], as a pooled lookup would give."""
        total = self.weighted_sum(1.0)
        return total / self.lengths.clamp(min=1).unsqueeze(1) if self.mean else total


class Sequences(nn.Module):
    """Batch -> `Entries` for every feature of `tables`, which no other collection may hold."""

    def __init__(self, inputs: Inputs, tables: Collection[str]) -> None:
        super().__init__()
        features = inputs.features
        ids = [feature for feature in features.ids if feature.table in tables]
        self.widths = {feature.name: inputs.width(feature.table) for feature in ids}
        means = {table.name for table in features.tables if table.pooling == "mean"}
        self.means = {feature.name for feature in ids if feature.table in means}
        self.weighted = features.weighted
        configs = [
            EmbeddingConfig(
                name=module_key(table.name),
                num_embeddings=table.rows,
                embedding_dim=inputs.width(table.name),
                feature_names=[feature.name for feature in ids if feature.table == table.name],
            )
            for table in features.tables
            if table.name in tables
        ]
        # TorchRec allows one width in a collection.
        self.collections = nn.ModuleList(
            EmbeddingCollection([c for c in configs if c.embedding_dim == width], META)
            for width in sorted(set(self.widths.values()))
        )

    def forward(self, batch: Batch) -> dict[str, Entries]:
        found = {}
        for collection in self.collections:
            found.update(collection(batch.ids).items())
        entries = {}
        for name in self.widths:
            vectors, ids = found[name].values(), batch.ids[name]
            if self.weighted:
                vectors = vectors * ids.weights().unsqueeze(1)
            rows = torch.repeat_interleave(ids.lengths().long(), output_size=vectors.shape[0])
            entries[name] = Entries(vectors, rows, ids.lengths(), name in self.means)
        return entries
