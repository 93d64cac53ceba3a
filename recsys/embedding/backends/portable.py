"""The `portable` backend: tensor operations on the touched rows, on any torch device."""

from torch import Tensor

from recsys.embedding.backends.backend import Backend
from recsys.embedding.bags import Bags


class PortableBackend(Backend):
    """Looks up and updates shards with plain tensor operations."""

    def prepare(self, bags: Bags, training: bool) -> bool:
        if training and any(shard.rule for shard in self.shards):
            self.touched(self.idle.added_to(bags)).start_search()
        return self.prepare_to_read(bags)

    def check(self, bags: Bags) -> None:
        self.touched(bags).check()

    def forward(self, bags: Bags, training: bool) -> Tensor:
        return self.forward_with_tensors(bags, training)

    def update(self, bags: Bags, grad: Tensor) -> None:
        for index, shard in enumerate(self.shards):
            if shard.rule is None:
                continue
            rows, _ = self.touched(bags).distinct(index)
            if len(rows) == 0:
                continue
            g = self.summed_gradients(range(index, index + 1), bags, grad)
            backlog = shard.backlog(training=True)
            state = shard.gather(rows, ["weight", *shard.rule.states], backlog)
            w = state.pop("weight")
            shard.rule.update(w, g, state, float(shard.hyper["lr"]), shard.step + 1)
            shard.scatter(rows, {"weight": w, **state}, backlog)
