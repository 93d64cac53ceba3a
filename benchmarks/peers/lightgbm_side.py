"""LightGBM on the arrays of `click_logs.write_arrays`. It runs in an environment of its own.

Validation chooses the size of the trees, and whether ids with many values are inputs too.
"""

import json
import sys
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np
from sklearn.metrics import roc_auc_score

SPLITS = ("train", "valid", "test")


def main(folder: Path, seed: int) -> None:
    (specs,) = json.loads((folder / "features.json").read_text())["features"]
    arrays = {split: dict(np.load(folder / f"{split}.npz")) for split in SPLITS}
    numbers = [name for name in specs if specs[name]["type"] == "numeric"]
    results = []
    for most_ids, leaves in product((256, 2**31), (15, 63)):
        ids = [it for it in specs if specs[it].get("vocab_size", np.inf) <= most_ids]
        inputs = {
            split: np.column_stack([*(its[it][:, 0] for it in ids), *(its[n] for n in numbers)])
            for split, its in arrays.items()
        }
        train, valid = (
            lightgbm.Dataset(
                inputs[it], arrays[it]["label"], categorical_feature=list(range(len(ids)))
            )
            for it in SPLITS[:2]
        )
        settings = {"objective": "binary", "metric": "auc", "learning_rate": 0.03, "verbose": -1}
        settings |= {"num_leaves": leaves, "min_data_in_leaf": 100, "feature_fraction": 0.7}
        settings |= {"bagging_fraction": 0.8, "bagging_freq": 1, "seed": seed}
        stop = lightgbm.early_stopping(50, verbose=False)
        model = lightgbm.train(settings, train, 3000, [valid], callbacks=[stop])
        results.append(
            {it: roc_auc_score(arrays[it]["label"], model.predict(inputs[it])) for it in SPLITS[1:]}
        )
    print(json.dumps(max(results, key=lambda it: it["valid"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
