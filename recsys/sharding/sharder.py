"""Tells TorchRec's planner and `DistributedModelParallel` about our collections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import ModuleSharder, ParameterSharding, ShardingEnv

from recsys.embedding import TableOptions
from recsys.embedding.backends.backend import Site
from recsys.sharding.collection import ShardedCollection
from recsys.sharding.declared import COLLECTIONS, tables_of


class Sharder(ModuleSharder):
    """TorchRec's `ModuleSharder` for one type of embedding collection."""

    fused_params = None
    """TorchRec 1.6's planner reads them of any sharder."""

    def __init__(
        self,
        kind: type[nn.Module],
        options: Mapping[str, TableOptions],
        seed: int,
        directory: Path,
        codecs: Any,
        blank: bool,
    ) -> None:
        super().__init__(codecs)
        self._kind, self._options, self._seed, self._directory = kind, options, seed, directory
        self._blank = blank

    @property
    def module_type(self) -> type[nn.Module]:
        return self._kind

    def shard(
        self,
        module: nn.Module,
        params: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedCollection:
        site = Site(device or torch.device("cpu"), self._seed, self._directory, self._blank)
        return ShardedCollection(
            module, params, self._options, env, site, self.qcomm_codecs_registry
        )

    def shardable_parameters(self, module: nn.Module) -> dict[str, nn.Parameter]:
        return {table.key: table.weight for table in tables_of(module)}

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """What TorchRec's stock planner may choose from: the types that suit every rule."""
        return ["table_wise", "row_wise"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"]


def make_sharders(
    options: Mapping[str, TableOptions],
    seed: int = 0,
    directory: Path | str = ".",
    codecs: Any = None,
    blank: bool = False,
) -> list[Sharder]:
    """A sharder for each type of embedding collection."""
    return [Sharder(kind, options, seed, Path(directory), codecs, blank) for kind in COLLECTIONS]
