"""A rank's shards as one differentiable function, with the update fused into its backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.building import build_backends
from recsys.embedding.bags import Bags
from recsys.embedding.shard import Shard
from recsys.embedding.spec import ShardSpec
from recsys.embedding.transfer import wait_for
from recsys.errors import UserError

Exchange = Callable[[Backend, Bags, Tensor], tuple[Bags, Tensor]]
"""Turns this rank's bags and gradient into those to apply; replicas use it to stay equal."""


@dataclass(frozen=True)
class Measurement:
    """How many rows of a shard one step touched, and how far it moved them."""

    shard: Shard
    touched_rows: int
    squared_update: Tensor
    """A scalar on the device, so that all tables can be read in one wait."""


class Lookup:
    """`specs[i]` serves the next `feature_counts[i]` features of the input.

    There must be at least one shard; unpooled, all have the same width.
    """

    def __init__(
        self,
        specs: Sequence[ShardSpec],
        feature_counts: Sequence[int],
        site: Site,
        pooled: bool = True,
        exchange: Exchange | None = None,
    ) -> None:
        self.pooled = pooled
        self.measurements: list[Measurement] = []
        self.measure_next_step = False
        self._exchange = exchange
        self._anchor = torch.zeros(0, device=site.device, requires_grad=True)
        self.backends = build_backends(specs, feature_counts, pooled, site)
        self.shards = [shard for backend in self.backends for shard in backend.shards]
        first = 0
        for backend in self.backends:
            backend.number_rows_from(first)
            first += sum(shard.rows for shard in backend.shards)
        if not site.blank:
            for shard in self.shards:
                shard.initialise()

    def split(self, bags: Bags, training: bool) -> list[Bags]:
        """Each backend's share of `bags`. In training, it comes sorted where that helps."""
        if not self.backends:
            raise UserError("These tables have been closed.")
        bags.check_starts()
        may_sort = training and self._exchange is None and len(bags.ids) > 0
        parts: list[Bags] = []
        cuts = [0]
        for sorts, group in groupby(self.backends, lambda it: may_sort and it.sorts_ahead):
            run = list(group)
            cuts = [*accumulate((it.first_features[-1] for it in run), initial=cuts[-1])]
            own = [bags.features(*span) for span in pairwise(cuts)]
            if sorts:
                uses = run[0].sort(bags.features(cuts[0], cuts[-1]), run)
                own = [replace(part, uses=its) for part, its in zip(own, uses, strict=True)]
            parts += own
        return parts

    def __call__(self, bags: Bags | list[Bags], training: bool = True) -> Tensor:
        """[batch, all features' widths], or unpooled [ids, width]. See `Backend` and `split`."""
        parts = (
            self.split(bags, training and torch.is_grad_enabled())
            if isinstance(bags, Bags)
            else bags
        )
        if training and torch.is_grad_enabled():
            return _FusedUpdate.apply(self._anchor, self, parts)
        with torch.no_grad():
            return self._forward(parts, training=False)

    def close(self) -> None:
        """Drop the arrays, and with them any files."""
        self.backends = []
        for shard in self.shards:
            shard.close()

    def _forward(self, parts: list[Bags], training: bool) -> Tensor:
        work = list(zip(self.backends, parts, strict=True))
        with torch.autocast(self._anchor.device.type, enabled=False):
            if training and (self.measure_next_step or self._exchange is not None):
                for backend, bags in work:
                    searched = bags if self._exchange else backend.idle.added_to(bags)
                    backend.touched(searched).start_search()
            needs_host = [backend.prepare(bags, training) for backend, bags in work]
            if any(needs_host):
                wait_for(self._anchor.device)
            outputs = [backend.forward(bags, training) for backend, bags in work]
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=int(self.pooled))

    def _backward(self, parts: list[Bags], grad: Tensor, step: int) -> None:
        if step != self.shards[0].step:
            raise UserError(
                f"Table {self.shards[0].table} was looked up twice before one backward pass, or "
                "backward ran twice. Call each collection once a step, with all of its features."
            )
        sizes = [
            b.width if self.pooled else len(p.ids)
            for b, p in zip(self.backends, parts, strict=True)
        ]
        grads = grad.float().split(sizes, dim=int(self.pooled))
        for backend, bags in zip(self.backends, parts, strict=True):
            backend.check(bags)
        work = list(zip(self.backends, parts, grads, strict=True))
        if self._exchange is not None:
            work = [(backend, *self._exchange(backend, bags, part)) for backend, bags, part in work]
        work = [(b, b.idle.added_to(bags), b.idle.gradient(bags, part)) for b, bags, part in work]
        before = self._touched_weights(work, False) if self.measure_next_step else None
        for backend, bags, part in work:
            backend.update(bags, part)
            backend.note_written(bags)
        if before is not None:
            after = self._touched_weights(work, True)
            self.measurements = [
                Measurement(shard, len(old), (new - old).square().sum())
                for shard, old, new in zip(self.shards, before, after, strict=True)
            ]
            self.measure_next_step = False
        for shard in self.shards:
            shard.finish_step()

    def _touched_weights(
        self, work: list[tuple[Backend, Bags, Tensor]], updated: bool
    ) -> list[Tensor]:
        for backend, bags, _ in work:
            backend.touched(bags).start_search()
        if any(shard.reads_from_host for shard in self.shards):
            wait_for(self._anchor.device)  # Queued work may still be writing the host's rows.
        weights = []
        for backend, bags, _ in work:
            for index, shard in enumerate(backend.shards):
                rows, _ = backend.touched(bags).distinct(index)
                weights.append(
                    shard.gather(rows, ["weight"], shard.backlog(True))["weight"]
                    if updated
                    else shard.present(rows, training=True)
                )
        return weights


class _FusedUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, lookup: Lookup, parts: list[Bags]) -> Tensor:
        ctx.lookup, ctx.parts, ctx.step = lookup, parts, lookup.shards[0].step
        return lookup._forward(parts, training=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        with torch.autocast(grad.device.type, enabled=False):
            ctx.lookup._backward(ctx.parts, grad, ctx.step)
        return None, None, None
