"""`implicit`'s ALS, or a dense normalised EASE, on the pairs of `recommender.write_pairs`.

It runs in an environment of its own. Validation chooses each one's settings.
"""

import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse

K = 20


def als(had: np.ndarray, known: np.ndarray, seed: int) -> Iterator[list[np.ndarray]]:
    """For each setting: the scores given the training items, and given the `known` ones."""
    for factors, penalty, alpha in product((32, 64), (3, 10, 30), (1, 3)):
        model = AlternatingLeastSquares(factors, penalty, alpha, random_state=seed)
        model.fit(sparse.csr_matrix(had), show_progress=False)
        users = model.recalculate_user(np.arange(len(known)), sparse.csr_matrix(known))
        yield [it @ model.item_factors.T for it in (model.user_factors, users)]


def ease(had: np.ndarray, known: np.ndarray, seed: int) -> Iterator[list[np.ndarray]]:
    """By Woodbury's identity, since there are few users."""
    counts, lengths = had.sum(0).clip(1), had.sum(1).clip(1)
    for l2, dropout, beta, alpha in product((3, 15, 100), (0.1, 0.5), (0, 0.3, 0.6), (0, 0.2)):
        diagonal = l2 + counts * dropout / (1 - dropout)
        scaled = had / diagonal
        solved = np.linalg.solve(np.diag(lengths**beta) + scaled @ had.T, scaled)
        own = (1 / diagonal - (scaled * solved).sum(0)) * counts**alpha
        yield [(it * counts**alpha) @ scaled.T @ solved / own for it in (had, known)]


def figures(scores: np.ndarray, seen: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    users, gains = wanted.any(1), 1 / np.log2(np.arange(K) + 2)
    top = np.argsort(np.where(seen > 0, np.inf, -scores)[users], axis=1)[:, :K]
    hits, counts = np.take_along_axis(wanted[users], top, axis=1), wanted[users].sum(1).astype(int)
    ndcg = hits @ gains / gains.cumsum()[counts.clip(max=K) - 1]
    return {f"recall@{K}": float((hits.sum(1) / counts).mean()), f"ndcg@{K}": float(ndcg.mean())}


def main(folder: Path, name: str, seed: int) -> None:
    pairs = dict(np.load(folder / "pairs.npz"))
    shape = np.concatenate([*pairs.values()]).max(0) + 1
    train, valid, test = (
        sparse.coo_matrix((np.ones(len(it), np.float32), it.T), shape).toarray()
        for it in pairs.values()
    )
    results = [
        {"valid": figures(first, train, valid), "test": figures(second, train + valid, test)}
        for first, second in {"ALS": als, "EASE": ease}[name](train, train + valid, seed)
    ]
    print(json.dumps(max(results, key=lambda it: it["valid"][f"ndcg@{K}"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
