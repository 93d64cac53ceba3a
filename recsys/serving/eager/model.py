"""An export's model rebuilt in torch: to evaluate it, and to score where there is no graph."""

import threading
from functools import partial

import numpy as np
import torch
from torch import Tensor

from recsys.data.encoder.rows import Rows
from recsys.models import Model
from recsys.models.spec import model_from_spec
from recsys.serving.eager.lookup import use_stored_tables
from recsys.serving.export import Export
from recsys.serving.onnx_runner import Computed
from recsys.serving.tables import StoredTable
from recsys.serving.weight_file import table_layout
from recsys.sharding import table_shapes
from recsys.sharding.noise import quietly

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
    layouts = {name: (name, shape, name in int8) for name, shape in table_shapes(model).items()}
    tables = {name: partial(_rows, weights.table(*form)) for name, form in layouts.items()}
    use_stored_tables(model, tables)
    dense = {}
    for key, tensor in model.state_dict().items():
        stored = weights.tensor_bytes(f"dense.{key}", tensor.shape, STORED_TYPES[tensor.dtype])
        dense[key] = torch.empty(tensor.shape, dtype=tensor.dtype)
        dense[key].view(-1).view(torch.uint8).numpy()[:] = stored
    model.load_state_dict(dense)
    stored_tables = [key for form in layouts.values() for key in table_layout(*form)]
    weights.require_nothing_but([*stored_tables, *(f"dense.{key}" for key in dense)])
    return model.eval()


def _rows(table: StoredTable, ids: Tensor) -> Tensor:
    return torch.from_numpy(table.rows(ids.cpu().numpy())).to(ids.device)


class EagerRunner:
    """Scores rows in torch, one call at a time, since our CPU kernels share their threads."""

    _turn = threading.Lock()

    def __init__(self, model: Model) -> None:
        self._model = model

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
