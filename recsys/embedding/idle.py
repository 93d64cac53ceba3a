"""`reach=all`: one more example looks up every row, and gets a gradient of zeros.

So no kernel needs to know of it, and each row is still updated once.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys.embedding.bags import Bags
from recsys.embedding.transfer import upload


class IdleRows:
    """The added example looks up the first `counts[f]` rows in feature `f`."""

    def __init__(self, counts: list[int], pooled: bool) -> None:
        self._counts, self._pooled = counts, pooled
        self.any = any(counts)
        self._latest: tuple[Bags, Bags] | None = None

    def added_to(self, bags: Bags) -> Bags:
        """The same object for the same bags, so that backward finds the search begun in forward."""
        if not self.any:
            return bags
        if self._latest is None or self._latest[0] is not bags:
            self._latest = bags, self._with_every_row(bags)
        return self._latest[1]

    def gradient(self, bags: Bags, grad: Tensor) -> Tensor:
        """From the gradient of `bags` to that of `added_to(bags)`."""
        if not self.any:
            return grad
        if self._pooled:
            return pad(grad, (0, 0, 0, 1))
        zeros = grad.new_zeros(1).expand(max(self._counts), grad.shape[1])
        return self._each_followed_by(bags, grad, zeros)

    def _with_every_row(self, bags: Bags) -> Bags:
        counts, most, device = self._counts, max(self._counts), bags.ids.device
        lengths = bags.offsets.diff().view(len(counts), bags.batch_size)
        lengths = torch.cat([lengths, upload(torch.tensor(counts)[:, None], device)], dim=1)
        weights = bags.weights
        if weights is not None:
            weights = self._each_followed_by(bags, weights, weights.new_ones(1).expand(most))
        return Bags(
            self._each_followed_by(bags, bags.ids, torch.arange(most, device=device)),
            pad(lengths.flatten().cumsum(0), (1, 0)),
            [
                start + more
                for start, more in zip(bags.starts, [0, *accumulate(counts)], strict=True)
            ],
            weights,
            bags.checked,
        )

    def _each_followed_by(self, bags: Bags, values: Tensor, more: Tensor) -> Tensor:
        sizes = [stop - start for start, stop in pairwise(bags.starts)]
        parts = zip(values.split(sizes), self._counts, strict=True)
        return torch.cat([piece for part, count in parts for piece in (part, more[:count])])
