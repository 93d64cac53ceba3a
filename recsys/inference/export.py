"""The export folder: `model.json`, `model.safetensors` and `encoder/`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor

from recsys import comm
from recsys.data.encoder import Encoder
from recsys.errors import UserError
from recsys.inference.lookup import StoredTable, use_stored_tables
from recsys.inference.output import on_writer
from recsys.inference.tensor_file import TensorFile
from recsys.models import Model
from recsys.models.spec import model_from_spec, model_spec
from recsys.sharding import ShardedTables, table_shapes
from recsys.sharding.noise import quietly

FORMAT = 1
MANIFEST = "model.json"
WEIGHTS = "model.safetensors"
ENCODER = "encoder"
_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Export:
    model: Model
    """In evaluation mode, with its tables mapped from the file."""
    encoder: Encoder


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def write_export(
    folder: Path, model: Model, tables: ShardedTables, encoder: Encoder, int8: bool
) -> None:
    """Fill an empty folder. Rank 0 writes, holding a few rows at a time. All ranks must call."""
    dense = {f"dense.{name}": tensor for name, tensor in tables.dense_state().items()}
    layout: dict[str, tuple[Sequence[int], torch.dtype]] = {
        name: (tensor.shape, tensor.dtype) for name, tensor in dense.items()
    }
    # A row's scale and offset take 8 bytes, more than int8 saves on two values.
    small = {name for name, (_, width) in tables.shapes.items() if int8 and width > 2}
    for name, shape in tables.shapes.items():
        layout |= _table_layout(name, shape, name in small)
    file: TensorFile

    def begin() -> None:
        nonlocal file
        manifest = {"format": FORMAT, "model": model_spec(model), "int8": sorted(small)}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        encoder.save(folder / ENCODER)
        file = TensorFile(folder / WEIGHTS, layout)
        for name, tensor in dense.items():
            file.append(name, tensor)

    def append(name: str, rows: Tensor) -> None:
        table = StoredTable.quantized(rows) if name in small else StoredTable(rows)
        for part, tensor in vars(table).items():
            if tensor is not None:
                file.append(f"tables.{name}.{part}", tensor)

    on_writer(folder, begin)
    for name, (rows, width) in tables.shapes.items():
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, rows, step):
            on_writer(folder, append, name, _collect(tables, name, start, min(start + step, rows)))


def _table_layout(
    name: str, shape: Sequence[int], int8: bool
) -> Mapping[str, tuple[Sequence[int], torch.dtype]]:
    per_row = {f"tables.{name}.{part}": (shape[:1], torch.float32) for part in ("scale", "offset")}
    weight = {f"tables.{name}.weight": (shape, torch.int8 if int8 else torch.float32)}
    return {**weight, **(per_row if int8 else {})}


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


def read_export(folder: Path, model_class: type[Model] | None = None) -> Export:
    """No communication, no pickle and no import of anything that the folder names."""
    if not is_export(folder):
        raise UserError(
            f"{folder} is not an export: it has no {MANIFEST}. "
            "Make one with `recsys export RUN FOLDER`."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{folder} is an export of format {manifest['format']}, and this version of "
                f"recsys reads up to {FORMAT}. Upgrade recsys."
            )
        encoder = Encoder.load(folder / ENCODER)
        with quietly():
            model = model_from_spec(manifest["model"], encoder.features, model_class)
        _load_weights(model, folder / WEIGHTS, manifest["int8"])
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise UserError(f"{folder} is damaged ({problem}). Export the run again.") from None
    return Export(model.eval(), encoder)


def _load_weights(model: Model, path: Path, int8: Sequence[str]) -> None:
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        stored = {name: file.get_tensor(name) for name in names}

    def take(name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = stored.pop(name, None)
        if tensor is None or (list(tensor.shape), tensor.dtype) != (list(shape), dtype):
            found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise UserError(
                f"{path} doesn't fit its model: {name} should be {dtype} {list(shape)}, "
                f"and the file has {found}."
            )
        return tensor

    tables = {}
    for name, shape in table_shapes(model).items():
        layout = _table_layout(name, shape, name in int8)
        tables[name] = StoredTable(*(take(key, *form) for key, form in layout.items()))
    use_stored_tables(model, tables)
    dense = model.state_dict().items()
    model.load_state_dict({key: take(f"dense.{key}", t.shape, t.dtype) for key, t in dense})
    if stored:
        raise UserError(f"{path} doesn't fit its model, which has no {', '.join(stored)}.")
