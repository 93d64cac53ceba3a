"""Stand-ins for TorchRec's collections, which look rows up in read-only tables."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recsys.features import table_name

RowsOf = Callable[[Tensor], Tensor]
"""A table: from ids to [ids, width], on the ids' device."""


def use_stored_tables(model: nn.Module, tables: Mapping[str, RowsOf]) -> None:
    """Replace each plain collection in `model`."""
    for name, child in model.named_children():
        if isinstance(child, EmbeddingBagCollection):
            setattr(model, name, PooledLookup(child, tables))
        elif isinstance(child, EmbeddingCollection):
            setattr(model, name, UnpooledLookup(child, tables))
        else:
            use_stored_tables(child, tables)


class PooledLookup(nn.Module):
    """An `EmbeddingBagCollection` whose rows come from stored tables."""

    def __init__(self, plain: EmbeddingBagCollection, tables: Mapping[str, RowsOf]) -> None:
        super().__init__()
        configs = plain.embedding_bag_configs()
        self.weighted = plain.is_weighted()
        self.keys = [key for keys in get_embedding_names_by_table(configs) for key in keys]
        self.widths = [config.embedding_dim for config in configs for _ in config.feature_names]
        self.tables = tables
        self.lookups = [
            (feature, table_name(config.name), config.pooling == PoolingType.MEAN)
            for config in configs
            for feature in config.feature_names
        ]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        by_feature, pooled = features.to_dict(), []
        for feature, table, mean in self.lookups:
            ids = by_feature[feature]
            rows = self.tables[table](ids.values())
            sums = embedding_bag(
                torch.arange(len(rows), device=rows.device),
                rows,
                ids.offsets()[:-1].long(),
                mode="sum",
                per_sample_weights=ids.weights() if self.weighted else None,
            )
            pooled.append(sums / ids.lengths().clamp(min=1).unsqueeze(1) if mean else sums)
        return KeyedTensor(self.keys, self.widths, torch.cat(pooled, dim=1))


class UnpooledLookup(nn.Module):
    """An `EmbeddingCollection` whose rows come from stored tables."""

    def __init__(self, plain: EmbeddingCollection, tables: Mapping[str, RowsOf]) -> None:
        super().__init__()
        configs = plain.embedding_configs()
        self.need_indices = plain.need_indices()
        self.tables = tables
        self.lookups = {
            key: (feature, table_name(config.name))
            for config, keys in zip(configs, plain.embedding_names_by_table(), strict=True)
            for feature, key in zip(config.feature_names, keys, strict=True)
        }

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        by_feature, found = features.to_dict(), {}
        for key, (feature, table) in self.lookups.items():
            ids = by_feature[feature]
            indices = ids.values() if self.need_indices else None
            found[key] = JaggedTensor(self.tables[table](ids.values()), indices, ids.lengths())
        return found
