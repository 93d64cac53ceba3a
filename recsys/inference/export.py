"""Writing an export, which `serving` reads."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys import distributed
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.embedding.shard import Shard
from recsys.errors import UserError
from recsys.inference.load import Trained
from recsys.inference.onnx_export import OnnxExporter
from recsys.models import Model
from recsys.models.spec import model_spec
from recsys.recommender.recommender import FILE, Recommender
from recsys.serving import export as stored
from recsys.serving.eager import STORED_TYPES, model_of
from recsys.serving.output import on_writer, staged
from recsys.serving.search import ItemVectors, describe_index, require_faiss
from recsys.serving.served import Served
from recsys.serving.weights import StoredTable, WeightFile, WeightWriter, table_layout
from recsys.sharding import ShardedTables
from recsys.storage.versions import current

_VALUES_AT_ONCE = 2**23
_USERS_FOR_THE_INDEX = 1000


def export(trained: Trained, folder: Path, int8: bool, replacing: bool, faiss: bool) -> None:
    """Write a self-contained model to a new or empty folder. All ranks must call."""
    if trained.tables is None or trained.run is None:
        raise UserError(f"{trained.source} is an export already. Name the run's folder.")
    if faiss:
        if trained.model.trained_on != "interactions" or not trained.model.takes_steps:
            raise UserError("--faiss is for retrieval models with vectors, such as two_tower.")
        distributed.on_rank_zero(lambda: bool(require_faiss()))

    def check() -> None:
        if replacing or not stored.manifest_of(folder):
            stored.require_replaceable(folder, "--replace" if replacing else "the export")
        if not replacing and stored.is_export(folder):
            raise UserError(
                f"{folder} exists already. Name a new or empty folder, or add --replace."
            )

    on_writer(folder, check)
    notes = write_alone(trained, folder, int8, replacing, faiss)
    size = on_writer(folder, lambda: (current(folder) / stored.WEIGHTS).stat().st_size)
    distributed.say(
        "\n".join([f"Exported to {folder}, with {size / 1e6:,.2f} MB of weights.", *notes])
    )


def write_alone(
    trained: Trained, folder: Path, int8: bool, replacing: bool = False, faiss: bool = False
) -> list[str]:
    """Write an export with no checks of its folder, and return what the user should hear."""
    assert trained.tables is not None and trained.run is not None
    exporter = Exporter(trained.model, trained.tables, int8, faiss)
    with staged(folder, replacing) as staging:
        mark = run_mark(trained.run, trained.encoder)
        return exporter.write(staging, trained.encoder, trained.recommender, run=mark)


def run_mark(run: Path, encoder: Encoder) -> dict[str, str]:
    """Return the mark by which an export knows its run. A copy of a run is another run."""
    return {"folder": str(run.resolve()), "data": encoder.refit_of or encoder.fingerprint}


class Exporter:
    """Writes exports of one sharded model. Rank 0 writes, holding a few rows at a time."""

    def __init__(
        self, model: Model, tables: ShardedTables, int8: bool = False, faiss: bool = False
    ) -> None:
        self._model, self._tables, self._faiss = model, tables, faiss
        # A row's scale and offset take 8 bytes, more than int8 saves on two values.
        self._int8 = sorted(name for name, (_, dim) in tables.shapes.items() if int8 and dim > 2)
        self.onnx = OnnxExporter(tables.shapes)

    def write(
        self, folder: Path, encoder: Encoder, recommender: Recommender | None = None, **more: Any
    ) -> list[str]:
        """Fill a new folder, and return what the user should hear. All ranks must call.

        `more` joins the manifest.
        """
        on_writer(folder, self._begin, folder, encoder)
        if recommender:
            on_writer(folder, (folder / FILE).write_bytes, recommender.to_bytes())
            more["recommender"] = True
        for name, (rows, width) in self._tables.shapes.items():
            step = max(1, _VALUES_AT_ONCE // width)
            for start in range(0, rows, step):
                some = np.arange(start, min(start + step, rows))
                on_writer(
                    folder, self._append, name, collect(self._tables, name, some, _read_range)
                )
        manifest = {"model": model_spec(self._model), "int8": self._int8, "sealed": True}
        more |= {"unread": self._model.unread_features(), "refitted": encoder.refit_of is not None}
        return on_writer(folder, self._finish, folder, manifest | more)

    def _begin(self, folder: Path, encoder: Encoder) -> None:
        dense = {f"dense.{name}": tensor for name, tensor in self._tables.dense_state().items()}
        layout: dict[str, Any] = {
            name: (t.shape, STORED_TYPES[t.dtype]) for name, t in dense.items()
        }
        for name, shape in self._tables.shapes.items():
            layout |= table_layout(name, shape, name in self._int8)
        folder.mkdir()
        fitted = encoder.transforms
        fitted = replace(fitted, state=fitted.state.compacted(fitted.schema))
        exported = replace(encoder, transforms=fitted, trained_on=None)
        exported.save(folder / stored.ENCODER, indexed=True)
        self._file = WeightWriter(folder / stored.WEIGHTS, layout)
        for name, tensor in dense.items():
            self._file.append(name, bytes_of(tensor))

    def _append(self, name: str, rows: np.ndarray) -> None:
        table = (StoredTable.quantized if name in self._int8 else StoredTable)(rows)
        for key, array in vars(table).items():
            if array is not None:
                self._file.append(f"tables.{name}.{key}", array)

    def _finish(self, folder: Path, manifest: dict[str, Any]) -> list[str]:
        """The rest is computed from the export's own files, so an int8 one agrees with itself."""
        encoder = Encoder.load(folder / stored.ENCODER, files := MappedFiles())
        weights, notes = WeightFile(folder / stored.WEIGHTS, files), []
        export = stored.Export(folder, manifest, encoder, weights, "")
        manifest.update(self.onnx.write(export, model_of(export, type(self._model))))
        if why := manifest.get("no_graph"):
            notes.append(f"This export will score through torch, because {why}.")
        if self._model.trained_on == "interactions":
            served = Served(export, type(self._model))
            count = len(encoder.transforms.state.catalogs["item"])
            ItemVectors.save(folder, count, served.vectors.of("item"))
            manifest["item_vectors"] = True
            if self._faiss:
                vectors = ItemVectors.load(folder, indexed=False)
                manifest["faiss"] = vectors.save_index(folder, _some_users(served))
                notes.append(describe_index(manifest["faiss"]))
        stored.FORMAT.write(folder / stored.MANIFEST, manifest, indent=2)
        stored.write_checksums(folder)
        return notes


