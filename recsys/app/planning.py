"""From a config and its features to a model and a plan for its tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from recsys import distributed
from recsys.app.epochs import average_decay
from recsys.app.run_data import open_data
from recsys.app.sizing import Sizing
from recsys.config import Config, ConfigFiles, DescribedData, compose
from recsys.config.instantiate import Factory
from recsys.data import Dataset
from recsys.data.encoder.encoder import Encoder
from recsys.data.stream.stream import Stream
from recsys.distributed import warn
from recsys.embedding import Pretrained, TableOptions
from recsys.embedding.options import AveragedOptions
from recsys.errors import SettingError, UserError, blame, require
from recsys.features import Features, IdFeature, Table, Task
from recsys.models import Inputs, Model
from recsys.models.base import build_model
from recsys.models.dense_init import start_xavier_normal
from recsys.models.layers.tables import LINEAR_SUFFIX
from recsys.sharding import Cluster, Plan, make_plan, table_shapes
from recsys.sharding.cluster import ClusterSettings
from recsys.training.device import chosen_precision


def plan(overrides: Sequence[str] = (), *, config_dir: ConfigFiles = None) -> Plan:
    """Where each table would go, on this job's ranks or on the machines that `cluster` describes.

    It needs no GPU and allocates no weights.
    """
    config = compose(overrides, config_dir)
    distributed.start("cpu")
    cluster = _described_cluster(config)
    settings = config.data
    data = _described(settings) if isinstance(settings, DescribedData) else open_data(config)[0]
    sizing = Sizing(config, data, cluster)
    sizing.require_room()
    features = data if isinstance(data, Features) else data.features
    model = make_model(config, features) if sizing.sketch is None else sizing.sketch
    return plan_tables(config, model, data, cluster)


def make_model(config: Config, features: Features) -> Model:
    """Build the config's model, with its tables on `meta`."""
    inputs = Inputs(features, config.embedding_dim, config.dim_of)
    # The config knows only that it is a module; build_model checks the rest.
    model = build_model(cast("Factory[Model]", config.model), inputs, config.seed)
    if config.dense_init == "xavier_normal":
        start_xavier_normal(model, config.seed)
    return model


def plan_tables(
    config: Config,
    model: Model,
    data: Dataset | Stream | Features,
    cluster: Cluster,
    warns: bool = True,
) -> Plan:
    """Plan the tables, and report the settings that `model` didn't take. All ranks must call."""
    widths = {name: width for name, (_, width) in table_shapes(model).items()}
    config.tables.require_widths(widths)
    if config.embedding_dim not in (Config.embedding_dim, *widths.values()):
        warn(f"embedding_dim={config.embedding_dim} is the width of no table of this model.")
    for warning in model.warnings() if warns else ():
        warn(warning)
    growing = [table.name for table in model.inputs.features.tables if table.grows]
    options = config.table_options(table_shapes(model), growing)
    if not isinstance(data, Features):
        options = {name: _with_vocabulary(name, options[name], data.encoder) for name in options}
        if config.decay_rows is not None and isinstance(data, Dataset):
            options = _with_scaled_decay(options, config.decay_rows, data.rows("train") or 1)
    if decay := average_decay(config, data):
        options = {name: AveragedOptions.of(it, decay) for name, it in options.items()}
    ids_per_bag = {feature.name: feature.mean_length for feature in model.inputs.features.ids}
    batch_size = config.trainer.batch_size
    planned = distributed.together(
        lambda: make_plan(
            model, options, cluster=cluster, batch_size=batch_size, ids_per_bag=ids_per_bag
        )
    )
    return replace(planned, notes=planned.notes + _notes_on_tf32(config.trainer.precision, cluster))


def _notes_on_tf32(precision: str, cluster: Cluster) -> list[str]:
    if cluster.device != "cuda" or precision not in ("auto", "tf32"):
        return []
    is_here = torch.cuda.is_available()
    if is_here and chosen_precision("auto", torch.device("cuda")) != "tf32":
        return []
    where = "" if is_here else " on GPUs of sm_80 or newer"
    return [f"Dense products train in TF32{where}. trainer.precision=fp32 turns that off."]


