"""A sharded table as torch sees it: in `state_dict`, and as a fused optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed._shard import sharded_tensor as st
from torchrec.distributed.types import ParameterSharding, ShardingEnv
from torchrec.optim.fused import FusedOptimizer

from recsys import distributed
from recsys.embedding import TableOptions
from recsys.errors import UserError
from recsys.sharding.declared import DeclaredTable
from recsys.sharding.routes import Route


class TableState:
    """One table on this rank, which may hold none of it."""

    def __init__(
        self,
        table: DeclaredTable,
        options: TableOptions,
        chosen: ParameterSharding,
        routes: Sequence[Route],
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        self.name, self.options = table.name, options
        self.arrays = table.shard(options, device.type).arrays()
        """Of the whole table."""
        self.route = next(r for r in routes if any(key in table.outputs for key, *_ in r.outputs))
        held = self.route.lookup.shards if self.route.lookup else []
        self.shards = [shard for shard in held if shard.table == table.name]
        self.group: dict[str, Any] = {"name": table.name, "lr": options.optimizer.lr}
        for shard in self.shards:
            shard.hyper = self.group
        self._chosen, self._env = chosen, env

    def __str__(self) -> str:
        rows, width = self.arrays["weight"].shape
        rule = self.options.rule.name if self.options.rule else "frozen"
        return f"{self.name}: {rows} x {width}, {self._chosen.sharding_type}, {rule}"

    def snapshot(self, name: str) -> Any:
        """A `ShardedTensor`, or a plain one for a replicated table. See `Shard.snapshot`."""
        if self.route.replicated:
            return self.shards[0].snapshot(name)
        array = self.arrays[name]
        local = {(shard.row_start, shard.col_start, shard.rows): shard for shard in self.shards}
        everywhere, here = [], []
        for rank, planned in zip(
            self._chosen.ranks, self._chosen.sharding_spec.shards, strict=True
        ):
            offsets, sizes = planned.shard_offsets, planned.shard_sizes
            device = "cpu" if array.place in ("host", "disk") else _device_of(planned)
            dims = len(array.shape)
            everywhere.append(
                st.ShardMetadata(offsets[:dims], sizes[:dims], f"rank:{rank}/{device}")
            )
            if rank == self._env.rank:
                here.append(st.Shard(local[*offsets, sizes[0]].snapshot(name), everywhere[-1]))
        properties = st.TensorProperties(dtype=array.dtype)
        metadata = st.ShardedTensorMetadata(everywhere, torch.Size(array.shape), properties)
        return st.ShardedTensor._init_from_local_shards_and_global_metadata(
            here, metadata, process_group=self._env.process_group
        )

    def restore(self, name: str, stored: Any) -> None:
        """From a whole tensor, or from a `ShardedTensor` of the same plan."""
        shape = self.arrays[name].shape
        if tuple(stored.size()) != shape:
            raise UserError(
                f"table {self.name}: its {name} has the shape {shape}, "
                f"but the stored one {tuple(stored.size())}."
            )
        for shard in self.shards:
            offsets = [shard.row_start, shard.col_start][: len(shape)]
            sizes = [shard.rows, shard.cols][: len(shape)]
            shard.restore(name, self._part(stored, offsets, sizes).detach())

    def _part(self, stored: Any, offsets: list[int], sizes: list[int]) -> Tensor:
        if not isinstance(stored, st.ShardedTensor):
            return stored[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))]
        for local in stored.local_shards():
            if (local.metadata.shard_offsets, local.metadata.shard_sizes) == (offsets, sizes):
                return local.tensor
        raise UserError(
            f"table {self.name}: the stored shards are of another plan. Load them into this "
            "model's state_dict() with torch.distributed.checkpoint first."
        )

    def state_names(self) -> list[str]:
        return list(self.options.optimizer.states) if self.options.rule else []

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's part: its states and the step."""
        return {"step": torch.tensor(self.route.step)} | {
            name: self.snapshot(name) for name in self.state_names()
        }

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        if stored.keys() != {"step", *self.state_names()}:
            raise UserError(
                f"table {self.name}: its optimizer has the states {self.state_names()}, "
                f"but the stored one {sorted(stored.keys() - {'step'})}."
            )
        for name in self.state_names():
            self.restore(name, stored[name])
        for shard in self.shards:
            shard.start_at(int(stored["step"]))
        if self.route.lookup is None:
            self.route.step = int(stored["step"])


def _device_of(planned: st.ShardMetadata) -> torch.device:
    """The planner gives each of a node's ranks a GPU of its own, even where they share them."""
    device = planned.placement.device()  # type: ignore[union-attr]
    if device.type == "cuda" and distributed.ranks_per_gpu() > 1:
        return torch.device("cuda", device.index % torch.cuda.device_count())
    return device


class TableOptimizer(FusedOptimizer):
    """One parameter group for each table, whose `lr` the next backward pass reads."""

    def __init__(self, tables: Mapping[str, TableState]) -> None:
        # Optimizers key their state by parameter; a table has none, so an empty tensor stands in.
        handles = {key: torch.empty(0) for key in tables}
        for key, table in tables.items():
            table.group["params"] = [handles[key]]
        state = {handles[key]: {"fused": table} for key, table in tables.items()}
        super().__init__(handles, state, [table.group for table in tables.values()])

    def step(self, closure: Any = None) -> None:
        """Nothing is left to do: backward has updated the rows."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Tables keep no gradient."""
