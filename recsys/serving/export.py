"""The export folder: `model.json`, `model.safetensors`, `encoder/` and their checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from recsys.data.encode.encoder import Encoder
from recsys.errors import UserError
from recsys.models import Model
from recsys.models.spec import model_from_spec
from recsys.serving.lookup import StoredTable, use_stored_tables
from recsys.serving.weight_file import WeightFile
from recsys.sharding import table_shapes
from recsys.sharding.noise import quietly
from recsys.storage import DamagedFileError, Format, Seal

FORMAT = Format(2)
"""Format 1 had no checksums."""
MANIFEST = "model.json"
WEIGHTS = "model.safetensors"
ENCODER = "encoder"


@dataclass(frozen=True)
class Export:
    model: Model
    """In evaluation mode, with its tables mapped from the file."""
    encoder: Encoder
    verified: str
    """In words, when its bytes are compared with their checksums."""


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / WEIGHTS).is_file()


def table_layout(
    name: str, shape: Sequence[int], int8: bool
) -> Mapping[str, tuple[Sequence[int], torch.dtype]]:
    per_row = {f"tables.{name}.{part}": (shape[:1], torch.float32) for part in ("scale", "offset")}
    weight = {f"tables.{name}.weight": (shape, torch.int8 if int8 else torch.float32)}
    return {**weight, **(per_row if int8 else {})}


def read_export(
    folder: Path, model_class: type[Model] | None = None, verify_all: bool = False
) -> Export:
    """No communication, no pickle and no import of anything that the folder names."""
    if not is_export(folder):
        raise UserError(
            f"{folder} is not an export: it has no {MANIFEST}. "
            "Make one with `recsys export RUN FOLDER`."
        )
    try:
        manifest = FORMAT.read(folder / MANIFEST)
        if sealed := manifest["format"] > 1:
            Seal.of(folder).verify()
        weights = WeightFile(folder / WEIGHTS, sealed, verify_all)
        encoder = Encoder.load(folder / ENCODER)
        with quietly():
            model = model_from_spec(manifest["model"], encoder.features, model_class)
        _load_weights(model, weights, manifest["int8"])
    except DamagedFileError as error:
        raise UserError(f"{error} Copy the export again, or export the run again.") from None
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise UserError(f"{folder} is damaged ({problem}). Export the run again.") from None
    return Export(model.eval(), encoder, weights.verified)


def _load_weights(model: Model, weights: WeightFile, int8: Sequence[str]) -> None:
    tables = {}
    for name, shape in table_shapes(model).items():
        layout = table_layout(name, shape, name in int8)
        parts = {
            key.rpartition(".")[2]: weights.take(key, *form, by_rows=True)
            for key, form in layout.items()
        }
        tables[name] = StoredTable(
            **parts, before_reading=partial(weights.verify_rows, list(layout))
        )
    use_stored_tables(model, tables)
    dense = model.state_dict().items()
    model.load_state_dict({key: weights.take(f"dense.{key}", t.shape, t.dtype) for key, t in dense})
    weights.require_all_taken()
