"""Keeps the replicas of `data_parallel` tables equal under any rule.

Each rank sums its own gradients by row; all ranks then apply everyone's, in rank order. Only
touched rows travel, and the rule sees the union of them once. Their counts go from host to
host, so that none waits for its GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed import comm_ops

from recsys import distributed
from recsys.embedding.backends.backend import Backend
from recsys.embedding.bags import Bags


@dataclass(frozen=True)
class ReplicaExchange:
    """Gathers all ranks' row gradients, so that each replica takes the same update."""

    group: Any

    def __call__(self, backend: Backend, bags: Bags, grad: Tensor) -> tuple[Bags, Tensor]:
        """All ranks must call."""
        rows, grads = self._gather(backend, bags, grad)
        # Each gathered row becomes a bag of one, in its table's first feature.
        size = max(1, *map(len, rows))
        lengths = torch.zeros(
            backend.first_features[-1], size, dtype=torch.int64, device=grad.device
        )
        counts = [0] * len(lengths)
        for feature, table_rows in zip(backend.first_features, rows, strict=False):
            lengths[feature, : len(table_rows)] = 1
            counts[feature] = len(table_rows)
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        merged = Bags(torch.cat(rows), offsets, [0, *accumulate(counts)])
        if not backend.pooled:
            return merged, torch.cat(grads)
        padded = grad.new_zeros(size, backend.width)
        for feature, g in zip(backend.first_features, grads, strict=False):
            padded[: len(g), backend.columns[feature] : backend.columns[feature + 1]] = g
        return merged, padded

    def agree(self, passed: bool, device: torch.device) -> bool:
        """Replicas need the same backends, since each has exchanges of its own. All must call."""
        return all(each for (each,) in self._gather_counts([int(passed)], device))

    def _gather(
        self, backend: Backend, bags: Bags, grad: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each table, all ranks' touched rows and their gradients."""
        widths = [shard.cols for shard in backend.shards]
        rows, grads = zip(
            *(backend.summed_gradients(i, bags, grad) for i in range(len(widths))), strict=True
        )
        counts = self._gather_counts([len(r) for r in rows], grad.device)
        sizes = [[n * w for n, w in zip(each, widths, strict=True)] for each in counts]
        rows_by_rank = self._gather_parts(rows, counts)
        grads_by_rank = self._gather_parts([g.flatten() for g in grads], sizes)
        # TorchRec's exchanges average over ranks, and replicas must agree with them.
        divisor = len(counts) if comm_ops.get_gradient_division() else 1
        return (
            [torch.cat(pieces) for pieces in zip(*rows_by_rank, strict=True)],
            [
                torch.cat(pieces).view(-1, width) / divisor
                for width, *pieces in zip(widths, *grads_by_rank, strict=True)
            ],
        )

    def _gather_counts(self, mine: list[int], device: torch.device) -> list[list[int]]:
        group, ranks = self.group, dist.get_world_size(self.group)
        # Only the whole world has a twin group on the hosts.
        if device.type == "cuda" and ranks == distributed.world_size():
            group, device = distributed.gloo_group(), torch.device("cpu")
        counts = torch.empty(ranks, len(mine), dtype=torch.int64, device=device)
        dist.all_gather(list(counts), counts.new_tensor(mine), group=group)
        return counts.tolist()

    def _gather_parts(self, parts: Sequence[Tensor], sizes: list[list[int]]) -> list[Any]:
        """Each rank's `parts`, whose lengths are `sizes[rank]`."""
        whole = distributed.gather_uneven(
            torch.cat(list(parts)), self.group, [sum(n) for n in sizes]
        )
        return [each.split(n) for each, n in zip(whole, sizes, strict=True)]
