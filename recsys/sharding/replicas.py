"""Keeps the replicas of `data_parallel` tables equal under any rule.

Each rank sums its own gradients by row; all ranks then apply everyone's, in rank order. Only
touched rows travel, and the rule sees the union of them once. Their counts go from host to
host, so that none waits for its GPU.
"""

from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torchrec.distributed import comm_ops

from recsys import distributed
from recsys.embedding.backends.backend import Backend
from recsys.embedding.bags import Bags
from recsys.embedding.transfer import upload


@dataclass(frozen=True)
class ReplicaExchange:
    """Gathers all ranks' row gradients, so that each replica takes the same update."""

    group: Any

    def __call__(self, backend: Backend, bags: Bags, grad: Tensor) -> tuple[Bags, Tensor]:
        """Each gathered row becomes a bag of one, in its table's first feature. All must call."""
        widths = [shard.cols for shard in backend.shards]
        cuts = accumulate((len(list(run)) for _, run in groupby(widths)), initial=0)
        runs = [range(*span) for span in pairwise(cuts)]
        counts, rows, grads = self._gather(backend, bags, grad, runs)
        features, by_table = np.array(backend.first_features[:-1]), counts.sum(0)
        lengths = np.zeros(backend.first_features[-1], np.int64)
        lengths[features] = by_table
        starts, size = np.append(0, lengths.cumsum()), max(1, int(by_table.max()))
        # What each rank sent for each table, in the order of `rows`: how many rows, the first
        # one's bag, where the table's ids start, and its feature among those of its run.
        facts = counts, counts.cumsum(0) - counts, starts[features], features
        grid = np.stack(np.broadcast_arrays(*facts))
        for run in runs:
            grid[3, :, run] -= features[run.start]
        sent = np.hstack([grid[:, :, run].reshape(4, -1) for run in runs])
        sent[1] -= sent[0].cumsum() - sent[0]
        repeats, *_ = on_device = upload(torch.from_numpy(sent), grad.device)
        bag, start, feature = on_device[1:].repeat_interleave(repeats, 1, output_size=len(rows))
        bag = bag + torch.arange(len(rows), device=grad.device)
        places, bounds = start + bag, upload(torch.from_numpy(starts), grad.device)[:, None]
        offsets = (bounds[:-1] + torch.arange(1, size + 1, device=grad.device)).minimum(bounds[1:])
        ids = torch.empty_like(rows).index_put_((places,), rows)
        merged = Bags(ids, pad(offsets.flatten(), (1, 0)), starts.tolist(), checked=True)
        if not backend.pooled:
            return merged, torch.empty_like(grads[0]).index_put_((places,), grads[0])
        padded, sizes = grad.new_zeros(size, backend.width), [len(it) for it in grads]
        for run, values, *at in zip(
            runs, grads, bag.split(sizes), feature.split(sizes), strict=True
        ):
            first, stop = (
                backend.columns[backend.first_features[it]] for it in (run.start, run.stop)
            )
            padded[:, first:stop].unflatten(1, (-1, widths[run.start])).index_put_(
                tuple(at), values
            )
        return merged, padded

    def agree(self, passed: bool, device: torch.device) -> bool:
        """Replicas need the same backends, since each has exchanges of its own. All must call."""
        return all(each for (each,) in self._gather_counts([int(passed)], device))

    def _gather(
        self, backend: Backend, bags: Bags, grad: Tensor, runs: list[range]
    ) -> tuple[np.ndarray, Tensor, list[Tensor]]:
        """[ranks, tables] counts of touched rows, the rows, and for each run their gradients.

        A run holds tables of one width. Rows go by run, then by rank, and then by table.
        """
        touched = backend.touched(bags)
        grads = [backend.summed_gradients(run, bags, grad).flatten() for run in runs]
        counts = np.array(self._gather_counts(touched.counts(), grad.device))
        by_run = np.add.reduceat(counts, [run.start for run in runs], axis=1)
        widths = [backend.shards[run.start].cols for run in runs]
        rows = self._gather_runs(touched.rows(), by_run)
        whole = self._gather_runs(torch.cat(grads), by_run * widths)
        if comm_ops.get_gradient_division():  # As in TorchRec's own exchanges.
            whole /= len(counts)
        parts = whole.split((by_run.sum(0) * widths).tolist())
        return counts, rows, [it.view(-1, width) for it, width in zip(parts, widths, strict=True)]

    def _gather_counts(self, mine: list[int], device: torch.device) -> list[list[int]]:
        group, ranks = self.group, dist.get_world_size(self.group)
        # Only the whole world has a twin group on the hosts.
        if device.type == "cuda" and ranks == distributed.world_size():
            group, device = distributed.gloo_group(), torch.device("cpu")
        counts = torch.empty(ranks, len(mine), dtype=torch.int64, device=device)
        dist.all_gather(list(counts), counts.new_tensor(mine), group=group)
        return counts.tolist()

    def _gather_runs(self, mine: Tensor, sizes: np.ndarray) -> Tensor:
        """All ranks' values, by run and then by rank, given [ranks, runs] `sizes`."""
        by_rank = distributed.gather_uneven(mine, self.group, sizes.sum(1).tolist())
        parts = [its.split(n) for its, n in zip(by_rank, sizes.tolist(), strict=True)]
        return torch.cat([part for run in zip(*parts, strict=True) for part in run])
