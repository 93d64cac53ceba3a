"""Describes each call to the kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from recsys.embedding.allocation import huge_memory
from recsys.embedding.backends.backend import Site
from recsys.embedding.backends.cpu import backward, catching_up, forward, staging, summing
from recsys.embedding.backends.cpu.buffers import Buffers
from recsys.embedding.backends.cpu.job import ARRAY, JOB, SHARD
from recsys.embedding.backends.cpu.tasks import lookup_tasks, update_tasks
from recsys.embedding.backends.traced import Constants, TracedBackend, array_names, slow_weights
from recsys.embedding.bags import Bags
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError
from recsys.kernels import simd
from recsys.kernels.memory import of_int64s
from recsys.kernels.processor import SUMMED_LANES
from recsys.kernels.rules.for_numba import reads_by_block, row_kernel
from recsys.kernels.threads import ADDRESS_ONLY, run_on_threads

_IDS_PER_THREAD = 1024
"""Below this, waking a thread costs more than it saves."""
_STREAM_ABOVE = 8 << 20
"""An output of more bytes would only push the tables out of the cache."""


def _only(width: int) -> int:
    """A usual width gets kernels of its own, a tenth faster. 0 stands for those of any width."""
    return width if width in (16, 32, 64, 128) else 0


def _shape(width: int) -> tuple[int, int]:
    """`(lanes, only_width)`. Sums run in blocks of `lanes` columns, whose last two may overlap."""
    return min(SUMMED_LANES, 1 << width.bit_length() - 1), _only(width)


class CpuBackend(TracedBackend):
    """Looks up and updates shards with Numba kernels."""

    def __init__(
        self, specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
    ) -> None:
        super().__init__(specs, feature_counts, pooled, site)
        self._outputs = Buffers()
        self._scratch = np.zeros(0, np.uint8)
        self._features = np.array([self.shard_of_feature, self.columns[:-1]], np.int64)
        self._records = np.zeros(len(specs), SHARD)
        most = max(len(array_names(spec)) for spec in specs)
        self._arrays = np.zeros((len(specs), most), ARRAY)
        self._addresses = np.zeros((len(specs), most), np.int64)
        slots = max((len(program.nodes) for program in self.programs if program), default=0)
        self._numbers = np.zeros((len(specs), slots), np.float32)
        readers = [it for its in self.readers.values() for it in its if it]
        most_read = max((len(it.nodes) for it in readers), default=0)
        self._reading = np.zeros((len(specs), most_read), np.float32)
        self._has_kernel = {
            training: all(
                it is None or (reads_by_block(it) and shard.timeline is None)
                for shard, it in zip(self.shards, its, strict=True)
            )
            for training, its in self.readers.items()
        }
        self._most = {"width": max(s.cols for s in self.shards), "arrays": most, "spares": 0}
        self._rounded: list[tuple[int, int, str]] = []
        self._whole_lines = all(shard.cols % 16 == 0 for shard in self.shards)
        self._looked_up: Bags | None = None
        self._chosen: dict[str, tuple[bool, ...]] = {}
        """For `fill` and `add_up`: the kind of call that the functions in the records are for."""
        self._ensembles = [i for i, shard in enumerate(self.shards) if shard.timeline]
        for index in range(len(specs)):
            self._describe(index)

    def _describe(self, index: int) -> None:
        shard, record = self.shards[index], self._records[index]
        names, program = array_names(shard.spec), self.programs[index]
        record["ema"], record["ema_is_zero"] = slow, _ = slow_weights(shard.spec)
        changed = {*(program.written if program else ()), *((0, slow) if slow else ())}
        for k, name in enumerate(names):
            array = shard.arrays[name]
            self._arrays[index, k] = (
                array.data_ptr(),
                shard.cols if array.dim() == 2 else 1,
                array.element_size(),
                0,
                *shard.placing(per_row=array.dim() == 1),
                4 * simd.LANES * -(-shard.cols // simd.LANES) if array.dim() == 2 else 4,
                k in changed,
            )
            self._addresses[index, k] = array.data_ptr()
            if array.dtype == torch.bfloat16:
                self._rounded.append((index, k, name))
        all_float32 = all(shard.arrays[name].dtype == torch.float32 for name in names)
        record["rows"], record["width"] = shard.rows, shard.cols
        record["arrays"], record["array_count"] = self._arrays[index].ctypes.data, len(names)
        record["addresses"] = self._addresses[index].ctypes.data
        record["direct"] = all_float32 and shard.cols % simd.LANES == 0
        record["first_feature"], record["stop_feature"] = self.first_features[index : index + 2]
        record["constants"] = self._numbers[index].ctypes.data
        record["reading"] = self._reading[index].ctypes.data
        record["in_place"] = record["direct"] and slow and not record["ema_is_zero"]
        if shard.timeline:
            record["stamps"] = shard.stamps.data_ptr()

    def check(self, bags: Bags) -> None:
        """The forward kernel has refused any bad id."""

    def forward(self, bags: Bags, training: bool) -> Tensor:
        if not self._has_kernel[training]:
            return self.forward_with_tensors(bags, training)
        for index, numbers in self.reading_constants(training).items():
            self._reading[index, : len(numbers)] = numbers
        size, threads = bags.batch_size, self._threads(bags)
        out = self._outputs.empty(size if self.pooled else len(bags.ids), self.width)
        tasks = lookup_tasks(tuple(bags.starts), size, threads)
        self._choose("fill", self._filler, self._is_weighted(bags), training)
        streams = self._whole_lines and out.nbytes > _STREAM_ABOVE
        self._run(forward.look_up, tasks, bags, out, training, streams=streams)
        self._looked_up = bags if training else None
        return out

    def update_with_kernels(self, bags: Bags, grad: Tensor, constants: Constants) -> None:
        if grad.stride(1) != 1:
            grad = grad.contiguous()
        if len(grad) * grad.stride(0) >= 2**32 or len(bags.ids) >= 2**31:
            raise UserError("The batch is too large for backend=cpu. Lower trainer.batch_size.")
        self._prepare_rules(constants)
        self._choose("add_up", self._summer, self._is_weighted(bags))
        threads, starts, size = self._threads(bags), bags.starts, bags.batch_size * self.pooled
        loads = tuple(
            (index, starts[stop] - starts[first], (stop - first) * size, self.shards[index].cols)
            for index in constants
            for first, stop in [self.first_features[index : index + 2]]
        )
        tasks, gathers = update_tasks(loads, threads), self._records["gathers"]
        gathers[:], gathers[tasks.gathering] = 0, 1
        fields = {"capacity": tasks.most_ids, "gathered_size": tasks.gathered_size}
        room = backward.scratch_size(**fields, **self._most)
        if len(self._scratch) < threads * room:
            self._scratch = np.frombuffer(huge_memory(threads * room * 5 // 4), np.uint8)
        fields |= {"scratch": self._scratch.ctypes.data, "scratch_size": room}
        fields["looked_up"], self._looked_up = bags is self._looked_up, None
        self._run(backward.update, tasks.listed, bags, grad, True, **fields)

    def _choose(self, name: str, function_of: Callable[..., int], *kind: bool) -> None:
        if self._chosen.get(name) != kind:
            self._records[name] = [function_of(i, *kind) for i in range(len(self.shards))]
            self._chosen[name] = kind

    def _is_weighted(self, bags: Bags) -> bool:
        return self.pooled and bags.weights is not None

    def _filler(self, index: int, weighted: bool, training: bool) -> int:
        shard, sizes = self.shards[index], self._arrays["size"][index].tolist()
        slow, stays_zero = slow_weights(shard.spec)
        ema_size = sizes[slow] if slow and not stays_zero else 0
        in_place = training and self._records["in_place"][index]
        events: forward.Events = "in place" if in_place else "in registers" if slow else "none"
        program = self.readers[training][index]
        reader = program and (program, tuple(sizes[: len(program.per_row)]))
        return forward.filler(*_shape(shard.cols), sizes[0], events, ema_size, weighted, reader)

    def _summer(self, index: int, weighted: bool) -> int:
        return summing.summer(*_shape(self.shards[index].cols), weighted)

    def _prepare_rules(self, constants: Constants) -> None:
        rules = self._records["rule"]
        for index, numbers in constants.items():
            self._numbers[index, : len(numbers)] = numbers
            if not rules[index]:
                self._compile_update(index)
        for index, k, name in self._rounded:
            self._arrays["key"][index, k] = self.shards[index].rounding_key(name)

    def _compile_update(self, index: int) -> None:
        record, width = self._records[index], self.shards[index].cols
        kernel = row_kernel(self.programs[index], simd.LANES if width % 16 else 16, _only(width))
        if not record["direct"]:
            record["stage"] = simd.compiled(staging.stage, of_int64s(4)).address
            record["unstage"] = simd.compiled(staging.unstage, of_int64s(4)).address
        if record["stamps"]:
            record["catch_up"] = simd.compiled(catching_up.catch_up, of_int64s(5)).address
        record["rule"], record["spares"] = kernel.address, kernel.spares
        self._most["spares"] = max(self._most["spares"], kernel.spares)

    def _threads(self, bags: Bags) -> int:
        return max(1, min(torch.get_num_threads(), len(bags.ids) // _IDS_PER_THREAD))

    def _run(
        self,
        kernel: Callable[[int], None],
        tasks: np.ndarray,
        bags: Bags,
        vectors: Tensor,
        training: bool,
        **fields: int,
    ) -> None:
        # Local names keep everything that the job points at alive until the kernel returns.
        backlogs = [self.shards[index].backlog(training) for index in self._ensembles]
        for index, backlog in zip(self._ensembles, backlogs, strict=True):
            assert backlog is not None
            self._records["matrices"][index] = backlog.matrices.ctypes.data
            self._records["stamp"][index] = backlog.stamp
        ids, offsets = bags.ids.long().contiguous(), bags.offsets.long().contiguous()
        weights = (
            bags.weights.float().contiguous() if self.pooled and bags.weights is not None else None
        )
        fields |= {
            "task_count": len(tasks),
            "tasks": tasks.ctypes.data,
            "shards": self._records.ctypes.data,
            "shard_of_feature": self._features[0].ctypes.data,
            "columns": self._features[1].ctypes.data,
            "ids": ids.data_ptr(),
            "id_count": len(ids) if weights is None else min(len(ids), len(weights)),
            "offsets": offsets.data_ptr(),
            "weights": 0 if weights is None else weights.data_ptr(),
            "batch_size": bags.batch_size,
            "pooled": self.pooled,
            "vectors": vectors.data_ptr(),
            "stride": vectors.stride(0),
        }
        job = np.array([tuple(fields.get(name, 0) for name in JOB.names or ())], JOB)
        threads = min(self._threads(bags), len(tasks))
        run_on_threads(simd.compiled(kernel, ADDRESS_ONLY), job.ctypes.data, threads)
        if job["failed"][0]:
            self.refuse(bags)
