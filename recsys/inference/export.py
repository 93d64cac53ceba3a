"""Writing an export, which `serving` reads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from recsys import comm
from recsys.data.encode.encoder import Encoder
from recsys.errors import UserError
from recsys.inference.output import on_writer, staged
from recsys.inference.tensor_file import TensorFile
from recsys.inference.trained import Trained
from recsys.models import Model
from recsys.models.spec import model_spec
from recsys.serving.export import ENCODER, FORMAT, MANIFEST, WEIGHTS, table_layout
from recsys.serving.lookup import StoredTable
from recsys.sharding import ShardedTables
from recsys.storage import Seal

_VALUES_AT_ONCE = 2**23


def export(trained: Trained, folder: Path, int8: bool, replacing: bool, faiss: bool) -> None:
    """Write a self-contained model to a new or empty folder. All ranks must call."""
    if trained.tables is None:
        raise UserError(f"{trained.source} is an export already. Name the run's folder.")
    on_writer(folder, _require_unused, folder)
    with staged(folder) as draft:
        _write(draft, trained.model, trained.tables, trained.encoder, int8)
        on_writer(folder, Seal.put_on, draft, [WEIGHTS])
    size = on_writer(folder, lambda: (folder / WEIGHTS).stat().st_size)
    comm.say(f"Exported to {folder}, with {size / 1e6:,.2f} MB of weights.")


def _require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Name a new or empty folder, or remove it.")


def _write(folder: Path, model: Model, tables: ShardedTables, encoder: Encoder, int8: bool) -> None:
    """Rank 0 writes, holding a few rows at a time."""
    dense = {f"dense.{name}": tensor for name, tensor in tables.dense_state().items()}
    layout: dict[str, tuple[Sequence[int], torch.dtype]] = {
        name: (tensor.shape, tensor.dtype) for name, tensor in dense.items()
    }
    # A row's scale and offset take 8 bytes, more than int8 saves on two values.
    small = {name for name, (_, width) in tables.shapes.items() if int8 and width > 2}
    for name, shape in tables.shapes.items():
        layout |= table_layout(name, shape, name in small)
    file: TensorFile

    def begin() -> None:
        nonlocal file
        folder.mkdir()
        manifest = {"model": model_spec(model), "int8": sorted(small)}
        FORMAT.write(folder / MANIFEST, manifest, indent=2)
        replace(encoder, trained_on=None).save(folder / ENCODER)
        file = TensorFile(folder / WEIGHTS, layout)
        for name, tensor in dense.items():
            file.append(name, tensor)

    def append(name: str, rows: Tensor) -> None:
        table = StoredTable.quantized(rows) if name in small else StoredTable(rows)
        for part, tensor in vars(table).items():
            if isinstance(tensor, Tensor):
                file.append(f"tables.{name}.{part}", tensor)

    on_writer(folder, begin)
    for name, (rows, width) in tables.shapes.items():
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, rows, step):
            on_writer(folder, append, name, _collect(tables, name, start, min(start + step, rows)))


def _collect(tables: ShardedTables, name: str, start: int, stop: int) -> Tensor:
    """A range of a table's rows, put together on rank 0 from the shards that hold them."""
    pieces = []
    for shard in tables.shards:
        first, last = max(start, shard.row_start), min(stop, shard.row_start + shard.rows)
        if shard.table == name and first < last:
            values = shard.read(first - shard.row_start, last - shard.row_start)
            # A view would be sent with all of the storage behind it.
            pieces.append((first - start, shard.col_start, values.to("cpu", copy=True)))
    by_rank: list[Any] = [pieces] * comm.world_size()
    if comm.world_size() > 1:
        dist.gather_object(pieces, by_rank if comm.rank() == 0 else None, dst=0)
    rows = torch.empty(stop - start, tables.shapes[name][1])
    for row, column, values in (piece for its in by_rank for piece in its):
        rows[row : row + values.shape[0], column : column + values.shape[1]] = values
    return rows
