"""LightGBM's LambdaRank on the arrays of `recommender.write_candidates`, in its own environment."""

import json
import sys
from pathlib import Path

import lightgbm
import numpy as np

K = 10


def figures(model: lightgbm.Booster, arrays: dict[str, np.ndarray]) -> dict[str, float]:
    """`hits` holds each candidate's share of all of the split's events."""
    scores = np.full(arrays["present"].shape, -np.inf)
    scores[arrays["present"]] = model.predict(arrays["inputs"])
    top = np.take_along_axis(arrays["hits"], np.argsort(-scores, axis=1)[:, :K], axis=1)
    return {
        f"recall@{K}": float(top.sum()),
        f"ndcg@{K}": float((top / np.log2(np.arange(K) + 2)).sum()),
    }


def main(folder: Path, seed: int) -> None:
    splits = {it: dict(np.load(folder / f"{it}.npz")) for it in ("train", "valid", "test")}
    results = []
    for leaves in (15, 63):
        train, valid = (
            lightgbm.Dataset(
                it["inputs"], it["hits"][it["present"]] > 0, group=it["present"].sum(1)
            )
            for it in (splits["train"], splits["valid"])
        )
        settings = {"objective": "lambdarank", "metric": "ndcg", "eval_at": K, "verbose": -1}
        settings |= {"num_leaves": leaves, "learning_rate": 0.05, "min_data_in_leaf": 100}
        settings |= {"feature_fraction": 0.7, "seed": seed}
        stop = lightgbm.early_stopping(30, verbose=False)
        model = lightgbm.train(settings, train, 1000, [valid], callbacks=[stop])
        results.append({it: figures(model, splits[it]) for it in ("valid", "test")})
    print(json.dumps(max(results, key=lambda it: it["valid"][f"ndcg@{K}"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
