"""A trained model ready to score, from a run or from an export."""

import importlib
import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch
from recsys.checkpoint.id_maps import trained_encoder
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.store import best_checkpoint
from recsys.checkpoint.weights import load_weights, weight_dtypes
from recsys.data.encoder.encoder import Encoded, Encoder
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.data.encoder.rows import Rows
from recsys.data.settings import SPLITS
from recsys.embedding import Constant, Placement, TableOptions
from recsys.errors import SettingError, UserError, require
from recsys.inference.graph_model import GraphModel
from recsys.models import Model
from recsys.models.retrieval import item_vectors, user_vectors
from recsys.models.spec import model_from_spec
from recsys.recommender.past import Past
from recsys.recommender.recommender import FILE, Recommender
from recsys.recommender.rows import RowScorer
from recsys.runs.run_dir import final_checkpoint
from recsys.serving.eager import lookups_of, model_of
from recsys.serving.export import Export, reading_export
from recsys.serving.predicting import for_files
from recsys.serving.requests import ROWS_AT_ONCE
from recsys.sharding import Cluster, ShardedTables, apply_plan, make_plan, table_shapes
from recsys.sharding.declared import declared_tables
from recsys.sharding.noise import quietly
from recsys.storage.local import on_a_disk

BATCH_SIZE = 4096

PlacementsOf = Callable[[Path, Iterable[str]], dict[str, Placement]]
"""Where a run kept the weights of each of these tables."""


@dataclass(frozen=True)
class Trained:
    """A model with its weights and its encoder, ready to score."""

    source: Path
    model: Model
    module: nn.Module
    """What to call: `model` itself, or its sharded form, which all ranks must call."""
    encoder: Encoder
    device: torch.device
    run: Path | None = None
    tables: ShardedTables | None = None
    step: int | None = None
    """Of a run's checkpoint, or of the one from which its refit began."""
    sizes: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """By id feature: the bytes of its tables' weights, and the others that read those tables."""
    recommender: Recommender | None = None
    """If there is one, it gives the scores and the lists, and `model` is a retriever of its."""

    def scores(self, rows: Rows) -> Tensor:
        """float64 [rows, score columns], as users get them. All ranks must call."""
        if self.recommender and len(rows):
            return torch.from_numpy(self.row_scorer.scores(rows, self.user_vectors(rows)))
        found = [torch.zeros(0, len(self.model.score_columns()), dtype=torch.float64)]
        for batch, scores in self._scored(rows):
            found.append(distributed.gather_rows(scores.to(self.device))[: batch.total_rows].cpu())
        return torch.cat(found)

    def user_vectors(self, rows: Rows) -> np.ndarray:
        """A retrieval model's. All ranks must call."""
        batches = rows.in_order(BATCH_SIZE, distributed.rank(), distributed.world_size())
        found = [user_vectors(self.module, it, self.device).cpu() for it in batches]
        return torch.cat(found).numpy()

    @cached_property
    def row_scorer(self) -> RowScorer:
        """Of its recommender. All ranks must call."""
        assert self.recommender is not None
        fitted, items = self.encoder.transforms, self.encoder.catalog("item", SPLITS)
        vectors = item_vectors(self.module, items, self.device)
        past = Past(fitted.state, bool(fitted.schema.labels))
        return RowScorer(self.recommender, self.encoder, past, vectors)

    def _scored(self, rows: Rows) -> Iterator[tuple[Batch, Tensor]]:
        model, place = self.model, (distributed.rank(), distributed.world_size())
        if isinstance(model, GraphModel):
            # The chunks that `Scorer` takes, since rounding depends on their shapes.
            for chunk in rows.pieces(ROWS_AT_ONCE):
                yield (batch := next(chunk.in_order(len(chunk), *place))), model.scores(batch)
        else:
            for batch in rows.in_order(BATCH_SIZE, *place):
                yield batch, model.scores_from_outputs(self.module(batch.uploaded(self.device)))

    @cached_property
    def unknown_in(self) -> Callable[[Encoded], Mapping[str, int]]:
        """Counts the ids that the model doesn't know, by feature."""
        without_tables = self.encoder.transforms.schema.id_features.keys() - self.sizes.keys()
        return RequestEncoder(self.encoder, without_tables).unknown_in


def chosen_checkpoint(source: Path, measured: bool) -> Checkpoint:
    """Choose a run's final weights, or if `measured` its best before a refit, and say which."""
    final = final_checkpoint(source)
    if final.refit_of is None:
        return final
    if measured and (best := best_checkpoint(source)).refit_of is None:
        distributed.say(f"Weights: those of step {best.step:,}, as measured before the refit.")
        return best
    distributed.say(f"Weights: those of step {final.refit_of:,}, refitted on the held-out rows.")
    return final


