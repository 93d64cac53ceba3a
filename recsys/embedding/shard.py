"""A shard's arrays, and reading and writing their rows with tensor operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from recsys import seeding
from recsys.embedding.init.plain import Uniform
from recsys.embedding.init.policy import blocks
from recsys.embedding.spec import ShardSpec
from recsys.embedding.transfer import Staging, upload
from recsys.optim.backlog import SLOW, STAMP, Backlog
from recsys.optim.lazy import STEPS_PER_REWIND, Clocks, Lazy

_VALUES_PER_SWEEP = 1 << 20


@dataclass(frozen=True)
class RowList:
    """Local rows as int64. One that repeats must be given equal values."""

    on_device: Tensor
    on_host: Tensor | None = None
    """The same rows, which saves a wait where a GPU's shard has arrays on the host."""

    def __len__(self) -> int:
        return len(self.on_device)

    def beside(self, array: Tensor) -> Tensor:
        if array.is_cpu and self.on_host is not None:
            return self.on_host
        return self.on_device.to(array.device)


LocalRows = RowList | slice


class RowCache(Protocol):
    """Reaches single rows of the weights, whether a backend's cache holds them or not."""

    def take(self, rows: Tensor) -> Tensor: ...

    def put(self, rows: Tensor, values: Tensor) -> None: ...


