"""The `fbgemm` backend: FBGEMM's table-batched kernels, with our ensemble around them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch import Tensor

from recsys import optim
from recsys.embedding.allocation import allocate
from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.fbgemm_cache import CachedWeights
from recsys.embedding.bags import Bags
from recsys.embedding.spec import ShardSpec
from recsys.embedding.transfer import upload
from recsys.optim.moments import MomentRule

_MOMENT_RULES = {
    optim.Adam: EmbOptimType.ADAM,
    optim.PartialRowwiseAdam: EmbOptimType.PARTIAL_ROWWISE_ADAM,
    optim.Lamb: EmbOptimType.LAMB,
    optim.PartialRowwiseLamb: EmbOptimType.PARTIAL_ROWWISE_LAMB,
}
_STILL_WITHOUT_GRADIENT = optim.SGD, optim.Adagrad, optim.RowwiseAdagrad
_LOCATIONS = {
    "device": EmbeddingLocation.DEVICE,
    "managed": EmbeddingLocation.MANAGED,
    "managed_cached": EmbeddingLocation.MANAGED_CACHING,
}


def module_arguments(
    specs: Sequence[ShardSpec], shard_of_feature: list[int], pooled: bool
) -> dict[str, Any]:
    """FBGEMM's constructor arguments for shards that share a rule and a placement."""
    first, arrays = specs[0], specs[0].arrays()
    if first.device_type == "cpu":
        where = EmbeddingLocation.HOST, ComputeDevice.CPU
    else:
        where = _LOCATIONS[arrays["weight"].place], ComputeDevice.CUDA
    full_states = [
        a for name, a in arrays.items() if name not in ("weight", "ema") and len(a.shape) == 2
    ]
    return {
        # FBGEMM fails on empty shards, so they get one row that is never looked up.
        "embedding_specs": [(max(1, spec.shape[0]), spec.shape[1], *where) for spec in specs],
        "feature_table_map": shard_of_feature,
        "pooling_mode": PoolingMode.SUM if pooled else PoolingMode.NONE,
        "bounds_check_mode": BoundsCheckMode.FATAL,
        "stochastic_rounding": False,
        "cache_load_factor": first.options.placement.cache_fraction,
        "uvm_non_rowwise_momentum": any(array.place == "managed" for array in full_states),
        **_rule_arguments(first.options.rule),
    }


def _rule_arguments(rule: optim.Rule | None) -> dict[str, Any]:
    def same(*names: str) -> dict[str, float]:
        return {name: getattr(rule, name) for name in names}

    if isinstance(rule, optim.Adagrad):
        return {"optimizer": EmbOptimType.EXACT_ADAGRAD, **same("eps")}
    if isinstance(rule, optim.RowwiseAdagrad):
        mode = WeightDecayMode.L2 if rule.weight_decay_mode == "l2" else WeightDecayMode.DECOUPLE
        return {
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "weight_decay_mode": mode if rule.weight_decay else WeightDecayMode.NONE,
            "max_norm": rule.max_norm or 0.0,
            **same("eps", "weight_decay"),
        }
    if isinstance(rule, MomentRule):
        return {
            "optimizer": _MOMENT_RULES[type(rule)],
            **same("beta1", "beta2", "eps", "weight_decay"),
        }
    if isinstance(rule, optim.LarsSGD):
        return {"optimizer": EmbOptimType.LARS_SGD, **same("momentum", "eta", "weight_decay")}
    return {"optimizer": EmbOptimType.EXACT_SGD}


