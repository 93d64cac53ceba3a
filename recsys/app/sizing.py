"""The keys of a config that decide its memory, and its model at other values of them."""

import inspect
from dataclasses import replace
from typing import Any, cast

from recsys.config import Config, DescribedData
from recsys.config.instantiate import Factory
from recsys.data import Dataset
from recsys.data.stream.stream import Stream
from recsys.features import Features, IdFeature
from recsys.models import Inputs, Model
from recsys.models.sketch import sketch_model
from recsys.sharding import Cluster
from recsys.sharding.declared import declared_tables
from recsys.sharding.noise import quietly
from recsys.training.footprint import Footprint, Sizes, footprint_of, require_room
from recsys.training.settings import TrainerSettings

_BATCH, _WIDTH = "trainer.batch_size", "embedding_dim"


def checked_sketch(
    config: Config, data: Dataset | Stream | Features, cluster: Cluster
) -> Model | None:
    """Refuse sizes that can't fit. Returns the model on `meta`, if it could be made there."""
    sizing = _Sizing(config, data, cluster)
    with quietly():
        require_room(sizing.measure, sizing.sizes, sizing.usual, sizing.shown, cluster)
    return sizing.sketch


class _Sizing:
    def __init__(self, config: Config, data: Dataset | Stream | Features, cluster: Cluster) -> None:
        self._config, self._cluster = config, cluster
        self._dataset = data if isinstance(data, Dataset) else None
        self._features = features = data if isinstance(data, Features) else data.features
        values: dict[str, Any] = {_BATCH: config.trainer.batch_size, _WIDTH: config.embedding_dim}
        defaults: dict[str, Any] = {
            _BATCH: TrainerSettings.batch_size,
            _WIDTH: Config.embedding_dim,
        }
        parameters = inspect.signature(config.model.target.__init__).parameters
        for name, value in config.model.arguments.items():
            values[f"model.{name}"] = value
            defaults[f"model.{name}"] = parameters[name].default if name in parameters else None
        # Of the keys that each table or feature has, only the largest can be to blame.
        names = [table.name for table in features.tables]
        if widest := max(names, key=lambda name: config.dim_of(name, 0), default=None):
            values[f"tables.{widest}.dim"] = config.tables[widest].dim
            defaults[f"tables.{widest}.dim"] = config.embedding_dim
        longest = max(features.ids, key=lambda feature: feature.mean_length, default=None)
        if longest and longest.mean_length > 1:
            length = max(longest.max_length, round(longest.mean_length))
            values[self._length_key(longest)] = length
        self.shown = {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}
        self.sizes, self.usual = _whole_numbers(values), _whole_numbers(defaults)
        self.sketch: Model | None = None

    def measure(self, sizes: Sizes, most_weights: int | None) -> Footprint | None:
        config, dataset = self._config, self._dataset
        changed = {key: size for key, size in sizes.items() if size != self.sizes[key]}
        sketch = sketch_model(self._factory(changed), self._inputs(changed), most_weights)
        if sketch is None:
            return None
        if not changed:
            self.sketch = sketch
        weights = [
            table.shard(config.tables[name], self._cluster.device).arrays()["weight"]
            for name, table in declared_tables(sketch).items()
        ]
        catalogs = dataset.encoder.transforms.catalogs if dataset else {}
        evaluated = dataset and dataset.rows("valid") + dataset.rows("test")
        return footprint_of(
            sketch,
            ranks=self._cluster.world_size,
            batch_size=sizes[_BATCH][0],
            training_rows=dataset.rows("train") if dataset else None,
            ranked_items=len(catalogs.get("item", ())) if evaluated else 0,
            tables=sum(weight.bytes for weight in weights if weight.place == "device"),
            bf16=config.trainer.precision == "bf16",
            passes=config.trainer.micro_batches,
        )

    def _factory(self, changed: Sizes) -> Factory[Model]:
        arguments = dict(self._config.model.arguments)
        for name, value in arguments.items():
            if size := changed.get(f"model.{name}"):
                arguments[name] = size[0] if isinstance(value, int) else type(value)(size)
        return cast("Factory[Model]", replace(self._config.model, arguments=arguments))

    def _inputs(self, changed: Sizes) -> Inputs:
        def dim_of(table: str, default: int) -> int:
            return changed.get(f"tables.{table}.dim", [self._config.dim_of(table, default)])[0]

        def cut(feature: IdFeature) -> IdFeature:
            most = changed.get(self._length_key(feature))
            return replace(feature, mean_length=most[0]) if most else feature

        features = replace(self._features, ids=tuple(map(cut, self._features.ids)))
        return Inputs(features, changed.get(_WIDTH, self.sizes[_WIDTH])[0], dim_of)

    def _length_key(self, feature: IdFeature) -> str:
        if isinstance(self._config.data, DescribedData):
            return f"data.tables.{feature.name}.ids_per_bag"
        return f"data.features.{feature.name}.max_length"


def _whole_numbers(values: dict[str, Any]) -> Sizes:
    listed = {key: tuple(v) if isinstance(v, list | tuple) else (v,) for key, v in values.items()}
    return {key: v for key, v in listed.items() if v and all(type(n) is int for n in v)}
