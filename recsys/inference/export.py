"""Writing an export, which `serving` reads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys import distributed
from recsys.data.encoder.encoder import Encoder
from recsys.embedding.shard import Shard
from recsys.errors import UserError
from recsys.inference.load import Trained
from recsys.inference.onnx_export import OnnxExporter
from recsys.inference.output import on_writer, staged
from recsys.inference.tensor_file import TensorFile
from recsys.models import Model
from recsys.models.spec import model_spec
from recsys.serving.approximate import require_faiss
from recsys.serving.eager.model import STORED_TYPES
from recsys.serving.export import (
    ENCODER,
    WEIGHTS,
    is_export,
    manifest_of,
    require_replaceable,
    write_checksums,
)
from recsys.serving.tables import StoredTable
from recsys.serving.weight_file import table_layout
from recsys.sharding import ShardedTables
from recsys.storage.versions import current

_VALUES_AT_ONCE = 2**23


def export(trained: Trained, folder: Path, int8: bool, replacing: bool, faiss: bool) -> None:
    """Write a self-contained model to a new or empty folder. All ranks must call."""
    if trained.tables is None or trained.run is None:
        raise UserError(f"{trained.source} is an export already. Name the run's folder.")
    if faiss:
        if trained.model.trained_on != "interactions":
            raise UserError("--faiss is for retrieval models, such as model=two_tower.")
        distributed.on_rank_zero(lambda: bool(require_faiss()))
    if replacing or not on_writer(folder, manifest_of, folder):
        on_writer(folder, require_replaceable, folder, "--replace" if replacing else "the export")
    if not replacing and on_writer(folder, is_export, folder):
        raise UserError(f"{folder} exists already. Name a new or empty folder, or add --replace.")
    notes = write_alone(trained, folder, int8, replacing, faiss)
    size = on_writer(folder, lambda: (current(folder) / WEIGHTS).stat().st_size)
    distributed.say(f"Exported to {folder}, with {size / 1e6:,.2f} MB of weights.")
    for note in notes:
        distributed.say(note)


def write_alone(
    trained: Trained, folder: Path, int8: bool, replacing: bool = False, faiss: bool = False
) -> list[str]:
    """Write an export with no checks of its folder, and return what the user should hear."""
    model, tables = trained.model, trained.tables
    assert tables is not None and trained.run is not None
    finisher = OnnxExporter(type(model), tables.shapes, faiss)
    with staged(folder, replacing) as draft:
        more = {"run": run_mark(trained.run, trained.encoder)}
        return write_export(draft, model, tables, trained.encoder, finisher, int8, more)


def write_export(
    draft: Path,
    model: Model,
    tables: ShardedTables,
    encoder: Encoder,
    finisher: OnnxExporter,
    int8: bool = False,
    more: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write all files of an export into `draft`.

    `more` joins the manifest. Returns what the user should hear. All ranks must call.
    """
    # A row's scale and offset take 8 bytes, more than int8 saves on two values.
    small = sorted(name for name, (_, width) in tables.shapes.items() if int8 and width > 2)
    manifest: dict[str, Any] = {
        "model": model_spec(model),
        "int8": small,
        "unread": model.unread_features(),
    }
    manifest |= {"refitted": encoder.refit_of is not None, "sealed": True}
    _write(draft, tables, encoder, small)
    notes = on_writer(draft, finisher.finish, draft, {**manifest, **(more or {})})
    on_writer(draft, write_checksums, draft)
    return notes


def run_mark(run: Path, encoder: Encoder) -> dict[str, str]:
    """Return the mark by which an export knows its run. A copy of a run is another run."""
    return {"folder": str(run.resolve()), "data": encoder.refit_of or encoder.fingerprint}


def _write(folder: Path, tables: ShardedTables, encoder: Encoder, small: list[str]) -> None:
    """Rank 0 writes, holding a few rows at a time."""
    dense = {f"dense.{name}": tensor for name, tensor in tables.dense_state().items()}
    layout = {name: (list(t.shape), STORED_TYPES[t.dtype]) for name, t in dense.items()}
    for name, shape in tables.shapes.items():
        layout |= table_layout(name, shape, name in small)
    file: TensorFile

    def begin() -> None:
        nonlocal file
        folder.mkdir()
        replace(encoder, trained_on=None).save(folder / ENCODER, indexed=True)
        file = TensorFile(folder / WEIGHTS, layout)
        for name, tensor in dense.items():
            file.append(name, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())

    def append(name: str, rows: np.ndarray) -> None:
        table = (StoredTable.quantized if name in small else StoredTable)(rows)
        for part, array in vars(table).items():
            if array is not None:
                file.append(f"tables.{name}.{part}", array)

    on_writer(folder, begin)
    for name, (rows, width) in tables.shapes.items():
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, rows, step):
            some = np.arange(start, min(start + step, rows))
            on_writer(folder, append, name, collect(tables, name, some, _read_range))


def collect(
    tables: ShardedTables, name: str, rows: np.ndarray, read: Callable[[Shard, np.ndarray], Tensor]
) -> np.ndarray:
    """Put ascending rows of a table together on rank 0. `read` gets a shard's local ones."""
    pieces = []
    for shard in (shard for shard in tables.shards if shard.table == name):
        first, last = np.searchsorted(rows, [shard.row_start, shard.row_start + shard.rows])
        if first < last and (distributed.rank() == 0 or not tables.is_replicated(name)):
            values = read(shard, rows[first:last] - shard.row_start)
            pieces.append((first, shard.col_start, values.cpu().numpy()))
    by_rank = distributed.gather_on_rank_zero(pieces)
    found = np.empty((len(rows) * (distributed.rank() == 0), tables.shapes[name][1]), np.float32)
    for row, column, piece in (piece for its in by_rank for piece in its):
        found[row : row + piece.shape[0], column : column + piece.shape[1]] = piece
    return found


def _read_range(shard: Shard, rows: np.ndarray) -> Tensor:
    return shard.read(int(rows[0]), int(rows[-1]) + 1)
