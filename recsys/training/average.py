"""`trainer.average` for the dense weights. The tables keep theirs in `recsys.optim.lazy`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from recsys.checkpoint.load import LocalShards, load_tensors
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.state import AVERAGE
from recsys.models.layers.norm import BatchNorm

_STATISTICS = "running_mean", "running_var"


class DenseAverage:
    """A moving average of the weights and statistics in `live`, whose start counts for nothing.

    For `model`'s batch norms it averages the batches' own statistics. The running ones start at
    a variance of 1, which would shrink every output for many epochs.
    """

    def __init__(self, model: nn.Module, live: Mapping[str, Tensor], decay: float) -> None:
        self._decay, self._age = decay, 0
        trained = {it.data_ptr() for it in model.parameters() if it.requires_grad}
        kept = {
            name: it
            for name, it in live.items()
            if decay and (it.data_ptr() in trained or name.endswith(_STATISTICS))
        }
        self._live = list(kept.values())
        self._norms = [it for it in model.modules() if isinstance(it, BatchNorm)]
        self._averages = {AVERAGE + name: it.clone() for name, it in kept.items()}

    def add(self) -> None:
        """Take in the weights after a step."""
        self._age += 1
        if not self._live:
            return
        latest: dict[int, Tensor] = {}
        for norm in self._norms:
            latest |= {norm.get_buffer(key).data_ptr(): it for key, it in norm.latest.items()}
            norm.latest = {}
        now = [latest.get(it.data_ptr(), it) for it in self._live]
        share = (1 - self._decay) / (1 - self._decay**self._age)
        torch._foreach_lerp_(list(self._averages.values()), now, share)

    def adopt(self) -> None:
        """Make the average the model's weights."""
        if self._live and self._age:
            torch._foreach_copy_(self._live, list(self._averages.values()))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Let the model have the average for a while."""
        own = [it.clone() for it in self._live]
        self.adopt()
        try:
            yield
        finally:
            if own:
                torch._foreach_copy_(self._live, own)

    def snapshot(self) -> tuple[dict[str, LocalShards], dict[str, Any]]:
        if not (self._live and self._age):
            return {}, {}
        return self._parts(), {"average_age": self._age}

    def restore(self, checkpoint: Checkpoint) -> None:
        """All ranks must call."""
        self._age = checkpoint.values.get("average_age", 0)
        if self._age:
            load_tensors(self._parts(), checkpoint)

    def _parts(self) -> dict[str, LocalShards]:
        return {key: LocalShards.whole(it) for key, it in self._averages.items()}
