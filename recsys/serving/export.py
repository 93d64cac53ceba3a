"""The export folder: `model.json`, `model.safetensors` and `encoder/`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from recsys.data.encode.encoder import Encoder
from recsys.errors import UserError
from recsys.models import Model
from recsys.models.spec import model_from_spec
from recsys.serving.lookup import StoredTable, use_stored_tables
from recsys.sharding import table_shapes
from recsys.sharding.noise import quietly
from recsys.storage import Format

FORMAT = Format(1)
MANIFEST = "model.json"
WEIGHTS = "model.safetensors"
ENCODER = "encoder"


@dataclass(frozen=True)
class Export:
    model: Model
    """In evaluation mode, with its tables mapped from the file."""
    encoder: Encoder


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def table_layout(
    name: str, shape: Sequence[int], int8: bool
) -> Mapping[str, tuple[Sequence[int], torch.dtype]]:
    per_row = {f"tables.{name}.{part}": (shape[:1], torch.float32) for part in ("scale", "offset")}
    weight = {f"tables.{name}.weight": (shape, torch.int8 if int8 else torch.float32)}
    return {**weight, **(per_row if int8 else {})}


def read_export(folder: Path, model_class: type[Model] | None = None) -> Export:
    """No communication, no pickle and no import of anything that the folder names."""
    if not is_export(folder):
        raise UserError(
            f"{folder} is not an export: it has no {MANIFEST}. "
            "Make one with `recsys export RUN FOLDER`."
        )
    manifest = FORMAT.read(folder / MANIFEST)
    try:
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
        layout = table_layout(name, shape, name in int8)
        tables[name] = StoredTable(*(take(key, *form) for key, form in layout.items()))
    use_stored_tables(model, tables)
    dense = model.state_dict().items()
    model.load_state_dict({key: take(f"dense.{key}", t.shape, t.dtype) for key, t in dense})
    if stored:
        raise UserError(f"{path} doesn't fit its model, which has no {', '.join(stored)}.")