class FbgemmBackend(Backend):
    """Looks up and updates shards with FBGEMM's table-batched kernels."""

    def __init__(
        self, specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
    ) -> None:
        super().__init__(specs, feature_counts, pooled, site)
        self._pending: tuple[Bags, float, Tensor] | None = None
        self._caught_up: Bags | None = None
        rule = self.shards[0].rule
        shrinks = getattr(rule, "weight_decay", 0) or getattr(rule, "max_norm", 0)
        # It halts by a gradient of zeros, with which other rules would still move.
        self.can_halt |= isinstance(rule, _STILL_WITHOUT_GRADIENT) and not shrinks
        if specs[0].arrays()["weight"].place == "managed_cached":
            for feature, shard in zip(self.first_features, self.shards, strict=False):
                shard.cache = CachedWeights(self._module, feature, shard.arrays["weight"])
                shard.flush = partial(self._flush, shard.flush)
                shard.invalidate = self._empty_cache

    def _flush(self, staged_rows: Callable[[], None]) -> None:
        staged_rows()
        self._module.flush()

    def _empty_cache(self) -> None:
        self._module.reset_cache_states()
        self._pending = None  # Its backward would write to the slots that its rows had.

    def _allocate(self, specs: Sequence[ShardSpec], site: Site) -> list[dict[str, Tensor]]:
        arguments = module_arguments(specs, self.shard_of_feature, self.pooled)
        # FBGEMM draws initial weights of its own, which must not move the dense model's generator.
        with torch.random.fork_rng([site.device] if site.device.type == "cuda" else []):
            self._module = SplitTableBatchedEmbeddingBagsCodegen(**arguments, device=site.device)
        weights = self._module.split_embedding_weights()
        states = self._module.split_optimizer_states() or [[] for _ in specs]
        allocated = []
        for spec, weight, state in zip(specs, weights, states, strict=True):
            theirs = [weight, *state]
            arrays = {}
            for name, array in spec.arrays().items():
                if not array.declared.by_events:
                    arrays[name] = theirs.pop(0).detach()[: spec.shape[0]]
                elif array.place == "managed" and array.bytes:
                    like = torch.zeros(1, dtype=array.dtype, device=site.device)
                    arrays[name] = torch.ops.fbgemm.new_managed_tensor(like, array.shape).zero_()
                else:
                    arrays[name] = allocate(array, site.device, site.folder(spec))
            allocated.append(arrays)
        return allocated

    def prepare(self, bags: Bags, training: bool) -> bool:
        if self.shards[0].timeline is None:
            return False
        if training:  # The update checks the idle rows too, and must not wait for the answer.
            self.prepare_to_read(self.idle.added_to(bags))
            self.touched(self.idle.added_to(bags))
        return self.prepare_to_read(bags)

    def check(self, bags: Bags) -> None:
        if self.shards[0].timeline is not None:
            self.touched(bags).check()

    def forward(self, bags: Bags, training: bool) -> Tensor:
        if training and self.shards[0].rule is not None:
            self._caught_up = None
            self._catch_up(bags)
            return self._start_step(bags, self._rates()[0]).detach()
        if self.shards[0].timeline is not None:
            # FBGEMM would need the rows caught up in place, which evaluation must not do.
            return self.forward_with_tensors(bags, training)
        self._pending = None  # This may evict its rows from the cache.
        return self._call(bags)

    def update(self, bags: Bags, grad: Tensor) -> None:
        if self.shards[0].rule is None:
            return
        self.check(bags)
        self._catch_up(bags)
        rates = self._rates()
        if self.can_halt and grad.is_cuda:
            grad = grad.masked_fill(self.halted.bool(), 0)
        for lr in dict.fromkeys(rates):
            mine, my_grad = bags, grad
            if len(set(rates)) > 1:
                mine, my_grad = self._only([rate == lr for rate in rates], bags, grad)
            reusable = (
                self._pending is not None and self._pending[0] is mine and self._pending[1] == lr
            )
            output = self._pending[2] if self._pending and reusable else self._start_step(mine, lr)
            self._pending = None
            if len(mine.ids):
                output.backward(my_grad.contiguous())

    def _rates(self) -> list[float]:
        return [float(shard.hyper["lr"]) for shard in self.shards]

    def _only(self, chosen: list[bool], bags: Bags, grad: Tensor) -> tuple[Bags, Tensor]:
        """The other shards' bags emptied: a scheduler may give each table a rate of its own."""
        keep = [chosen[s] for s in self.shard_of_feature]
        sizes = [stop - start for start, stop in pairwise(bags.starts)]

        def of_chosen(values: Tensor) -> Tensor:
            parts = zip(values.split(sizes), keep, strict=True)
            return torch.cat([part for part, kept in parts if kept])

        lengths = bags.offsets.diff().view(len(keep), -1) * upload(
            torch.tensor(keep)[:, None], self.device
        )
        only = Bags(
            of_chosen(bags.ids),
            torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)),
            [0, *accumulate(size * kept for size, kept in zip(sizes, keep, strict=True))],
            None if bags.weights is None else of_chosen(bags.weights),
        )
        return only, grad if self.pooled else of_chosen(grad)

    def _start_step(self, bags: Bags, lr: float) -> Tensor:
        self._module.set_learning_rate(lr)
        # FBGEMM's own count of steps advances on evaluation too, and is lost on a restart.
        self._module.iter_cpu.fill_(self.shards[0].step)
        self._module.iter.fill_(self.shards[0].step)
        with torch.enable_grad():
            output = self._call(self._checked(bags))
        self._pending = bags, lr, output
        return output

    def _call(self, bags: Bags) -> Tensor:
        if len(bags.ids) == 0:
            return torch.zeros(
                bags.batch_size if self.pooled else 0, self.width, device=self.device
            )
        return self._module(bags.ids, bags.offsets, bags.weights if self.pooled else None)

    def _checked(self, bags: Bags) -> Bags:
        """Where we check the ids ourselves, FBGEMM must not end the process over a bad one."""
        return replace(bags, ids=self.touched(bags).ids) if self._caught_up is bags else bags

    def _catch_up(self, bags: Bags) -> None:
        if self.shards[0].timeline is None or self._caught_up is bags:
            return
        touched = self.touched(bags)
        for index, shard in enumerate(self.shards):
            backlog = shard.backlog(training=True)
            assert backlog is not None
            shard.catch_up(touched.to_read(index)[0], backlog)
        self._caught_up = bags
