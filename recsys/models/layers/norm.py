"""Batch normalisation over the real rows of the global batch, and vectors of one length."""

import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch
from recsys.kernels.triton.trial import suits_triton, tried


class BatchNorm(nn.Module):
    """As `nn.BatchNorm1d` on one rank with no padding. In training, all ranks must call."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self, width: int, affine: bool = True, momentum: float = 0.1, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.momentum, self.eps = momentum, eps
        self.weight = nn.Parameter(torch.ones(width)) if affine else None
        self.bias = nn.Parameter(torch.zeros(width)) if affine else None
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.latest: dict[str, Tensor] = {}
        """The last batch's statistics, until `trainer.average` takes them."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x.to(self.running_mean.dtype)  # Under autocast, statistics still need full precision.
        rows = batch.total_rows
        # On a CPU, torch's operator sums less exactly, which would tell world sizes apart.
        if x.is_cuda and self.sees_all(x, batch):
            # With a momentum of 1, torch's fused operator hands this batch's statistics over.
            mean, var = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
            x = nn.functional.batch_norm(x, mean, var, self.weight, self.bias, True, 1.0, self.eps)
            self.note(mean, var)
            return x
        # A single row has no spread, and a short last batch may be one.
        if self.training and rows > 1:
            real = batch.mask.unsqueeze(1)
            mean = distributed.sum_over_ranks((x * real).sum(0)) / rows
            x = x - mean
            # A second pass, as the mean square less the squared mean cancels badly.
            var = distributed.sum_over_ranks((x.square() * real).sum(0)) / rows
            self.note(mean.detach(), var.detach() * (rows / (rows - 1)))
        else:
            x, var = x - self.running_mean, self.running_var
        scale = torch.rsqrt(var + self.eps)
        if self.weight is None or self.bias is None:
            return x * scale
        return torch.addcmul(self.bias, x, scale * self.weight)

    def sees_all(self, x: Tensor, batch: Batch) -> bool:
        """Whether it trains on `x` alone, with no padding and no other rank."""
        return self.training and batch.total_rows == len(x) > 1 and distributed.world_size() == 1

    def note(self, mean: Tensor, var: Tensor) -> None:
        """Move the running statistics towards a batch's mean and unbiased variance."""
        self.latest = {"running_mean": mean, "running_var": var}
        torch._foreach_lerp_([self.running_mean, self.running_var], [mean, var], self.momentum)


class Dice(nn.Module):
    """DIN's activation: `p*x + (1-p)*alpha*x` with `p = sigmoid(batch_norm(x))`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = BatchNorm(width, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        p = torch.sigmoid(self.norm(x, batch))
        return x * (p + (1 - p) * self.alpha)


def with_length(x: Tensor, length: float) -> Tensor:
    """Each vector along the last dimension scaled to this length, unless it is all but zero."""
    if suits_triton(x):
        from recsys.kernels.triton.normalizing import normalize

        return tried(normalize, _with_length, x.shape[-1], x, length, 1e-6)
    return _with_length(x, length, 1e-6)


def _with_length(x: Tensor, length: float, eps: float) -> Tensor:
    return nn.functional.normalize(x, dim=x.dim() - 1, eps=eps) * length