def this_cluster(settings: ClusterSettings, device: torch.device, directory: Path) -> Cluster:
    """This job's ranks, with any budgets of `settings` for measured ones. All ranks must call."""
    measured = Cluster.current(device, directory)
    for key in ("world_size", "ranks_per_node"):
        asked, found = getattr(settings, key), getattr(measured, key)
        problem = f"this launch has {found}. Launch that many with torchrun, or set it to null."
        require(asked in (None, found), f"cluster.{key}", asked, problem)
    return _with_budgets(measured, settings)


def _described_cluster(config: Config) -> Cluster:
    settings = config.cluster
    has_gpu = torch.cuda.is_available()
    device = config.device
    if device == "auto":
        device = "cuda" if has_gpu or settings.device_gb else "cpu"
    measure_gpu = device == "cuda" and settings.device_gb is None
    if measure_gpu and not has_gpu:
        raise UserError("device=cuda: there is no GPU to measure. Add cluster.device_gb=80, say.")
    measured = Cluster.current(torch.device("cuda:0" if measure_gpu else "cpu"), Path.cwd())
    ranks = settings.world_size or settings.ranks_per_node or measured.world_size
    per_node = settings.ranks_per_node or settings.world_size or measured.node_size
    problem = f"must divide cluster.world_size, which is {ranks}."
    require(ranks % per_node == 0, "cluster.ranks_per_node", per_node, problem)
    return _with_budgets(
        measured, settings, world_size=ranks, ranks_per_node=per_node, device=device
    )


def _with_budgets(cluster: Cluster, settings: ClusterSettings, **changes: object) -> Cluster:
    if settings.device_gb and changes.get("device", cluster.device) == "cpu":
        problem = "is for a GPU, and the device is the CPU. Leave it out; RAM is cluster.host_gb."
        raise SettingError("cluster.device_gb", settings.device_gb, problem)
    budgets = {key: gb for key, gb in vars(settings).items() if key.endswith("_gb") and gb}
    # Free space differs from one look to the next, so all ranks plan with what rank 0 saw.
    return distributed.broadcast(replace(cluster, **changes, **budgets), 0)  # type: ignore[arg-type]


def _described(data: DescribedData) -> Features:
    return Features(
        tables=tuple(Table(name, table.rows) for name, table in data.tables.items()),
        ids=tuple(IdFeature(name, name, table.ids_per_bag) for name, table in data.tables.items()),
        numbers=tuple(f"number_{index}" for index in range(data.numbers)),
        tasks=(Task("label"),),
    )


def _with_vocabulary(name: str, options: TableOptions, encoder: Encoder) -> TableOptions:
    """Let pretrained vectors that are keyed by raw id find their rows."""
    own = any(table.name == name for table in encoder.features.tables)
    table = name if own else name.removesuffix(LINEAR_SUFFIX)
    if isinstance(options.init, Pretrained) and table in encoder.transforms.schema.growing:
        with blame(f"tables.{name}"):
            return replace(options, init=options.init.with_keys(encoder.transforms.keys_of_raw))
    if not isinstance(options.init, Pretrained) or options.init.id_column is None:
        return options
    return replace(options, init=options.init.with_vocabulary(encoder.vocabulary(table).rows_of))


def _with_scaled_decay(
    options: dict[str, TableOptions], decay_rows: int, rows: int
) -> dict[str, TableOptions]:
    """A penalty on the mean loss that weighs as much against the summed loss on any log."""
    scaled = {}
    for name, table in options.items():
        rule: Any = None if table.frozen else table.optimizer
        if decay := getattr(rule, "weight_decay", 0):
            rule = replace(rule, weight_decay=decay * decay_rows / rows)
            scaled[name] = replace(table, optimizer=rule)
    if not scaled:
        warn(f"decay_rows={decay_rows} changes nothing: no table trains with a weight_decay.")
    return options | scaled
