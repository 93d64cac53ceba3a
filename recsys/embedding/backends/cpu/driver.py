"""Describes each call to the kernels and splits it into tasks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from recsys.embedding.backends.backend import Site
from recsys.embedding.backends.cpu import backward, forward
from recsys.embedding.backends.cpu.buffers import Buffers
from recsys.embedding.backends.cpu.job import ARRAY, JOB, SHARD
from recsys.embedding.backends.traced import Constants, TracedBackend, array_names, slow_weights
from recsys.embedding.bags import Bags
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError
from recsys.kernels import simd
from recsys.kernels.rules.for_numba import row_kernel
from recsys.kernels.threads import ADDRESS_ONLY, run_on_threads

_IDS_PER_THREAD = 1024
"""Below this, waking a thread costs more than it saves."""
_STREAM_ABOVE = 8 << 20
"""An output of more bytes would only push the tables out of the cache."""

Portion = tuple[int, int, int]


class CpuBackend(TracedBackend):
    def __init__(
        self, specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
    ) -> None:
        super().__init__(specs, feature_counts, pooled, site)
        self._outputs = Buffers()
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self._features = np.array([self.shard_of_feature, self.columns[:-1]], np.int64)
        self._records = np.zeros(len(specs), SHARD)
        most = max(len(array_names(spec)) for spec in specs)
        self._arrays = np.zeros((len(specs), most), ARRAY)
        self._addresses = np.zeros((len(specs), most), np.int64)
        slots = max((len(program.nodes) for program in self.programs if program), default=0)
        self._numbers = np.zeros((len(specs), slots), np.float32)
        self._rounded: list[tuple[int, int, str]] = []
        self._whole_lines = all(shard.cols % 16 == 0 for shard in self.shards)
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
        if shard.timeline:
            record["stamps"] = shard.stamps.data_ptr()

    def check(self, bags: Bags) -> None:
        """The forward kernel has refused any bad id."""

    def forward(self, bags: Bags, training: bool) -> Tensor:
        size, threads = bags.batch_size, self._threads(bags)
        out = self._outputs.empty(size if self.pooled else len(bags.ids), self.width)
        share = (len(bags.ids) + len(bags.offsets)) / (4 * threads)
        tasks = []
        for f in range(len(self.shard_of_feature)):
            parts = 1 + int((bags.starts[f + 1] - bags.starts[f] + size) / share)
            tasks += [(f, size * p // parts, size * (p + 1) // parts) for p in range(parts)]
        streams = self._whole_lines and out.nbytes > _STREAM_ABOVE
        self._run(forward.look_up, tasks, bags, out, training, streams=streams)
        return out

    def update_with_kernels(self, bags: Bags, grad: Tensor, constants: Constants) -> None:
        if grad.stride(1) != 1:
            grad = grad.contiguous()
        if len(grad) * grad.stride(0) >= 2**32 or len(bags.ids) >= 2**31:
            raise UserError("The batch is too large for backend=cpu. Lower trainer.batch_size.")
        threads = self._threads(bags)
        bounds = [bags.starts[f] for f in self.first_features]
        self._prepare_rules(constants)
        counts = {i: bounds[i + 1] - bounds[i] for i in constants}
        share = sum(counts.values()) / threads
        tasks = []
        for index in sorted(counts, key=lambda i: -counts[i] * self.shards[i].cols):
            # Each part reads all of the shard's ids, so only a large shard is split.
            parts = 1
            while threads > 1 and counts[index] > 0.55 * share * parts and parts < threads:
                parts *= 2
            tasks += [(index, part, parts) for part in range(parts) if counts[index]]
        capacity = max(counts.values(), default=0)
        rows = 1 + int(self._records["spares"].max()) + self._arrays.shape[1]
        size = backward.scratch_size(capacity, max(shard.cols for shard in self.shards), rows)
        if len(self._scratch) < threads * size:
            self._scratch = torch.empty(threads * size * 5 // 4, dtype=torch.uint8)
        scratch = {"scratch": self._scratch.data_ptr(), "scratch_size": size, "capacity": capacity}
        self._run(backward.update, tasks, bags, grad, True, **scratch)

    def _prepare_rules(self, constants: Constants) -> None:
        rules = self._records["rule"]
        for index, numbers in constants.items():
            self._numbers[index, : len(numbers)] = numbers
            if not rules[index]:
                kernel = row_kernel(self.programs[index])
                rules[index], self._records["spares"][index] = kernel.address, kernel.spares
        for index, k, name in self._rounded:
            self._arrays["key"][index, k] = self.shards[index].rounding_key(name)

    def _threads(self, bags: Bags) -> int:
        return max(1, min(torch.get_num_threads(), len(bags.ids) // _IDS_PER_THREAD))

    def _run(
        self,
        kernel: Callable[[int], None],
        tasks: list[Portion],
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
        listed = np.array(tasks, np.int64)
        ids, offsets = bags.ids.long().contiguous(), bags.offsets.long().contiguous()
        weights = (
            bags.weights.float().contiguous() if self.pooled and bags.weights is not None else None
        )
        fields |= {
            "task_count": len(tasks),
            "tasks": listed.ctypes.data,
            "shards": self._records.ctypes.data,
            "shard_of_feature": self._features[0].ctypes.data,
            "columns": self._features[1].ctypes.data,
            "ids": ids.data_ptr(),
            "id_count": len(ids) if weights is None else min(len(ids), len(weights)),
            "offsets": offsets.data_ptr(),
            "weights": 0 if weights is None else weights.data_ptr(),
            "batch_size": bags.batch_size,
            "pooled": self.pooled,
            "training": training,
            "vectors": vectors.data_ptr(),
            "stride": vectors.stride(0),
        }
        job = np.array([tuple(fields.get(name, 0) for name in JOB.names or ())], JOB)
        threads = min(self._threads(bags), len(tasks))
        run_on_threads(simd.compiled(kernel, ADDRESS_ONLY), job.ctypes.data, threads)
        if job["failed"][0]:
            self.refuse(bags)
