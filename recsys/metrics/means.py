"""Retrieval metrics, which are means over users."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric


class RetrievalMetrics(Metric):
    """Recall@k and NDCG@k, averaged over users. All ranks must call `compute`."""

    full_state_update = False
    sums: Tensor
    users: Tensor

    def __init__(self, top_k: Sequence[int]) -> None:
        super().__init__()
        self.top_k = top_k
        self.add_state("sums", torch.zeros(len(top_k), 2, dtype=torch.float64), "sum")
        self.add_state("users", torch.tensor(0), "sum")

    def update(self, hits: Tensor, wanted: Tensor) -> None:
        """`hits`: [users, k] bool, best first. `wanted`: [users], each one's held-out items."""
        figures = of_each_user(hits[wanted > 0], wanted[wanted > 0], self.top_k)
        self.sums += figures.sum(0)
        self.users += len(figures)

    def compute(self) -> dict[str, float]:
        users = int(self.users)
        metrics: dict[str, float] = {}
        for k, (recall, ndcg) in zip(self.top_k, (self.sums / max(users, 1)).tolist(), strict=True):
            metrics |= {f"recall@{k}": recall, f"ndcg@{k}": ndcg}
        return {**metrics, "users": users}


def of_each_user(hits: Tensor, wanted: Tensor, top_k: Sequence[int]) -> Tensor:
    """Compute each user's recall and NDCG, as [users, k, 2]. Each must have a held-out item."""
    most = max([hits.shape[1], *wanted.tolist()])  # Any larger k gives the same figures.
    gains = 1 / torch.log2(torch.arange(most, dtype=torch.float64, device=hits.device) + 2)
    figures = []
    for k in (min(k, most) for k in top_k):
        top, ideal = hits[:, :k].double(), gains.cumsum(0)[wanted.clamp(max=k) - 1]
        figures.append(torch.stack([top.sum(1) / wanted, top @ gains[: top.shape[1]] / ideal], 1))
    return torch.stack(figures, dim=1)
