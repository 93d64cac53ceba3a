"""Describes each call to the kernels and starts them, with no wait for the GPU."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.embedding.allocation import allocate
from recsys.embedding.backends.backend import Site
from recsys.embedding.backends.traced import Constants, TracedBackend, array_names
from recsys.embedding.backends.triton import backward, forward, launching, records, summing
from recsys.embedding.backends.triton.launching import launch
from recsys.embedding.backends.triton.pinning import PinnedArrays
from recsys.embedding.backends.triton.sorting import Span, sort_uses
from recsys.embedding.bags import Bags
from recsys.embedding.spec import ShardSpec
from recsys.embedding.transfer import Readback, upload
from recsys.errors import UserError
from recsys.kernels.rules.for_triton import tile_function

_MOST_IDS = 2**31 - 2**16
"""Places are int32, up to the end of the last tile."""


class TritonBackend(TracedBackend):
    """Its shards have one width, one program and the same types."""

    def __init__(
        self, specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
    ) -> None:
        launching.require_runnable(site.device)
        self._pinned = PinnedArrays(site.device)
        super().__init__(specs, feature_counts, pooled, site)
        self._form = records.form_of(specs[0])
        self._of_weights, self._of_gradients = self._form.of_weights(), self._form.of_gradients()
        self._names = array_names(specs[0])
        self._owners = upload(torch.tensor(self.shard_of_feature, dtype=torch.int32), self.device)
        self._total_rows = sum(shard.rows for shard in self.shards)
        self._records = self._lasting_fields()
        self.number_rows_from(0)
        self.can_halt = True
        self.sorts_ahead = self.programs[0] is not None and not self.idle.any
        self._fault: tuple[Bags, Readback] | None = None
        for shard in self.shards:
            shard.flush = functools.partial(_in_turn, self._pinned.settle, shard.flush)

    def _allocate(self, specs: Sequence[ShardSpec], site: Site) -> list[dict[str, Tensor]]:
        return [
            {
                name: self._pinned.allocate(array)
                if array.place == "host" and array.bytes
                else allocate(array, site.device, site.folder(spec))
                for name, array in spec.arrays().items()
            }
            for spec in specs
        ]

    def _lasting_fields(self) -> np.ndarray:
        table = np.zeros((len(self.shards), self._form.pitch), np.int64)
        table[:, records.ROWS] = [shard.rows for shard in self.shards]
        for shard, record in zip(self.shards, table, strict=True):
            if shard.timeline:
                record[records.STAMPS] = self._pinned.address_of(shard.stamps)
            for k, name in enumerate(self._names):
                array, fields = shard.arrays[name], _array_fields(record, k)
                first, across = shard.placing(array.dim() == 1)
                fields[records.ADDRESS] = self._pinned.address_of(array)
                fields[records.FIRST], fields[records.ACROSS] = first, across
        return table

    def number_rows_from(self, first: int) -> None:
        *bases, _ = accumulate([shard.rows for shard in self.shards], initial=first)
        self._records[:, records.BASE] = bases
        shards = self._records[self.shard_of_feature][:, [records.BASE.value, records.ROWS.value]]
        self._span = Span(shards, self._total_rows, self._form.width)

    def sort(self, bags: Bags, backends: Sequence[Any]) -> list[Any]:
        _require_size(bags)
        return sort_uses(bags, self._weights(bags), [it._span for it in backends], self.pooled)

    def prepare(self, bags: Bags, training: bool) -> bool:
        return False

    def check(self, bags: Bags) -> None:
        if bags.checked:
            return
        if self._fault is None or self._fault[0] is not bags:
            super().check(bags)
        elif self._fault[1].result():
            self.refuse(bags)

    def forward(self, bags: Bags, training: bool) -> Tensor:
        described, program = self._describe(bags, training), self.readers[training][0]
        form, reader = (self._form, tile_function(program)) if program else (self._of_weights, None)
        for index, numbers in self.reading_constants(training).items():
            described[index, form.constants :].view(np.float32)[: len(numbers)] = numbers
        table, ids, size = self._upload(described), bags.ids.long().contiguous(), bags.batch_size
        shape = size if self.pooled else len(ids), self.width
        out = torch.empty(shape, dtype=torch.float32, device=self.device)
        if self.pooled:
            count, offsets = len(bags.offsets) - 1, bags.offsets.long().contiguous()
            inputs = table, self._owners, ids, offsets, self._weights(bags), out, count, size
            launch(forward.pool, count, form.width, *inputs, form, reader, launching.TOGETHER)
        else:
            arguments = table, len(table), ids, out, len(ids), form, reader
            launch(forward.gather, len(ids), form.width, *arguments)
        self._pinned.note_use()
        fault = table[0, records.FAULT.value]
        if fault.is_cuda and bags.checked:
            return out
        if fault.is_cuda:
            self._fault = bags, Readback(fault)
            if not training:
                self.check(bags)
        elif fault:
            self.refuse(bags)
        return out

    def update_with_kernels(self, bags: Bags, grad: Tensor, constants: Constants) -> None:
        count, form = len(bags.ids), self._form
        if not count:
            return
        table = self._describe(bags, training=True)
        for index, numbers in constants.items():
            shard, record = self.shards[index], table[index]
            record[records.CHANGES] = shard.rows > 0
            record[form.constants :].view(np.float32)[: len(numbers)] = numbers
            for k, name in enumerate(self._names):
                if form.bf16 >> k & 1:
                    _array_fields(record, k)[records.KEY] = shard.rounding_key(name)
        on_device = self._upload(table)
        if not grad.is_contiguous() or grad.data_ptr() % 16:
            grad = grad.clone(memory_format=torch.contiguous_format)
        keys, runs, sources, weights = bags.uses or self.sort(bags, [self])[0]
        sums = self._sum_chunks(keys, grad, sources, weights)
        launch(
            backward.update,
            min(count, self._total_rows),
            form.width,
            *(on_device, len(table), keys, runs, grad, sources, weights, sums, count, self.halted),
            rule=tile_function(self.programs[0]),
            form=form,
            together=launching.TOGETHER,
        )
        self._pinned.note_use()

    def _sum_chunks(
        self, keys: Tensor, grad: Tensor, sources: Tensor, weights: Tensor | None
    ) -> Tensor:
        count, form = len(keys), self._of_gradients
        sizes = [summing.FAN.value ** (level + 1) for level in range(summing.LEVELS.value)]
        firsts = [0, 0, *accumulate(count // size for size in sizes)]
        sums = grad.new_empty(firsts[-1] + 1, form.width)
        for level, size in enumerate(sizes):
            arguments = keys, grad, sources, weights, sums, count, size, *firsts[level : level + 2]
            launch(
                summing.sum_chunks, count // size, form.width, *arguments, form, of_uses=not level
            )
        return sums

    def _describe(self, bags: Bags, training: bool) -> np.ndarray:
        _require_size(bags)
        table = self._records.copy()
        bounds = np.array(bags.starts)[self.first_features].clip(0, len(bags.ids))
        table[:, records.FIRST_ID], table[:, records.STOP_ID] = bounds[:-1], bounds[1:]
        for shard, record in zip(self.shards, table, strict=True):
            if (backlog := shard.backlog(training)) is not None:
                record[records.MATRICES] = shard.matrices(backlog).data_ptr()
                record[records.STAMP] = backlog.stamp
        return table

    def _upload(self, table: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(table), self.device)

    def _weights(self, bags: Bags) -> Tensor | None:
        if not self.pooled or bags.weights is None:
            return None
        if len(bags.weights) != len(bags.ids):
            raise UserError(f"There are {len(bags.weights)} weights for {len(bags.ids)} ids.")
        return bags.weights.float().contiguous()


def _require_size(bags: Bags) -> None:
    if max(len(bags.ids), len(bags.offsets)) > _MOST_IDS:
        raise UserError("The batch is too large for backend=triton. Lower trainer.batch_size.")


def _array_fields(record: np.ndarray, k: int) -> np.ndarray:
    return record[records.ARRAYS.value + records.PER_ARRAY.value * k :]


def _in_turn(*steps: Callable[[], None]) -> None:
    for step in steps:
        step()
