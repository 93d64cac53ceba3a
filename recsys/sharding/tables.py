"""A view of all the sharded tables in a model, for training loops and checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from recsys import distributed
from recsys.embedding.init.policy import blocks
from recsys.errors import UserError, require_one_of
from recsys.sharding.collection import ShardedCollection


@dataclass(frozen=True)
class Piece:
    """This rank's live part of one of a table's arrays, exactly as it is stored."""

    table: str
    name: str
    """`weight`, or an array that the table's rule stores."""
    tensor: Tensor
    offsets: tuple[int, ...]
    full_shape: tuple[int, ...]
    replicated: bool


class ShardedTables:
    """Reads, writes and steers all the sharded tables of a model, by name."""

    def __init__(self, model: nn.Module) -> None:
        self._model: nn.Module = getattr(model, "module", model)
        self._collections = [m for m in self._model.modules() if isinstance(m, ShardedCollection)]
        self._tables = {t.name: t for c in self._collections for t in c.tables.values()}
        if not self._tables:
            raise UserError("The model has no sharded table. Pass what recsys.shard returned.")
        self._routes = [route for c in self._collections for route in c.routes]
        self._lookups = [route.lookup for route in self._routes if route.lookup]
        shapes = {name: table.arrays["weight"].shape for name, table in self._tables.items()}
        self.shapes = {name: (rows, width) for name, (rows, width) in shapes.items()}
        self.options = {name: table.options for name, table in self._tables.items()}
        self.shards = [shard for table in self._tables.values() for shard in table.shards]

    @property
    def step(self) -> int:
        """Completed training steps."""
        return max(route.step for route in self._routes)

    @step.setter
    def step(self, step: int) -> None:
        for route in self._routes:
            route.step = step

    def is_replicated(self, table: str) -> bool:
        return self._tables[table].route.replicated

    def initialise(self) -> None:
        """Make the initial weights of tables that were left blank. All ranks must call."""

        def fill() -> None:
            for shard in self.shards:
                shard.initialise()

        distributed.together(fill)

    def start_over(self) -> None:
        """Give the tables that train their initial weights and state again. All ranks must call."""

        def refill() -> None:
            for shard in self.shards:
                if not self.options[shard.table].frozen:
                    shard.start_over()

        distributed.together(refill)

    def start_at(self, step: int) -> None:
        """Set `step`, and declare the stored values of all rows up to date."""
        self.step = step
        for shard in self.shards:
            shard.start_at(step)

    def scale_lr(self, factor: float) -> None:
        """From the next backward pass on, use each optimizer's own `lr` times `factor`."""
        for table in self._tables.values():
            table.group["lr"] = table.options.optimizer.lr * factor

    def hyperparameters(self) -> dict[str, dict[str, Any]]:
        """What each table's parameter group holds: its `lr`, and what a scheduler has added."""
        groups = {name: self._tables[name].group for name in sorted(self._tables)}
        return {name: {k: v for k, v in it.items() if k != "params"} for name, it in groups.items()}

    def set_hyperparameters(self, groups: dict[str, dict[str, Any]]) -> None:
        for name, group in groups.items():
            self._tables[name].group.update(group)

    def announce(self, ids: KeyedJaggedTensor) -> None:
        """Before a wait for the GPU, this spares `prefetch` one of its own. All ranks must call."""
        for collection in self._collections:
            collection.announce(ids)

    def prefetch(self, ids: KeyedJaggedTensor) -> None:
        """Start the id exchange for the model's next call with this object. All ranks must call."""
        for collection in self._collections:
            collection.start_exchange(ids)

    def halt_on(self, flag: Tensor) -> bool:
        """Skip updates once this scalar on the device isn't 0, if that needs no wait for it."""
        backends = [backend for lookup in self._lookups for backend in lookup.backends]
        able = all(backend.can_halt for backend in backends)
        for backend in backends if able else ():
            backend.halted = flag
        return able

    def gather(self, table: str, name: str = "weight") -> Tensor:
        """A whole table's weights or one state, as float32 on the CPU. All ranks must call.

        For looking at small tables: every rank gets all of it.
        """
        require_one_of("table", table, self._tables)
        state = self._tables[table]
        require_one_of("name", name, ["weight", *state.state_names()])
        shape = state.arrays[name].shape
        mine = [
            (shard.row_start + start, shard.col_start, shard.read(start, stop, name).cpu())
            for shard in state.shards
            for start, stop in blocks(shard.rows, shard.cols)
        ]
        whole = torch.empty(shape[0], shape[1] if len(shape) == 2 else 1)
        for parts in distributed.gather_objects(mine):
            for row, col, values in parts:
                whole[row : row + len(values), col : col + values.shape[1]] = values
        return whole.view(shape)

    def measure_next_step(self) -> None:
        for lookup in self._lookups:
            lookup.measure_next_step = True

    def statistics(self) -> dict[str, dict[str, float]]:
        """Each table's `touched_rows` and `update_norm` in the step after `measure_next_step`.

        The norm is that of the rule's own change, without the ensemble's. All ranks must call.
        """
        measurements = [
            measurement
            for route in self._routes
            if route.lookup and (distributed.rank() == 0 or not route.replicated)
            for measurement in route.lookup.measurements
        ]
        updates = [m.squared_update for m in measurements]
        mine = [
            (m.shard.table, m.touched_rows if m.shard.col_start == 0 else 0, squared)
            for m, squared in zip(
                measurements, torch.stack(updates).tolist() if updates else [], strict=True
            )
        ]
        rows, squares = dict.fromkeys(self._tables, 0.0), dict.fromkeys(self._tables, 0.0)
        for measured in distributed.gather_objects(mine):
            for table, touched, squared in measured:
                rows[table] += touched
                squares[table] += squared
        return {
            name: {"touched_rows": rows[name], "update_norm": squares[name] ** 0.5} for name in rows
        }

    def layout(self) -> dict[tuple[str, str], tuple[tuple[int, ...], torch.dtype]]:
        """The whole shape and type of each (table, array), wherever it is held."""
        return {
            (table.name, name): (array.shape, array.dtype)
            for table in self._tables.values()
            for name, array in table.arrays.items()
        }

    def pieces(self) -> list[Piece]:
        """To load, write into them, set `step`, and call `loaded`."""
        pieces = []
        for table in self._tables.values():
            for shard in table.shards:
                shard.flush()
                for name, tensor in shard.arrays.items():
                    offsets = (shard.row_start, shard.col_start)[: tensor.dim()]
                    shape = table.arrays[name].shape
                    pieces.append(
                        Piece(table.name, name, tensor, offsets, shape, table.route.replicated)
                    )
        return pieces

    def loaded(self) -> None:
        for shard in self.shards:
            shard.invalidate()
            shard.written = None

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        return dict(self._model.named_parameters())

    def dense_state(self) -> dict[str, Tensor]:
        """The live parameters and persistent buffers, named as in the unsharded model."""
        return dict(_dense_state(self._model, ""))

    def close(self) -> None:
        """Free the shards' memory and files. The model can't be called afterwards."""
        for lookup in self._lookups:
            lookup.close()


def _dense_state(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(module, ShardedCollection):
        own: dict[str, Any] = {}
        module._save_to_state_dict(own, prefix, keep_vars=False)
        yield from own.items()
        for name, child in module.named_children():
            yield from _dense_state(child, f"{prefix}{name}.")
