"""Keeps the replicas of `data_parallel` tables equal under any rule.

Each rank sums its own gradients by row; all ranks then apply everyone's, in rank order. Only
touched rows travel, and the rule sees the union of them once.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import comm_ops

from recsys import comm
from recsys.embedding.backends.backend import Backend
from recsys.embedding.bags import Bags


@dataclass(frozen=True)
class ReplicaExchange:
    group: Any

    def __call__(self, backend: Backend, bags: Bags, grad: Tensor) -> tuple[Bags, Tensor]:
        """All ranks must call."""
        rows, grads = self._gather(backend, bags, grad)
        # Each gathered row becomes a bag of one, in its table's first feature.
        size = max(1, *map(len, rows))
        lengths = torch.zeros(
            backend.first_features[-1], size, dtype=torch.int64, device=grad.device
        )
        for feature, table_rows in zip(backend.first_features, rows, strict=False):
            lengths[feature, : len(table_rows)] = 1
        merged = Bags.from_lengths(torch.cat(rows), lengths)
        if not backend.pooled:
            return merged, torch.cat(grads)
        padded = grad.new_zeros(size, backend.width)
        for feature, g in zip(backend.first_features, grads, strict=False):
            padded[: len(g), backend.columns[feature] : backend.columns[feature + 1]] = g
        return merged, padded

    def _gather(
        self, backend: Backend, bags: Bags, grad: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each table, all ranks' touched rows and their gradients."""
        widths = [shard.cols for shard in backend.shards]
        rows, grads = zip(
            *(backend.summed_gradients(i, bags, grad) for i in range(len(widths))), strict=True
        )
        header = rows[0].new_tensor([len(r) for r in rows])
        all_rows = comm.gather_uneven(torch.cat([header, *rows]), self.group)
        all_grads = comm.gather_uneven(torch.cat([g.flatten() for g in grads]), self.group)
        # TorchRec's exchanges average over ranks, and replicas must agree with them.
        divisor = len(all_rows) if comm_ops.get_gradient_division() else 1
        rows_by_rank, grads_by_rank = [], []
        for ids, values in zip(all_rows, all_grads, strict=True):
            counts = ids[: len(widths)].tolist()
            rows_by_rank.append(ids[len(widths) :].split(counts))
            grads_by_rank.append(values.split([n * w for n, w in zip(counts, widths, strict=True)]))
        return (
            [torch.cat(pieces) for pieces in zip(*rows_by_rank, strict=True)],
            [
                torch.cat(pieces).view(-1, width) / divisor
                for width, *pieces in zip(widths, *grads_by_rank, strict=True)
            ],
        )
