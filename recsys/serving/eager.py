"""An export's model rebuilt in torch, on its stored tables. No other module here needs torch."""

import threading
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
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

from recsys.data.encoder.rows import Rows
from recsys.features import table_name
from recsys.models import Model
from recsys.models.spec import model_from_spec
from recsys.serving.export import Export
from recsys.serving.onnx_runner import Computed
from recsys.serving.weights import StoredTable, table_layout
from recsys.sharding import table_shapes
from recsys.sharding.noise import quietly

RowsOf = Callable[[Tensor], Tensor]
"""A table: from ids to [ids, width], on the ids' device."""

STORED_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""As safetensors names them."""
_IDS_AT_ONCE = 2**18


def model_of(export: Export, model_class: type[Model] | None) -> Model:
    """Rebuild an export's model in torch, in evaluation mode and with its tables mapped."""
    weights, int8 = export.weights, export.manifest["int8"]
    with quietly():
        model = model_from_spec(export.manifest["model"], export.encoder.features, model_class)
    shapes = table_shapes(model)
    use_stored_tables(
        model, {name: partial(_rows, it) for name, it in export.tables(shapes).items()}
    )
    dense = {}
    for key, tensor in model.state_dict().items():
        stored = weights.tensor_bytes(f"dense.{key}", tensor.shape, STORED_TYPES[tensor.dtype])
        dense[key] = torch.empty(tensor.shape, dtype=tensor.dtype)
        dense[key].view(-1).view(torch.uint8).numpy()[:] = stored
    model.load_state_dict(dense)
    stored_tables = [key for it in shapes for key in table_layout(it, shapes[it], it in int8)]
    weights.require_nothing_but([*stored_tables, *(f"dense.{key}" for key in dense)])
    return model.eval()


def _rows(table: StoredTable, ids: Tensor) -> Tensor:
    return torch.from_numpy(table.rows(ids.cpu().numpy())).to(ids.device)


class EagerRunner:
    """Scores rows in torch, one call at a time, since our CPU kernels share their threads."""

    _turn = threading.Lock()

    def __init__(self, model: Model) -> None:
        self._model, self.score_columns = model, model.score_columns()
        self.retrieves = model.trained_on == "interactions"

    def __call__(self, rows: Rows) -> Computed:
        # A batch repeats a shared list in every row, and so may be far larger than its request.
        size = max(1, len(rows) * _IDS_AT_ONCE // (int(rows.records["lengths"].sum()) or 1))
        found = map(self._computed, rows.pieces(size))
        return Computed(*map(np.concatenate, zip(*found, strict=True)))

    def _computed(self, rows: Rows) -> Computed:
        batch = next(rows.in_order(len(rows), 0, 1))
        with self._turn, torch.no_grad():
            outputs = self._model(batch)
            return Computed(outputs.numpy(), self._model.scores_from_outputs(outputs).numpy())


def use_stored_tables(model: nn.Module, tables: Mapping[str, RowsOf]) -> None:
    """Replace each plain collection in `model`."""
    for name, child in model.named_children():
        if isinstance(child, EmbeddingBagCollection):
            setattr(model, name, PooledLookup(child, tables))
        elif isinstance(child, EmbeddingCollection):
            setattr(model, name, UnpooledLookup(child, tables))
        else:
            use_stored_tables(child, tables)


def lookups_of(model: nn.Module) -> list[tuple[str, str]]:
    """Each feature with each stored table that it reads."""
    layers = (it for it in model.modules() if isinstance(it, PooledLookup | UnpooledLookup))
    return [(feature, table) for layer in layers for feature, table, _ in layer.lookups]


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
        self.lookups = [
            (feature, table_name(config.name), key)
            for config, keys in zip(configs, plain.embedding_names_by_table(), strict=True)
            for feature, key in zip(config.feature_names, keys, strict=True)
        ]

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        by_feature, found = features.to_dict(), {}
        for feature, table, key in self.lookups:
            ids = by_feature[feature]
            indices = ids.values() if self.need_indices else None
            found[key] = JaggedTensor(self.tables[table](ids.values()), indices, ids.lengths())
        return found
