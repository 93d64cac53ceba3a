"""The `portable` backend: tensor operations on the touched rows, on any torch device."""

from torch import Tensor

from recsys.embedding.backends.backend import Backend
from recsys.embedding.bags import Bags


class PortableBackend(Backend):
    def forward(self, bags: Bags, training: bool) -> Tensor:
        return self.forward_with_tensors(bags, training)

    def update(self, bags: Bags, grad: Tensor) -> None:
        for index, shard in enumerate(self.shards):
            if shard.rule is None:
                continue
            rows, g = self.summed_gradients(index, bags, grad)
            if len(rows) == 0:
                continue
            backlog = shard.backlog(training=True)
            state = shard.gather(rows, ["weight", *shard.rule.states], backlog)
            w = state.pop("weight")
            shard.rule.update(w, g, state, float(shard.hyper["lr"]), shard.step + 1)
            shard.scatter(rows, {"weight": w, **state}, backlog)
