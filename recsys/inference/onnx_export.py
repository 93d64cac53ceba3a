"""What an export gets once its weights are written: its graph, item vectors and their index.

All of it is computed from the export's own files, so an int8 export agrees with itself.
"""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from torch import Tensor

from recsys.data.arrays import offsets_of
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.encoder.rows import PastEvents, Rows
from recsys.errors import UserError
from recsys.models import Model, RetrievalModel
from recsys.serving.approximate import describe_index, write_index
from recsys.serving.eager.model import EagerRunner, model_of
from recsys.serving.export import ENCODER, FORMAT, GRAPH, MANIFEST, WEIGHTS, Export
from recsys.serving.onnx_runner import Runner
from recsys.serving.runners import graph_of
from recsys.serving.served import Served
from recsys.serving.weight_file import WeightFile

if TYPE_CHECKING:
    from recsys.inference.tracing import Traced

_TOLERANCE = 1e-5
_TRIAL_SIZES = (1, 1, 2, 7, 64, 500)
_USERS_FOR_THE_INDEX = 1000


class OnnxExporter:
    """Adds the graph and item vectors to exports of one model, traced once. One rank calls."""

    def __init__(
        self, model_class: type[Model], shapes: dict[str, tuple[int, int]], faiss: bool = False
    ) -> None:
        self._class, self._shapes, self._faiss = model_class, shapes, faiss
        self._traced: Traced | None = None
        self._no_graph = ""

    def finish(self, folder: Path, manifest: dict[str, Any]) -> list[str]:
        """Write the rest, the manifest last, and return what the user should hear."""
        files = MappedFiles()
        encoder, weights = (
            Encoder.load(folder / ENCODER, files),
            WeightFile(folder / WEIGHTS, files),
        )
        self._export = Export(folder, manifest, encoder, weights, "")
        self._model, notes = model_of(self._export, self._class), []
        try:
            if self._traced is not None or not self._no_graph:  # Only tracing fails for good.
                self._no_graph = ""
                (folder / GRAPH).write_bytes(self._graph())
                manifest = manifest | {"graph": self._facts()}
        except (OSError, MemoryError):
            raise
        except Exception as error:  # A user's model can fail in any way under the tracer.
            self._no_graph = f"ONNX can't express its model ({_cause(error)})"
        if self._no_graph:
            manifest = manifest | {"no_graph": self._no_graph}
            notes.append(f"This export will score through torch, because {self._no_graph}.")
        if self._model.trained_on == "interactions":
            served = Served(replace(self._export, manifest=manifest), self._class)
            served.item_vectors.save(folder)
            manifest["item_vectors"] = True
            if self._faiss:
                manifest["faiss"] = write_index(folder, served.item_vectors, _some_users(served))
                notes.append(describe_index(manifest["faiss"]))
        FORMAT.write(folder / MANIFEST, manifest, indent=2)
        return notes

    def graph_with(self, dense: dict[str, Tensor]) -> bytes | None:
        """The last export's with these dense weights: empty if it has none, None if it fails."""
        if self._no_graph:
            return b""
        self._model.load_state_dict(dense)
        with suppress(UserError):
            return self._graph()
        return None

    def _graph(self) -> bytes:
        from recsys.inference import tracing  # It takes a second, which only exporting needs.

        if self._traced is None:
            self._traced = tracing.Traced(
                self._model, {name: it[1] for name, it in self._shapes.items()}
            )
        onnx = self._traced.graph(self._model.state_dict())
        graph = graph_of(self._export, onnx, self._facts())
        _require_equal(graph, EagerRunner(self._model), self._export.encoder)
        return onnx

    def _facts(self) -> dict[str, Any]:
        assert self._traced is not None
        facts = {
            "score_columns": self._model.score_columns(),
            "retrieves": self._model.trained_on == "interactions",
            "tables": self._shapes,
            "feeds": [asdict(feed) for feed in self._traced.feeds],
        }
        if facts["retrieves"]:
            model = cast(RetrievalModel, self._model)
            warning = model.ranking_warning(bool(self._export.encoder.transforms.latest))
            facts |= {"top_k": model.top_k, "ranking_warning": warning}
        return facts


def _require_equal(graph: Runner, eager: Runner, encoder: Encoder) -> None:
    random = np.random.default_rng(0)
    for trial, size in enumerate(_TRIAL_SIZES):
        rows = _random_rows(encoder, size, random, empty_bags=trial == 0)
        if name := encoder.features.sequence:
            items, count = _random_rows(encoder, size, random, False), len(rows.values)
            times = np.where(random.random(count) < 0.1, np.nan, np.arange(count) ** 2)
            past = PastEvents(name, 0, items, random.integers(size, size=count), times)
            rows = replace(rows, past=past)
        found, wanted = graph(rows).scores, eager(rows).scores
        if not np.isfinite(wanted).all():
            found, wanted = found[np.isfinite(wanted)], wanted[np.isfinite(wanted)]
        gap = np.abs(found - wanted).max(initial=0)
        if not gap <= _TOLERANCE * np.abs(wanted).max(initial=1):
            raise UserError(f"on {size} trial rows, its scores are {gap:.1e} from torch's")


def _random_rows(
    encoder: Encoder, size: int, random: np.random.Generator, empty_bags: bool
) -> Rows:
    form, features = encoder.transforms.row_format, encoder.features
    table_rows = {table.name: table.rows for table in features.tables}
    records = np.zeros(size, form.dtype)
    records["weight"], records["user_item"] = 1, -1
    records["numbers"] = random.normal(size=records["numbers"].shape)
    singles = iter(records["ids"].T)
    bags = zip(records["starts"].T, records["lengths"].T, strict=True)
    values = np.zeros(0, np.int32)
    for feature, is_bag in zip(features.ids, form.is_bag, strict=True):
        if not is_bag:
            next(singles)[:] = random.integers(table_rows[feature.table], size=size)
            continue
        starts, lengths = next(bags)
        lengths[:] = (
            0 if empty_bags else random.integers(min(feature.max_length, 50) + 1, size=size)
        )
        starts[:] = len(values) + offsets_of(lengths)[:-1]
        drawn = random.integers(table_rows[feature.table], size=lengths.sum(), dtype=np.int32)
        values = np.append(values, drawn)
    return Rows(form, records, values, random.random(len(values) * form.weighted, np.float32))


def _some_users(served: Served) -> np.ndarray:
    count = len(served.encoder.transforms.catalogs["user"])
    chosen = np.random.default_rng(0).choice(count, min(count, _USERS_FOR_THE_INDEX), replace=False)
    return np.concatenate(list(served.catalog_vectors("user", chosen)))


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].rstrip(".")
