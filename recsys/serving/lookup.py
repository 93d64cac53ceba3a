"""Read-only tables, and stand-ins for TorchRec's collections that look rows up in them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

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


@dataclass(frozen=True)
class StoredTable:
    """Float weights, or int8 ones that stand for `weight * scale + offset`, row by row."""

    weight: Tensor
    scale: Tensor | None = None
    offset: Tensor | None = None
    before_reading: Callable[[Tensor], None] | None = None
    """Hears which rows are about to be read, and raises if they are damaged."""

    @classmethod
    def quantized(cls, weight: Tensor) -> "StoredTable":
        """Each value comes back within 1/510 of its row's range."""
        low, high = weight.aminmax(dim=1, keepdim=True)
        scale = (high - low) / 255
        levels = ((weight - low) / scale).nan_to_num(0, 0, 0).round().clamp(0, 255) - 128
        return cls(levels.to(torch.int8), scale.squeeze(1), (low + 128 * scale).squeeze(1))

    def rows(self, ids: Tensor) -> Tensor:
        """[ids, width] on the ids' device. The table itself stays in its mapped file."""
        index = ids.to(self.weight.device)
        if self.before_reading is not None:
            self.before_reading(index)
        rows = self.weight.index_select(0, index)
        if self.scale is not None and self.offset is not None:
            rows = rows * self.scale[index, None] + self.offset[index, None]
        return rows.to(ids.device)


def use_stored_tables(model: nn.Module, tables: Mapping[str, StoredTable]) -> None:
    """Replace each plain collection in `model`."""
    for name, child in model.named_children():
        if isinstance(child, EmbeddingBagCollection):
            setattr(model, name, _PooledLookup(child, tables))
        elif isinstance(child, EmbeddingCollection):
            setattr(model, name, _UnpooledLookup(child, tables))
        else:
            use_stored_tables(child, tables)


class _PooledLookup(nn.Module):
    def __init__(self, plain: EmbeddingBagCollection, tables: Mapping[str, StoredTable]) -> None:
        super().__init__()
        configs = plain.embedding_bag_configs()
        self.weighted = plain.is_weighted()
        self.keys = [key for keys in get_embedding_names_by_table(configs) for key in keys]
        self.lookups = [
            (feature, tables[table_name(config.name)], config.pooling == PoolingType.MEAN)
            for config in configs
            for feature in config.feature_names
        ]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        by_feature, pooled = features.to_dict(), []
        for feature, table, mean in self.lookups:
            ids = by_feature[feature]
            rows = table.rows(ids.values())
            sums = embedding_bag(
                torch.arange(len(rows), device=rows.device),
                rows,
                ids.offsets()[:-1].long(),
                mode="sum",
                per_sample_weights=ids.weights() if self.weighted else None,
            )
            pooled.append(sums / ids.lengths().clamp(min=1).unsqueeze(1) if mean else sums)
        return KeyedTensor(self.keys, [part.shape[1] for part in pooled], torch.cat(pooled, dim=1))


class _UnpooledLookup(nn.Module):
    def __init__(self, plain: EmbeddingCollection, tables: Mapping[str, StoredTable]) -> None:
        super().__init__()
        configs = plain.embedding_configs()
        self.need_indices = plain.need_indices()
        self.lookups = {
            key: (feature, tables[table_name(config.name)])
            for config, keys in zip(configs, plain.embedding_names_by_table(), strict=True)
            for feature, key in zip(config.feature_names, keys, strict=True)
        }

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        by_feature, found = features.to_dict(), {}
        for key, (feature, table) in self.lookups.items():
            ids = by_feature[feature]
            indices = ids.values() if self.need_indices else None
            found[key] = JaggedTensor(table.rows(ids.values()), indices, ids.lengths())
        return found
