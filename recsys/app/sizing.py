"""The least memory that training takes on a rank, and refusing sizes that cannot fit.

Every figure is a lower bound, so that nothing is refused that would have run.
"""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

from recsys.config import Config, DescribedData
from recsys.config.instantiate import Factory
from recsys.data import Dataset
from recsys.data.stream.stream import Stream
from recsys.errors import SettingError
from recsys.features import Features, IdFeature
from recsys.models import Inputs, Model, RetrievalModel
from recsys.models.sketch import TooLarge, TooManyWeights, sketch_model, trace_step
from recsys.sharding.cluster import Cluster, format_bytes
from recsys.sharding.declared import declared_tables, dense_weights
from recsys.sharding.noise import quietly
from recsys.sharding.planner.search import DENSE_COPIES, USABLE
from recsys.training.objectives.softmax import LOGITS_AT_ONCE
from recsys.training.settings import TrainerSettings

_BATCH, _WIDTH = "trainer.batch_size", "embedding_dim"
_MOST_WEIGHTS = 1000
_FEW, _MANY = 8, 2**20
"""Where a count of layers, and a width, can still be measured."""

Sizes = dict[str, tuple[int, ...]]
"""The whole numbers under each config key that has a say in memory."""


class Footprint(NamedTuple):
    """Bytes on one rank."""

    dense: int
    tables: int
    """The weights that lie where the rank computes, if they are spread evenly."""
    step: int
    """A batch, and what its forward and backward passes hold at once."""
    catalog: int
    """Its shard of a retrieval model's item vectors, while it is evaluated."""


class Sizing:
    """The keys of a config that decide its memory, and that memory at any values of them."""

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
        """The model on `meta`, if `require_room` could make it there."""

    @quietly()
    def require_room(self) -> None:
        """Refuse sizes that can't fit, naming the key that saves most when it is lowered."""
        sizes = self.sizes
        found = self.estimate(sizes)
        shortage = found and _shortage(found, self._cluster)
        if not found or not shortage:
            return
        part, problem = shortage

        def when_lowered(key: str) -> tuple[int, int]:
            default = max(self.usual.get(key, ()), default=0)
            most = default if 0 < default < max(sizes[key]) else 1
            lowered = self.estimate({**sizes, key: tuple(min(n, most) for n in sizes[key])})
            left = getattr(lowered or found, part)
            raised = max(sizes[key]) > default and 2 * left <= getattr(found, part)
            return not raised, left

        key = min(sizes, key=when_lowered)
        raise SettingError(key, self.shown[key], problem)

    def estimate(self, sizes: Sizes) -> Footprint | None:
        """Measure a sketch. One that is too large even for `meta` is extended from two others."""
        try:
            return self._measure(sizes, _MOST_WEIGHTS)
        except TooManyWeights:
            counts = [key for key in sizes if key.startswith("model.") and len(sizes[key]) == 1]
            key = max(counts, key=sizes.__getitem__, default="")
            if key and sizes[key][0] > 2 * _FEW:
                return self._extended(sizes, key, _FEW)
            with suppress(TooLarge):
                return self._measure(sizes, None)
        except TooLarge:
            pass
        key = max(sizes, key=lambda key: max(sizes[key]))
        return self._extended(sizes, key, _MANY) if max(sizes[key]) > 2 * _MANY else None

    def _extended(self, sizes: Sizes, key: str, small: int) -> Footprint | None:
        values = sizes[key]
        place = values.index(max(values))
        one, two = (
            self.estimate({**sizes, key: (*values[:place], size, *values[place + 1 :])})
            for size in (small, 2 * small)
        )
        if one is None or two is None:
            return None
        further = values[place] - small
        return Footprint(*(a + (b - a) * further // small for a, b in zip(one, two, strict=True)))

    def _measure(self, sizes: Sizes, most_weights: int | None) -> Footprint | None:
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
        tables = sum(weight.bytes for weight in weights if weight.place == "device")
        ranks, trainer = self._cluster.world_size, config.trainer
        rows = -(-sizes[_BATCH][0] // ranks)
        real_rows = min(rows, (dataset and dataset.rows("train")) or rows)
        batch, kept, output = trace_step(sketch, rows, real_rows)
        step = batch + kept // (2 if trainer.precision == "bf16" else 1) // trainer.micro_batches
        catalog = 0
        if sketch.trained_on == "interactions":
            step += _bytes_of_logits(cast(RetrievalModel, sketch), rows, ranks)
            if output and dataset and dataset.rows("valid") + dataset.rows("test"):
                items = len(dataset.encoder.transforms.state.catalogs.get("item", ()))
                catalog = 4 * items * output[-1] // (1 if config.recommender else ranks)
        dense = sum(weight.nbytes for weight in dense_weights(sketch))
        return Footprint(dense, tables // ranks, step, catalog)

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


def _shortage(found: Footprint, cluster: Cluster) -> tuple[str, str] | None:
    """The part that does not fit, and what to say of it."""
    memory = cluster.rank_bytes
    kind = "GPU memory" if cluster.device == "cuda" else "RAM"

    def words(what: str, needed: int, room: float, advice: str = "") -> str:
        return (
            f"{what} at least {format_bytes(needed)} of {kind} on each rank, which has "
            f"{format_bytes(max(room, 0))} for that. Choose a smaller value{advice}."
        )

    # Beside tables the planner's rule holds. With none, only a weight and its gradient are sure.
    copies, share = (DENSE_COPIES, USABLE) if found.tables else (2, 1)
    if copies * found.dense > share * memory:
        what = "the dense weights, with their gradients and optimizer state, need"
        return "dense", words(what, copies * found.dense, share * memory)
    # Tables that are too large by themselves are the planner's to explain.
    room = memory - found.dense - (found.tables if found.tables <= USABLE * memory else 0)
    if found.step > room:
        more = "GPUs" if cluster.device == "cuda" else "machines"
        advice = f", raise trainer.micro_batches, or use more {more}"
        return "step", words("a training step needs", found.step, room, advice)
    if found.catalog > room:
        return "catalog", words("the item vectors need", found.catalog, room)
    return None


def _bytes_of_logits(model: RetrievalModel, rows: int, ranks: int) -> int:
    if not model.draws_candidates:
        return 4 * min(rows * rows * ranks, LOGITS_AT_ONCE["cpu"])
    features = model.inputs.features
    table = next(feature.table for feature in features.ids if feature.name == features.item)
    items = next(it.rows for it in features.tables if it.name == table)
    # Over half of the draws are distinct, or else they hold over half of the items.
    candidates = min(items, items if model.negatives == "all" else model.negatives) // 2
    return 4 * min(rows * candidates, LOGITS_AT_ONCE["cpu"])


def _whole_numbers(values: dict[str, Any]) -> Sizes:
    listed = {key: tuple(v) if isinstance(v, list | tuple) else (v,) for key, v in values.items()}
    return {key: v for key, v in listed.items() if v and all(type(n) is int for n in v)}
