"""The top-level keys. Each group's own keys are the arguments of its options' classes."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from recsys.config.instantiate import Factory
from recsys.data import DataSettings, PrepareSettings
from recsys.data.datasets.described import DescribedData
from recsys.embedding import Dtypes, Init, Placement
from recsys.embedding.options import BackendName, Sharding
from recsys.errors import SettingError, require
from recsys.inference.publishing import ExportSettings
from recsys.optim import Rule, Schedule
from recsys.sharding.cluster import ClusterSettings
from recsys.training.recommending.settings import RecommenderSettings
from recsys.training.settings import CheckpointSettings, TrainerSettings
from recsys.training.tracking import Tracking

_WIDEST_TABLE = 65536
_THE_SAME_FOR_ALL = re.compile(
    r"[+~]*(data|prepare|experiment|race|run_dir|init_from|drop_ids_after|device|trainer.watch"
    r"|tables\..*\.(capacity|admit_after|evict))\b"
)


def require_width(key: str, width: int | None) -> None:
    """Refuse an embedding width that is out of range."""
    fits = width is None or 1 <= width <= _WIDEST_TABLE
    require(fits, key, width, f"must be from 1 to {_WIDEST_TABLE}.")


@dataclass(frozen=True)
class RaceSettings:
    """Recipes that race on validation. The run then trains the winner."""

    recipes: dict[str, tuple[str, ...]]
    """By name, each one's `key=value` overrides, in the order of racing. Yours beat them."""
    rows: int = 1_000_000
    """The most training rows to race on."""

    def __post_init__(self) -> None:
        require(len(self.recipes) > 0, "recipes", {}, "needs a recipe.")
        for name, overrides in self.recipes.items():
            for it in filter(_THE_SAME_FOR_ALL.match, overrides):
                problem = "all recipes must share this setting, so give it outside the race."
                raise SettingError(f"recipes.{name}", it, problem)
        require(self.rows >= 100, "rows", self.rows, "must be 100 or more.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The top-level keys of a config."""

    data: DataSettings | DescribedData
    """The data set."""
    prepare: PrepareSettings = field(default_factory=PrepareSettings)
    """Where a large log is prepared."""
    model: Factory[torch.nn.Module]
    """The dense model."""
    embedding_dim: int = 16
    """The tables' default width."""
    optimizer: Rule
    """The tables' update rule."""
    decay_rows: int | None = None
    """Scale the tables' `weight_decay` by `decay_rows` / the number of training examples."""
    init: Init | None = None
    """The tables' initial weights; null leaves the choice to the model."""
    placement: Placement = field(default_factory=Placement)
    """Where the tables' weights and optimizer state live."""
    dtype: Dtypes = field(default_factory=Dtypes)
    """The precision of the tables' weights and optimizer state."""
    sharding: Sharding = "auto"
    """How tables are split over ranks."""
    backend: BackendName = "auto"
    """Which kernels look rows up and update them."""
    dense_init: Literal["default", "xavier_normal"] = "default"
    """The initial weights of the model's linear layers; `default` leaves them to the model."""
    dense_optimizer: Factory[torch.optim.Optimizer]
    """The optimizer of all weights outside the tables."""
    schedule: Schedule = field(default_factory=Schedule)
    """The learning-rate schedule, of tables and dense weights alike."""
    loss: dict[str, Any] | None = None
    """Your own loss: a module's `_target_` and arguments, or those under each task's name."""
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    """More metrics by name, each a `torchmetrics.Metric`'s `_target_` and arguments."""
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    """The loop."""
    recommender: RecommenderSettings | None = None
    """Makes a retrieval model one stage of a recommender, as `experiment=recommender` does."""
    race: RaceSettings | None = None
    """Chooses among recipes before training, as `experiment=auto` does."""
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    """When to save, and what to keep."""
    export: ExportSettings = field(default_factory=ExportSettings)
    """Publishing the model during training."""
    tracking: Tracking | None = None
    """A tracker that mirrors the run's settings, metrics and report."""
    seed: int = 0
    """Decides initial weights, the order of rows and dropout."""
    run_dir: Path | None = None
    """The run's folder; a new one under `runs/` if null. The same folder again continues it."""
    init_from: Path | None = None
    """An earlier run whose weights and optimizer state this one starts from."""
    drop_ids_after: int | None = None
    """With `init_from`: forget ids that this many runs in a row have not seen."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where there is a GPU."""
    comm_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The precision in which vectors and their gradients travel between ranks."""
    hang_seconds: float | None = 300.0
    """End a job once one of its ranks has been silent, or a step has stood still, for so long."""
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    """The machines to plan for."""

    def __post_init__(self) -> None:
        require_width("embedding_dim", self.embedding_dim)
        if self.schedule.kind == "plateau" and self.trainer.patience is not None:
            problem = (
                f"the run would stop before its rate is ever cut. Set it below trainer.patience, "
                f"which is {self.trainer.patience}, or raise that."
            )
            cuts = self.schedule.patience < self.trainer.patience
            require(cuts, "schedule.patience", self.schedule.patience, problem)
        if (rows := self.decay_rows) is not None:
            require(rows >= 1, "decay_rows", rows, "must be at least 1, or null.")
        if (seconds := self.hang_seconds) is not None:
            require(
                10 <= seconds < math.inf, "hang_seconds", seconds, "must be 10 or more, or null."
            )
        require(0 <= self.seed < 2**63, "seed", self.seed, "must be from 0 to 2**63 - 1.")
        if (runs := self.drop_ids_after) is not None:
            require(runs >= 1, "drop_ids_after", runs, "must be at least 1.")
            require(self.init_from is not None, "drop_ids_after", runs, "needs init_from=RUN.")
        if not (isinstance(self.data, DataSettings) and self.data.stream):
            rows = self.trainer.progressive_rows
            usual = rows == TrainerSettings.progressive_rows
            require(usual, "trainer.progressive_rows", rows, "needs data.stream=true.")
