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

import torch
from torch import nn

from recsys import comm
from recsys.data.encode.encoder import Encoded, Encoder
from recsys.data.encode.request_rows import RequestEncoder
from recsys.embedding import Constant, Placement, TableOptions
from recsys.errors import SettingError, UserError, require
from recsys.models import Model
from recsys.models.spec import model_from_spec
from recsys.runs.checkpoint.id_maps import trained_encoder
from recsys.runs.checkpoint.manifest import Checkpoint
from recsys.runs.checkpoint.store import best_checkpoint, final_checkpoint
from recsys.runs.checkpoint.weights import load_weights, weight_dtypes
from recsys.serving.eager.model import model_of
from recsys.serving.export import is_export, reading_export
from recsys.sharding import Cluster, ShardedTables, apply_plan, make_plan, table_shapes
from recsys.sharding.declared import declared_tables
from recsys.sharding.noise import quietly
from recsys.storage.local import on_a_disk

BATCH_SIZE = 4096

PlacementsOf = Callable[[Path, Iterable[str]], dict[str, Placement]]
"""Where a run kept the weights of each of these tables."""


@dataclass(frozen=True)
class Trained:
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

    @cached_property
    def unknown_in(self) -> Callable[[Encoded], Mapping[str, int]]:
        """Counts the ids that the model doesn't know, by feature."""
        without_tables = self.encoder.transforms.schema.id_features.keys() - self.sizes.keys()
        return RequestEncoder(self.encoder, without_tables).unknown_in


@contextmanager
def open_trained(
    source: Path,
    model_class: str | None,
    device: torch.device,
    placements_of: PlacementsOf,
    measured: bool = False,
) -> Iterator[Trained]:
    """A run's final weights sharded over the ranks, or an export on each. All ranks must call.

    With `measured`, a run's best weights from before its refit.
    """
    cls = None if model_class is None else import_model_class(model_class)
    if is_export(source):
        yield comm.together(lambda: from_export(source, cls, device))
    else:
        checkpoint = comm.on_rank_zero(lambda: _chosen(source, measured))
        with _from_run(source, checkpoint, cls, device, placements_of) as trained:
            yield trained


def _chosen(source: Path, measured: bool) -> Checkpoint:
    """Of a run that has both, it says which."""
    final = final_checkpoint(source)
    if final.refit_of is None:
        return final
    if measured and (best := best_checkpoint(source)).refit_of is None:
        comm.say(f"Weights: those of step {best.step:,}, as measured before the refit.")
        return best
    comm.say(f"Weights: those of step {final.refit_of:,}, refitted on the held-out rows.")
    return final


def from_export(folder: Path, cls: type[Model] | None, device: torch.device) -> Trained:
    with reading_export(folder) as export:
        model = model_of(export, cls)
        export.encoder.files.verify_all()
        with quietly():
            sketch = model_from_spec(export.manifest["model"], export.encoder.features, cls)
        sizes = _sizes(sketch, lambda name: 1 if name in export.manifest["int8"] else 4)
    if export.encoder.refit_of:
        comm.say("Weights: refitted on the run's held-out rows.")
    for note in export.notes:
        comm.say(note)
    # Marks the device for a model that has no dense weight.
    model.register_buffer("_device_marker", torch.empty(0), persistent=False)
    for register in (model.register_forward_pre_hook, model.register_forward_hook):
        register(lambda *_: export.watch.require_unwritten())
    return Trained(folder, model, model.to(device), export.encoder, device, sizes=sizes)


@contextmanager
def _from_run(
    source: Path,
    checkpoint: Checkpoint,
    cls: type[Model] | None,
    device: torch.device,
    placements_of: PlacementsOf,
) -> Iterator[Trained]:
    """The tables are frozen, so neither the run's rules nor its init policies are needed."""
    run = checkpoint.run
    step = checkpoint.step if checkpoint.refit_of is None else checkpoint.refit_of
    encoder = comm.together(lambda: trained_encoder(checkpoint))
    model = model_from_spec(checkpoint.identity, encoder.features, cls)
    options = {
        name: TableOptions(
            init=Constant(), placement=place, dtype=weight_dtypes(checkpoint, name), frozen=True
        )
        for name, place in placements_of(run, table_shapes(model)).items()
    }
    sizes = _sizes(model, lambda name: 2 if options[name].dtype.weights == "bf16" else 4)
    lengths = {feature.name: feature.mean_length for feature in encoder.features.ids}
    # Tables on `disk` get files of their own: the run may be read-only, or still training.
    with _scratch_folder(run) as scratch:
        cluster = Cluster.current(device, Path(scratch))
        plan = comm.on_rank_zero(
            lambda: make_plan(
                model, options, cluster=cluster, batch_size=BATCH_SIZE, ids_per_bag=lengths
            )
        )
        module = apply_plan(model, plan, device=device, directory=Path(scratch), blank=True)
        with closing(ShardedTables(module)) as tables:
            load_weights(checkpoint, tables)
            yield Trained(source, model, module, encoder, device, run, tables, step, sizes)


def _sizes(model: Model, bytes_of: Callable[[str], int]) -> dict[str, tuple[int, list[str]]]:
    """Of a model whose tables are still on `meta`. `bytes_of` is for one value of a table."""
    found: dict[str, tuple[int, list[str]]] = {}
    shapes = table_shapes(model)
    for name, table in declared_tables(model).items():
        for feature in table.features:
            size, shared = found.get(feature, (0, []))
            shared = sorted({*shared, *table.features} - {feature})
            found[feature] = size + math.prod(shapes[name]) * bytes_of(name), shared
    return found


def _scratch_folder(run: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=".scoring-", dir=on_a_disk(run))
    except OSError:
        return tempfile.TemporaryDirectory(prefix="recsys-scoring-")


def import_model_class(dotted: str) -> type[Model]:
    """The class that the user named, which may lie in the current folder."""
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
