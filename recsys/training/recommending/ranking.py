"""Training the ranker on requests' candidates, with a softmax over each request's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from recsys import distributed
from recsys.recommender.ranker import CONTEXT_ROWS, OF_A_RETRIEVER, Ranker, forward
from recsys.recommender.recommender import Recommender, merged
from recsys.recommender.scores import Query
from recsys.seeding import derive_key
from recsys.training.objectives.requests import Requests

_HIDDEN, _REQUESTS_A_STEP, _RATE = 48, 64, 5e-3
_STEPS_A_ROUND, _MOST_ROUNDS, _PATIENCE, _AVERAGED = 100, 30, 3, 0.98


@dataclass(frozen=True)
class Examples:
    """The requests that have a wanted item among their candidates, padded to one length."""

    items: Tensor
    """float16 [requests, candidates, inputs]."""
    request: Tensor
    ids: Tensor
    retrieved: Tensor
    """[requests, candidates, stages]: which retrievers brought it."""
    gains: Tensor
    """[requests, candidates]: what a hit at the top of the list adds to the mean NDCG."""

    @classmethod
    def of(cls, recommender: Recommender, requests: Requests, k: int) -> "Examples | None":
        """They are on rank 0 alone. All ranks must call."""
        ideal = (1 / np.log2(np.arange(min(k, len(requests.wanted))) + 2)).cumsum()
        past, replays = requests.past, requests.fitted.schema.replays

        def example(query: Query, offered: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
            retrieved = recommender.retrieve(past, query, offered, recommender.candidates)
            items = merged([best for _, best in retrieved.values()])
            if not (hits := (items[:, None] == wanted).sum(axis=1)).any():
                return []
            inputs = recommender.inputs(past, query, retrieved, items)
            brought = np.zeros((len(items), len(retrieved)), bool)
            for place, (_, best) in enumerate(retrieved.values()):
                brought[items.searchsorted(best), place] = True
            whole = (
                len(requests.wanted) if replays else len(requests) * ideal[min(len(wanted), k) - 1]
            )
            return [
                inputs.items.astype(np.float16),
                *inputs[1:],
                brought,
                (hits / whole).astype("f4"),
            ]

        found = distributed.gather_on_rank_zero([*filter(None, requests.each(example))])
        columns = zip(*(it for its in found for it in its), strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        padded = [pad([*map(torch.from_numpy, it)], batch_first=True) for it in columns]
        return cls(*padded) if padded else None

    def only(self, stages: Sequence[int]) -> "Examples":
        """As if only these retrievers had been asked."""
        count, retrieved = self.retrieved.shape[2], self.retrieved[:, :, stages]
        columns = [it * OF_A_RETRIEVER + n for it in stages for n in range(OF_A_RETRIEVER)]
        columns += range(count * OF_A_RETRIEVER, self.items.shape[2])
        gains = self.gains * retrieved.any(2)
        kept = gains.any(1)
        items = self.items[kept][:, :, columns]
        return Examples(items, self.request[kept], self.ids[kept], retrieved[kept], gains[kept])


def train_ranker(train: Examples, valid: Examples, k: int, seed: int) -> tuple[Ranker, float]:
    """The moving average of the weights that does best on `valid`, and its NDCG@k there."""
    random = torch.Generator().manual_seed(derive_key(seed, "ranker"))
    some = slice(None, None, len(train.gains) // 2000 + 1)
    scaling = {}
    for name, values in (
        ("items", train.items[some][train.retrieved[some].any(2)].float()),
        ("request", train.request),
    ):
        spread = values.std(0, correction=0)
        scaling[f"{name}_mean"] = values.mean(0)
        scaling[f"{name}_scale"] = torch.where(spread > 1e-3, 1 / spread.clamp(min=0.1), 0)

    def scaled(its: Examples) -> Examples:
        items = its.items.float().sub_(scaling["items_mean"]).mul_(scaling["items_scale"])
        request = (its.request - scaling["request_mean"]) * scaling["request_scale"]
        absent = ~its.retrieved.any(2)
        return replace(
            its, items=items.clamp_(-6, 6), request=request.clamp(-6, 6), retrieved=absent
        )

    def logits(weights: dict[str, Tensor], its: Examples, rows: Tensor | slice) -> Tensor:
        found = forward(weights, its.items[rows], its.request[rows], its.ids[rows])
        return found.masked_fill(its.retrieved[rows], -1e4)

    def ndcg(weights: dict[str, Tensor]) -> float:
        total, most = 0.0, min(k, valid.gains.shape[1])
        for rows in (slice(it, it + 128) for it in range(0, len(valid.gains), 128)):
            top = logits(weights, valid, rows).topk(most).indices
            total += float(
                (valid.gains[rows].gather(1, top) / (torch.arange(most) + 2).log2()).sum()
            )
        return total

    train, valid = scaled(train), scaled(valid)
    inputs, own = train.items.shape[2], train.request.shape[1]
    weights = {
        "items": torch.randn(inputs, _HIDDEN, generator=random) * inputs**-0.5,
        "request": torch.randn(own, _HIDDEN, generator=random) * (inputs * own) ** -0.5,
        "context": torch.zeros(CONTEXT_ROWS if train.ids.shape[1] else 1, _HIDDEN),
        "linear": torch.zeros(inputs),
    } | {name: torch.zeros(_HIDDEN) for name in ("bias", "output")}
    average = {name: it.clone() for name, it in weights.items()}
    optimizer = torch.optim.AdamW(
        [it.requires_grad_() for it in weights.values()], _RATE, weight_decay=0.1
    )
    # A request with many wanted items counts for more than one, but not for as many.
    targets = train.gains / train.gains.sum(1, keepdim=True).sqrt()
    targets /= targets.sum() / len(targets)
    rounds: list[tuple[float, dict[str, Tensor]]] = []
    while len(rounds) < _MOST_ROUNDS and _is_rising([score for score, _ in rounds]):
        for rows in torch.randint(
            len(targets), (_STEPS_A_ROUND, _REQUESTS_A_STEP), generator=random
        ):
            optimizer.zero_grad()
            (-logits(weights, train, rows).log_softmax(1) * targets[rows]).sum(1).mean().backward()
            optimizer.step()
            for name, it in weights.items():
                average[name] = average[name].lerp(it.detach(), 1 - _AVERAGED)
        rounds.append((ndcg(average), dict(average)))
    score, best = max(rounds, key=lambda it: it[0])
    return Ranker({name: it.numpy() for name, it in (best | scaling).items()}), score


def _is_rising(scores: list[float]) -> bool:
    return len(scores) <= _PATIENCE or max(scores[-_PATIENCE:]) > max(scores[:-_PATIENCE])
