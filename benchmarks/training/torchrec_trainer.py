"""A model as a competent stock TorchRec script trains it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRMTrain
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.training.recsys_trainer import Case
from benchmarks.training.torchrec_models import stock_model
from recsys import distributed
from recsys.kernels.openmp import SPINNING


class AutocastTrain(DLRMTrain):
    def forward(self, batch: Batch) -> Any:
        with torch.autocast(self.device_type, torch.bfloat16):
            return super().forward(batch)


class StockTrainer:
    """FBGEMM's fused rowwise Adagrad, evenly spread tables, fused Adam and the usual pipeline."""

    def __init__(
        self, batches: Sequence[Batch], rows: int, case: Case, device: torch.device
    ) -> None:
        names = batches[0].sparse_features.keys()
        configs = [
            EmbeddingBagConfig(rows, case.width, name, feature_names=[name]) for name in names
        ]
        bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.inner: Any = stock_model(case, bags)
        with_loss = (AutocastTrain if case.precision == "bf16" else DLRMTrain)(self.inner)
        with_loss.device_type = device.type
        for name, part in self.inner.named_children():
            if name != "sparse_arch":
                part.to(device)
        apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05, "eps": 1e-8})
        sharder = EmbeddingBagCollectionSharder()
        ranks = {name: table_wise(i % distributed.world_size()) for i, name in enumerate(names)}
        plan = construct_module_sharding_plan(
            bags,
            ranks,
            sharder,
            distributed.local_world_size(),
            distributed.world_size(),
            device.type,
        )
        self.model = DistributedModelParallel(
            with_loss,
            device=device,
            plan=ShardingPlan({"model.sparse_arch.embedding_bag_collection": plan}),
            sharders=[sharder],
            init_data_parallel=distributed.world_size() > 1,
        )
        self._dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adam = KeyedOptimizerWrapper(
            self._dense, lambda p: torch.optim.Adam(p, lr=1e-3, fused=True)
        )
        optimizer = CombinedOptimizer([self.model.fused_optimizer, adam])
        self._pipeline = TrainPipelineSparseDist(self.model, optimizer, device)
        self._batches = itertools.cycle(batches)

    def train_steps(self, steps: int) -> None:
        SPINNING.resume()  # As torch has it, whatever our side chose.
        for _ in range(steps):
            self._pipeline.progress(self._batches)

    def dense_parameters(self) -> list[Tensor]:
        return list(self._dense.values())

    def local_table(self, name: str) -> list[Tensor]:
        """The table, on the rank that holds it."""
        state = self.inner.sparse_arch.embedding_bag_collection.state_dict()
        return [shard.tensor for shard in state[f"embedding_bags.{name}.weight"].local_shards()]