class Shard:
    """One rank's part of an embedding table: its weights and its optimizer state."""

    def __init__(
        self, spec: ShardSpec, arrays: Mapping[str, Tensor], device: torch.device, seed: int
    ) -> None:
        self.spec = spec
        self.arrays = dict(arrays)
        self.device = device
        self.seed = seed
        self.table = spec.region.table
        self.rows, self.cols = spec.shape
        self.row_start, self.col_start = spec.region.rows.start, spec.region.cols.start
        self.rule = spec.options.rule
        self.timeline = self.rule.new_timeline() if self.rule else None
        self.step = 0
        """Completed training steps."""
        self.hyper: dict[str, float] = {"lr": spec.options.optimizer.lr}
        """Serves as the table's parameter group, so that a scheduler's change is never late."""
        self.cache: RowCache | None = None
        self.staged = {
            name for name, array in arrays.items() if array.is_cpu and device.type == "cuda"
        }
        """The arrays that are on the host while the arithmetic is on a GPU."""
        self._staging = Staging(device)
        declared = {name: array.declared for name, array in spec.arrays().items()}
        self.begin_as_weights = {
            "weight",
            *(n for n in declared if declared[n].starts_from_weights),
        }
        self._matrices: tuple[Backlog, Tensor] | None = None
        self.written: Tensor | None = None
        """A flag for each row, set by a write since `take_written`. None if any may have been."""
        self.flush: Callable[[], None] = self._staging.flush
        """Call before using `arrays` directly: newer rows may be in a cache, or on their way."""
        self.invalidate: Callable[[], None] = lambda: None
        """Call after writing into `arrays` directly."""

    def initialise(self, rows: slice = slice(None)) -> None:
        """Make the initial weights of these local rows."""
        self.written = None
        region = replace(self.spec.region, rows=self.spec.region.rows[rows])
        (self.spec.options.init or Uniform()).fill(self.arrays["weight"][rows], region, self.seed)
        self._start_from_weights(rows)
        self.invalidate()

    def start_over(self) -> None:
        """Between steps, go back to the initial weights, with no optimizer state."""
        self.flush()
        for array in self.arrays.values():
            array.zero_()
        self.initialise()
        self.start_at(self.step)

    def first_weights(self, keys: np.ndarray) -> Tensor:
        return (self.spec.options.init or Uniform()).of_keys(keys, self.spec.region, self.seed)

    def fresh(self, name: str) -> float:
        """What a state or a stamp holds for a row that is new, between steps."""
        if name == STAMP and (backlog := self.backlog()):
            return backlog.stamp
        return self.lazy.now.of(name) if self.lazy else 0

    def restart(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Between steps, give these rows of the table to new ids, with fresh weights and state."""
        if self.rows < self.spec.region.table_shape[0]:
            mine = (rows >= self.row_start) & (rows < self.row_start + self.rows)
            rows, keys = rows[mine] - self.row_start, keys[mine]
        if not len(rows):
            return
        queued = self.staged if self._staging.is_busy else ()  # A flush would wait for the GPU.
        if self.staged and not queued:
            self.flush()
        on_host = torch.from_numpy(rows)
        first = self.first_weights(keys).to(self.arrays["weight"].dtype)
        for name, array in self.arrays.items():
            device = torch.device("cpu") if name in self.staged else self.device
            places, fill = upload(on_host, device), self.fresh(name)
            if name in queued:
                values = array.new_full((len(rows), *array.shape[1:]), fill)
                values = values.copy_(first) if name in self.begin_as_weights else values
                self._staging.put(array, places.clone(), values)
            elif name not in self.begin_as_weights:
                array.index_fill_(0, places, fill)
            elif name == "weight" and self.cache is not None:
                self.cache.put(places, upload(first.float(), device))
            else:
                array.index_copy_(0, places, upload(first.to(array.dtype), device))

    def note_restarted(self, rows: np.ndarray) -> None:
        """Flag these rows of the table, in a shard that keeps track."""
        assert self.written is not None
        mine = rows[(rows >= self.row_start) & (rows < self.row_start + self.rows)]
        local = torch.from_numpy(mine - self.row_start).long()
        self.written.index_fill_(0, upload(local, self.device), True)

    def take_written(self) -> Tensor | None:
        """The rows that may read otherwise than at the last call, on the host; None for any.

        From the first call on, each step notes the rows that it updates.
        """
        if self.timeline or (self.lazy and self.lazy.changes_reads(training=False)):
            return None  # Idle rows move too.
        if self.written is None:
            self.written = torch.zeros(self.rows, dtype=torch.bool, device=self.device)
            return None
        rows = self.written.nonzero()[:, 0]
        self.written.index_fill_(0, rows, False)
        return rows.cpu()

    def close(self) -> None:
        self.cache = self.written = None
        self.flush = self.invalidate = lambda: None
        self._staging.discard()
        self.arrays.clear()

    def snapshot(self, name: str) -> Tensor:
        """A whole array as evaluation sees it: itself, or a copy where rows may lag."""
        self.flush()
        self.invalidate()  # The caller may load into the array, which cached rows must not undo.
        array, self.written = self.arrays[name], None
        if self.lazy is None and (self.timeline is None or name not in ("weight", SLOW)):
            return array
        copy = torch.empty_like(array)
        for start, stop in blocks(self.rows, self.cols, _VALUES_PER_SWEEP):
            copy[start:stop] = self.read(start, stop, name).view(-1, *array.shape[1:])
        return copy

    def restore(self, name: str, values: Tensor) -> None:
        """Overwrite one array with a `snapshot`."""
        self.flush()
        if (backlog := self.backlog()) is not None:
            self.sweep(backlog)
        self._settle()
        self.arrays[name].copy_(values)
        self.written = None
        if name == "weight" and self.step == 0:
            self._start_from_weights()
        self.invalidate()

    def _settle(self) -> None:
        """Store what idle steps have done to every row."""
        if (lazy := self.lazy) is None or not lazy.now.age:
            return
        for start, stop in blocks(self.rows, self.cols, _VALUES_PER_SWEEP):
            names = "weight", *lazy.rule.states
            values = {name: self.read(start, stop, name) for name in names}
            self.scatter(slice(start, stop), values, None, "catch up")
        self.start_at(self.step)

    def _start_from_weights(self, rows: slice = slice(None)) -> None:
        weights = self.arrays["weight"][rows]
        for name in self.begin_as_weights - {"weight"}:
            for start, stop in blocks(len(weights), self.cols, _VALUES_PER_SWEEP):
                self.arrays[name][rows][start:stop] = weights[start:stop]

    @property
    def stamps(self) -> Tensor:
        """Of a shard that has a timeline."""
        return self.arrays[STAMP]

    @property
    def lazy(self) -> Lazy | None:
        return self.rule if isinstance(self.rule, Lazy) else None

    @property
    def reads_from_host(self) -> bool:
        """Whether looking rows up needs a staged array."""
        if self.lazy and self.lazy.changes_reads(training=False):
            return bool(self.staged)
        return not self.staged.isdisjoint(("weight", SLOW, STAMP) if self.timeline else ("weight",))

    def matrices(self, backlog: Backlog) -> Tensor:
        """The backlog's matrices on the device, which they reach once for each event."""
        if self._matrices is None or self._matrices[0] is not backlog:
            self._matrices = backlog, upload(torch.from_numpy(backlog.matrices), self.device)
        return self._matrices[1]

    def backlog(self, training: bool = False) -> Backlog | None:
        """As the step under way sees it, or as evaluation does."""
        if self.timeline is None:
            return None
        return self.timeline.during(self.step + 1) if training else self.timeline.after(self.step)

    def read(self, start: int, stop: int, name: str = "weight") -> Tensor:
        """A float32 copy of local rows, as evaluation sees them. It never changes the shard."""
        rows: LocalRows = slice(start, stop)
        if self.cache is None:
            self.flush()
        else:  # Tables are read a block at a time, and each flush would write the whole cache.
            rows = RowList(torch.arange(start, stop, device=self.device), torch.arange(start, stop))
        return self.present(rows, name)

    def present(self, rows: LocalRows, name: str = "weight", training: bool = False) -> Tensor:
        """A float32 copy of rows as the step under way sees them, or as evaluation does."""
        backlog, lazy = self.backlog(training), self.lazy
        if lazy is None or (name == "weight" and not lazy.changes_reads(training)):
            return self.gather(rows, [name], backlog)[name]
        reader = lazy.reader(self.cols, training)
        return reader.result(name, self.gather(rows, reader.inputs(name), backlog), self.cols)

    def gather(
        self, rows: LocalRows, names: list[str], backlog: Backlog | None
    ) -> dict[str, Tensor]:
        """Float32 copies on the device that have seen `backlog`, [rows, width] or [rows, 1]."""
        if backlog is None or {"weight", SLOW}.isdisjoint(names):
            return {name: self._take(name, rows) for name in names}
        w, ema = self._take("weight", rows), self._take(SLOW, rows)
        stamps = self._take(STAMP, rows)[:, 0].long()
        a, b, c, d = self.matrices(backlog)[stamps].split(1, dim=1)
        pairs = {"weight": (a, b), SLOW: (c, d)}
        return {
            name: pairs[name][0] * w + pairs[name][1] * ema
            if name in pairs
            else self._take(name, rows)
            for name in names
        }

    def scatter(
        self,
        rows: LocalRows,
        values: Mapping[str, Tensor],
        backlog: Backlog | None,
        purpose: str = "update",
    ) -> None:
        """Store what `gather` returned; with a backlog, that must include `weight` and `ema`."""
        for name, value in values.items():
            array = self.arrays[name]
            if array.dtype == torch.bfloat16:
                positions = self._positions(rows, per_row=array.dim() == 1)
                value = round_to_bf16(value, self.rounding_key(name, purpose), positions)
            self._put(name, rows, value.reshape(-1, *array.shape[1:]))
        if backlog is None:
            return
        if isinstance(rows, slice):
            self.stamps[rows].fill_(backlog.stamp)
        else:
            self.stamps.index_fill_(0, rows.beside(self.stamps), backlog.stamp)

    def catch_up(self, rows: LocalRows, backlog: Backlog) -> None:
        self.scatter(rows, self.gather(rows, ["weight", SLOW], backlog), backlog, "catch up")

    def sweep(self, backlog: Backlog) -> None:
        """Catch every row up."""
        self.flush()
        for start, stop in blocks(self.rows, self.cols, _VALUES_PER_SWEEP):
            self.catch_up(slice(start, stop), backlog)
        self.invalidate()

    def finish_step(self) -> None:
        backlog = self.backlog(training=True)
        if backlog is not None and backlog.full:
            self.sweep(backlog)
            self.stamps.zero_()
        self.step += 1
        if lazy := self.lazy:
            now = lazy.now.after(float(self.hyper["lr"]))
            if now.steps == STEPS_PER_REWIND:
                self.flush()
                for name in lazy.clocks:
                    self.arrays[name] -= now.of(name)
                now = Clocks(age=now.age)
            self.rule = lazy.at(now)

    def start_at(self, step: int) -> None:
        """Set the step, and declare the stored values of all rows up to date."""
        self.step = step
        if (backlog := self.backlog()) is not None:
            self.stamps.fill_(backlog.stamp)
        if lazy := self.lazy:
            self.flush()
            self.rule = lazy.at(Clocks())
            for name in lazy.states.keys() - lazy.rule.states.keys():
                self.arrays[name].zero_()

    def rounding_key(self, name: str, purpose: str = "update") -> int:
        return seeding.derive_key(self.seed, purpose, self.table, name, self.step + 1)

    def placing(self, per_row: bool) -> tuple[int, int]:
        """`(first, across)`: a value's rounding is keyed by `first + row * across + column`."""
        across, col_start = (1, 0) if per_row else (self.spec.region.table_shape[1], self.col_start)
        return self.row_start * across + col_start, across

    def _take(self, name: str, rows: LocalRows) -> Tensor:
        array = self.arrays[name]
        if isinstance(rows, slice):
            taken = array[rows].to(self.device, torch.float32, copy=True)
        elif name in self.staged:
            taken = self._staging.take(array, rows.beside(array)).float()
        elif name == "weight" and self.cache is not None:
            taken = self.cache.take(rows.on_device)
        else:
            taken = array.index_select(0, rows.on_device).float()
        return taken if taken.dim() == 2 else taken[:, None]

    def _put(self, name: str, rows: LocalRows, values: Tensor) -> None:
        array = self.arrays[name]
        if isinstance(rows, slice):
            array[rows] = values
        elif name in self.staged:
            self._staging.put(array, rows.beside(array), values)
        elif name == "weight" and self.cache is not None:
            self.cache.put(rows.on_device, values)
        else:
            array[rows.on_device] = values

    def _positions(self, rows: LocalRows, per_row: bool) -> Tensor:
        if isinstance(rows, slice):
            rows = RowList(torch.arange(rows.start, rows.stop, device=self.device))
        first, across = self.placing(per_row)
        cols = torch.arange(1 if per_row else self.cols, device=self.device)
        return first + rows.on_device[:, None] * across + cols


def round_to_bf16(values: Tensor, key: int, positions: Tensor) -> Tensor:
    """Round float32 up or down at random, so that the result is right on average."""
    noise = (seeding.random_bits(key, positions) & 0xFFFF).int()
    rounded = ((values.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()