def bytes_of(tensor: Tensor) -> np.ndarray:
    """A dense tensor as an export stores it."""
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()


def _some_users(served: Served) -> np.ndarray:
    count = len(served.encoder.transforms.state.catalogs["user"])
    chosen = np.random.default_rng(0).choice(count, min(count, _USERS_FOR_THE_INDEX), replace=False)
    return np.concatenate(list(served.vectors.of("user", chosen)))


def collect(
    tables: ShardedTables, name: str, rows: np.ndarray, read: Callable[[Shard, np.ndarray], Tensor]
) -> np.ndarray:
    """Put ascending rows of a table together on rank 0. `read` gets a shard's local ones."""
    blocks = []
    for shard in (shard for shard in tables.shards if shard.table == name):
        first, last = np.searchsorted(rows, [shard.row_start, shard.row_start + shard.rows])
        if first < last and (distributed.rank() == 0 or not tables.is_replicated(name)):
            values = read(shard, rows[first:last] - shard.row_start)
            blocks.append((first, shard.col_start, values.cpu().numpy()))
    by_rank = distributed.gather_on_rank_zero(blocks)
    found = np.empty((len(rows) * (distributed.rank() == 0), tables.shapes[name][1]), np.float32)
    for row, column, block in (block for its in by_rank for block in its):
        found[row : row + block.shape[0], column : column + block.shape[1]] = block
    return found


def _read_range(shard: Shard, rows: np.ndarray) -> Tensor:
    return shard.read(int(rows[0]), int(rows[-1]) + 1)