def from_export(
    folder: Path, cls: type[Model] | None, device: torch.device, in_torch: bool = False
) -> Trained:
    """Open an export with the graph that is served, unless it has none or `in_torch` is set."""
    with reading_export(folder) as export:
        facts = export.manifest.get("graph")
        # The first graphs of retrieval models lack what evaluation needs to know of the class.
        if facts and ("top_k" in facts or not facts["retrieves"]) and not in_torch:
            with quietly():  # Or its first batch would log a notice of torch's.
                model: Model = GraphModel(export, cls, device)
            feeds = [feed for feed in facts["feeds"] if feed["tables"]]
            lookups = [it for f in feeds for it in zip(f["features"], f["tables"], strict=True)]
        else:
            model = _in_torch(export, cls).to(device)
            lookups = lookups_of(model)
        export.encoder.files.verify_all()
    encoder, sizes = for_files(export), _sizes(lookups, export.weights.table_bytes)
    return Trained(
        folder, model, model, encoder, device, sizes=sizes, recommender=export.recommender
    )


def _in_torch(export: Export, cls: type[Model] | None) -> Model:
    model = model_of(export, cls)
    # Marks the device for a model that has no dense weight.
    model.register_buffer("_device_marker", torch.empty(0), persistent=False)
    for register in (model.register_forward_pre_hook, model.register_forward_hook):
        register(lambda *_: export.watch.require_unwritten())
    return model


@contextmanager
def from_run(
    source: Path,
    checkpoint: Checkpoint,
    cls: type[Model] | None,
    device: torch.device,
    placements_of: PlacementsOf,
) -> Iterator[Trained]:
    """Open a checkpoint, sharded over the ranks, which must all call.

    The tables are frozen, so neither the run's rules nor its init policies are needed.
    """
    run = checkpoint.run
    step = checkpoint.step if checkpoint.refit_of is None else checkpoint.refit_of
    encoder = distributed.together(lambda: trained_encoder(checkpoint))
    model, recommender = model_from_spec(checkpoint.identity, encoder.features, cls), None
    if "recommender.retrievers" in checkpoint.identity:
        recommender = stored_recommender(checkpoint.folder.resolve().parents[1], checkpoint.step)
        if recommender is None:
            raise UserError(
                f"{source} has no recommender for step {checkpoint.step:,}. Only a finished run's "
                "best weights have one. Name the run's folder, or repeat its command to finish it."
            )
        recommender = recommender.served()
    options = {
        name: TableOptions(
            init=Constant(), placement=place, dtype=weight_dtypes(checkpoint, name), frozen=True
        )
        for name, place in placements_of(run, table_shapes(model)).items()
    }
    shapes = table_shapes(model)
    sizes = _sizes(
        [(it, name) for name, table in declared_tables(model).items() for it in table.features],
        lambda name: math.prod(shapes[name]) * (2 if options[name].dtype.weights == "bf16" else 4),
    )
    lengths = {feature.name: feature.mean_length for feature in encoder.features.ids}
    # Tables on `disk` get files of their own: the run may be read-only, or still training.
    with _scratch_folder(run) as scratch:
        cluster = Cluster.current(device, Path(scratch))
        plan = distributed.on_rank_zero(
            lambda: make_plan(
                model, options, cluster=cluster, batch_size=BATCH_SIZE, ids_per_bag=lengths
            )
        )
        module = apply_plan(model, plan, device=device, directory=Path(scratch), blank=True)
        with closing(ShardedTables(module)) as tables:
            load_weights(checkpoint, tables)
            yield Trained(
                source, model, module, encoder, device, run, tables, step, sizes, recommender
            )


def stored_recommender(folder: Path, step: int) -> Recommender | None:
    """That of a run's or a refit's folder, if it is of this step. All ranks must call."""
    found = distributed.together(
        lambda: Recommender.read(folder / FILE) if (folder / FILE).exists() else None
    )
    return found if found and found.facts["step"] == step else None


def _sizes(
    lookups: list[tuple[str, str]], bytes_of: Callable[[str], int]
) -> dict[str, tuple[int, list[str]]]:
    """`lookups` pairs each feature with a table that it reads."""
    found = {}
    for feature in dict(lookups):
        tables = {table for it, table in lookups if it == feature}
        shared = {it for it, table in lookups if table in tables} - {feature}
        found[feature] = sum(map(bytes_of, tables)), sorted(shared)
    return found


def _scratch_folder(run: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=".scoring-", dir=on_a_disk(run))
    except OSError:
        return tempfile.TemporaryDirectory(prefix="recsys-scoring-")


def import_model_class(dotted: str) -> type[Model]:
    """Import the class that the user named, which may lie in the current folder."""
    module, _, name = dotted.rpartition(".")
    valid = bool(module) and all(part.isidentifier() for part in dotted.split("."))
    require(valid, "--model-class", dotted, "must be a dotted name, such as my_models.MyModel.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        cls = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise SettingError("--model-class", dotted, f"can't be imported: {error}.") from None
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise UserError(f"--model-class {dotted}: must be a subclass of recsys.models.Model.")
    return cls
