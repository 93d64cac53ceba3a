"""`reach=all`: one more example looks up every row, and gets a gradient of zeros.

So a backend needs to know nothing of it, and each row is still updated once.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys.embedding.backends.backend import Backend
from recsys.embedding.bags import Bags
from recsys.embedding.transfer import upload


def with_idle_rows(backend: Backend, bags: Bags, grad: Tensor) -> tuple[Bags, Tensor]:
    """The arguments of `backend.update`, for a step that reaches what each shard's rule says."""
    added = [0] * len(backend.shard_of_feature)
    for feature, shard in zip(backend.first_features, backend.shards, strict=False):
        if shard.rule is not None and shard.rule.reach == "all":
            added[feature] += shard.rows
    if not any(added):
        return bags, grad
    sizes, most = [stop - start for start, stop in pairwise(bags.starts)], max(added)

    def each_followed_by(values: Tensor, more: Tensor) -> Tensor:
        parts = zip(values.split(sizes), added, strict=True)
        return torch.cat([piece for part, count in parts for piece in (part, more[:count])])

    lengths = bags.offsets.diff().view(len(added), bags.batch_size)
    lengths = torch.cat([lengths, upload(torch.tensor(added)[:, None], grad.device)], dim=1)
    weights = bags.weights
    every_row = Bags(
        each_followed_by(bags.ids, torch.arange(most, device=grad.device)),
        pad(lengths.flatten().cumsum(0), (1, 0)),
        [0, *accumulate(size + count for size, count in zip(sizes, added, strict=True))],
        None if weights is None else each_followed_by(weights, weights.new_ones(1).expand(most)),
    )
    if backend.pooled:
        return every_row, pad(grad, (0, 0, 0, 1))
    return every_row, each_followed_by(grad, grad.new_zeros(1).expand(most, backend.width))
