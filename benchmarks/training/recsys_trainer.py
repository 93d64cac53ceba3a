"""The models of the training benchmarks, their log, and our own trainer on it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from benchmarks.harness import draw_ids
from recsys import distributed
from recsys.config import build_option
from recsys.data import Dataset, DataSettings, Feature, prepare
from recsys.embedding import TableOptions
from recsys.models import DLRM, DCNv2, Inputs
from recsys.models.base import build_model
from recsys.optim import RowwiseAdagrad, Schedule
from recsys.sharding import ShardedTables, apply_plan
from recsys.sharding.parallel import plan
from recsys.training.objectives import make_objective
from recsys.training.settings import TrainerSettings
from recsys.training.step import TrainingStep

IDS = [f"C{i}" for i in range(26)]
NUMBERS = [f"I{i}" for i in range(13)]


MODELS = ("dlrm", "dcn_v2", "dlrm_dcn")
"""`dcn_v2` has its defaults, and `dlrm_dcn` is `dcn_v2` in the shape of TorchRec's `DLRM_DCN`."""


@dataclass(frozen=True)
class Size:
    rows: int = 200_000
    batch: int = 2048
    batches: int = 100


@dataclass(frozen=True)
class Case:
    model: str
    ranks: int
    width: int
    precision: Any = "fp32"

    @property
    def group(self) -> str:
        return "dlrm" if self.model == "dlrm" else "dcn_v2"

    @property
    def arguments(self) -> dict[str, Any]:
        bottom = [512, 256, 64] + [self.width] * (self.width != 64)
        if self.model == "dlrm":
            return {"bottom": bottom, "top": [512, 256]}
        if self.model == "dcn_v2":
            return {"cross_layers": 2, "hidden": [128, 64]}
        shape = {"cross_layers": 3, "rank": 64, "structure": "stacked"}
        return shape | {"bottom": bottom, "hidden": [512, 256]}


def prepare_log(size: Size, log: Path) -> Path:
    generator, count = np.random.default_rng(0), size.batch * size.batches
    columns = {name: draw_ids(count, size.rows, True, generator) for name in IDS}
    columns |= {name: generator.normal(size=count) for name in NUMBERS}
    columns["label"] = (
        generator.logistic(size=count) + columns["I0"] + columns["C0"] % 2 > 1
    ).astype(int)
    pq.write_table(pa.table(columns), log)
    settings = DataSettings(
        str(log),
        label="label",
        numbers=tuple(NUMBERS),
        features={name: Feature(hash_rows=size.rows) for name in IDS},
        valid_fraction=0,
        test_fraction=0,
    )
    return prepare(settings, progress=False)


class OurTrainer:
    """The objects that `recsys train` builds, with the step that it takes."""

    def __init__(self, data: Path, size: Size, case: Case, device: torch.device) -> None:
        dataset = Dataset(data)
        make = partial(DLRM if case.group == "dlrm" else DCNv2, **case.arguments)
        model = build_model(make, Inputs(dataset.features, case.width), 0)
        self.layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        self.plan = plan(
            model, TableOptions(RowwiseAdagrad(lr=0.05, eps=1e-8)), batch_size=size.batch
        )
        sharded = apply_plan(model, self.plan, device=device)
        self.tables = ShardedTables(sharded)
        self.loader = dataset.loader(
            "train", size.batch, rank=distributed.rank(), world_size=distributed.world_size()
        )
        self._done = 0
        self._step = TrainingStep(
            model=sharded,
            objective=make_objective(model),
            loader=self.loader,
            make_optimizer=build_option("dense_optimizer", "adam", lr=1e-3),
            schedule=Schedule(),
            settings=TrainerSettings(batch_size=size.batch, precision=case.precision),
        )

    def train_steps(self, steps: int) -> None:
        for arguments in self._step.batches(self._done, self._done + steps):
            self._step.take(*arguments)
        self._done += steps
