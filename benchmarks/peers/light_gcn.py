"""`experiment=retrieval` beside LightGCN, by recall@20 on random 70/10/20 splits of two logs.

LightGCN (He et al., 2020) is written out here: three layers of width 64, trained by BPR.
Set RECSYS_DATA_DIR to the folder that holds the data sets.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import print_table
from benchmarks.quality.recipes import summary_of
from recsys.config import compose
from recsys.data import Dataset, DataSettings, prepare
from recsys.data.settings import SPLITS
from recsys.models.top_items import top_items

_SPLIT = "data.split=random data.valid_fraction=0.1 data.test_fraction=0.2"
LOGS = {
    "movielens": f"data=movielens_interactions data.infer=false {_SPLIT}",
    "amazon_toys": f"data=amazon_toys {_SPLIT}",
}
OURS = ("model=two_tower", "experiment=retrieval")
_K, _LAYERS, _WIDTH, _BATCH_SIZE, _LR = 20, 3, 64, 16384, 0.02
_EPOCHS, _VALIDATE_EVERY, _PATIENCE = 1000, 10, 3


class _Spread(torch.autograd.Function):
    """The mean of the layers. The graph is symmetric, so the gradient takes the same way."""

    @staticmethod
    def forward(context: Any, x: Tensor, graph: Tensor) -> Tensor:
        context.graph, total = graph, x.clone()
        for _ in range(_LAYERS):
            total += (x := graph @ x)
        return total / (_LAYERS + 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Spread.forward(context, gradient, context.graph), None


class Interactions:
    """Each part's pairs of a user and an item, as our side has them."""

    def __init__(self, settings: str) -> None:
        data = compose(settings.split()).data
        assert isinstance(data, DataSettings)
        dataset = Dataset(prepare(data, progress=False))
        self.users, self.items = (len(dataset.encoder.catalog(it)) for it in ("user", "item"))
        self.pairs = {
            part: torch.tensor(dataset.loader(part, 1).data.records["user_item"]).long().T
            for part in SPLITS
        }

    def holds(self, part: str, users: Tensor, items: Tensor) -> Tensor:
        held = self.pairs[part]
        return torch.isin(users * self.items + items, held[0] * self.items + held[1])

    def graph(self) -> Tensor:
        ends = self.pairs["train"] + torch.tensor([[0], [self.users]])
        edges, nodes = torch.cat([ends, ends.flip(0)], dim=1), self.users + self.items
        weights = edges[0].bincount()[edges].prod(0).float().rsqrt()
        return torch.sparse_coo_tensor(edges, weights, (nodes, nodes)).to_sparse_csr()

    def recall(self, vectors: Tensor, part: str) -> float:
        seen = torch.cat([self.pairs[it] for it in SPLITS[: SPLITS.index(part)]], dim=1)
        users, items = vectors.split([self.users, self.items])
        best = top_items(users, items, seen, _K)[1]
        hits = self.holds(part, torch.arange(self.users).unsqueeze(1), best).sum(1)
        wanted = self.pairs[part][0].bincount(minlength=self.users)
        return float((hits / wanted)[wanted > 0].mean())


def light_gcn(log: Interactions, penalty: float, seed: int) -> dict[str, float]:
    """The figures of the epoch with the best validation recall."""
    torch.manual_seed(seed)
    start, graph, (users, items) = time.process_time(), log.graph(), log.pairs["train"]
    table = (0.1 * torch.randn(len(graph), _WIDTH)).requires_grad_()
    optimizer, best = torch.optim.Adam([table], lr=_LR, fused=True), (-1.0, 0, table)
    for epoch in range(1, _EPOCHS + 1):
        others = torch.randint_like(items, log.items)
        unmet = (~log.holds("train", users, others)).nonzero().squeeze(1)
        for batch in unmet[torch.randperm(len(unmet))].split(_BATCH_SIZE):
            nodes = torch.cat([users[batch], log.users + items[batch], log.users + others[batch]])
            user, item, other = _Spread.apply(table, graph).index_select(0, nodes).chunk(3)
            loss = torch.nn.functional.softplus((user * (other - item)).sum(1)).sum()
            loss += penalty / 2 * table.square().sum(1)[nodes].sum()
            optimizer.zero_grad()
            (loss / len(batch)).backward()
            optimizer.step()
        if epoch % _VALIDATE_EVERY == 0:
            vectors = _Spread.apply(table.detach(), graph)
            if (recall := log.recall(vectors, "valid")) > best[0]:
                best = (recall, epoch, vectors)
            elif epoch - best[1] >= _PATIENCE * _VALIDATE_EVERY:
                break
    test = log.recall(best[2], "test")
    return {"valid": best[0], "test": test, "seconds": time.process_time() - start}


def theirs(settings: str, folder: Path, penalties: list[float], seeds: range) -> list[Any]:
    log = Interactions(settings)

    def one(penalty: float, seed: int) -> Any:
        if not (kept := folder / f"light_gcn-{penalty}-{seed}.json").exists():
            kept.write_text(json.dumps(light_gcn(log, penalty, seed)))
        return json.loads(kept.read_text())

    chosen = max(penalties, key=lambda penalty: one(penalty, 0)["valid"])
    return [one(chosen, seed) for seed in seeds]


def ours(settings: str, folder: Path, seeds: range) -> list[Any]:
    summaries = [summary_of(f"{settings} device=cpu", seed, folder) for seed in seeds]
    return [{part: it[part][f"recall@{_K}"] for part in SPLITS[1:]} for it in summaries]


def row_of(side: str, results: list[Any]) -> dict[str, str]:
    parts = {part: [result[part] for result in results] for part in SPLITS[1:]}
    return {"side": side} | {p: f"{mean(v):.4f} ± {stdev(v):.4f}" for p, v in parts.items()}


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    flags.add_argument(
        "--penalties",
        type=float,
        nargs="+",
        default=[1e-4, 1e-3, 1e-2],
        help="LightGCN's L2 penalties; seed 0's validation recall chooses",
    )
    flags.add_argument("--results", type=Path, help="keep results here, and reuse finished ones")
    options, seeds = flags.parse_args(), range(3)
    with tempfile.TemporaryDirectory() as scratch:
        for log in options.logs:
            folder = (options.results or Path(scratch)) / log
            folder.mkdir(parents=True, exist_ok=True)
            rows = [row_of("LightGCN", theirs(LOGS[log], folder, options.penalties, seeds))]
            rows += [row_of(side, ours(f"{side} {LOGS[log]}", folder, seeds)) for side in OURS]
            print_table(f"{log}: recall@{_K} over {len(seeds)} seeds", rows)


if __name__ == "__main__":
    main()
