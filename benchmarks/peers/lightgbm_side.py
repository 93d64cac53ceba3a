"""One trial of LightGBM on the arrays of `click_logs.write_arrays`, in an environment of its own.

The first four trials cross two sizes of tree with whether ids of many values are inputs too. Later
ones are drawn at random.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
from sklearn.metrics import roc_auc_score

SPLITS = ("train", "valid", "test")
_CHOICES: dict[str, list[Any]] = {
    "most_ids": [256, 2**31],
    "num_leaves": [7, 15, 31, 63, 127],
    "min_data_in_leaf": [5, 20, 100, 300],
    "feature_fraction": [0.3, 0.5, 0.7, 1.0],
    "lambda_l2": [0, 1, 10, 100],
    "cat_smooth": [1, 10, 50],
    "min_data_per_group": [10, 100],
}


def settings_of(trial: int) -> dict[str, Any]:
    if trial < 4:
        sizes = {"most_ids": (256, 2**31)[trial // 2], "num_leaves": (15, 63)[trial % 2]}
        return sizes | {"min_data_in_leaf": 100, "feature_fraction": 0.7}
    drawing = random.Random(trial)
    return {key: drawing.choice(values) for key, values in _CHOICES.items()}


def main(folder: Path, trial: int, seed: int) -> None:
    start, settings = time.process_time(), settings_of(trial)
    (specs,) = json.loads((folder / "features.json").read_text())["features"]
    arrays = {split: dict(np.load(folder / f"{split}.npz")) for split in SPLITS}
    numbers = [name for name in specs if specs[name]["type"] == "numeric"]
    small = [it for it in specs if specs[it].get("vocab_size", np.inf) <= 256]
    lists = [it for it in small if specs[it]["type"] == "sequence"]
    most = settings.pop("most_ids") if numbers or small else 2**31
    ids = [it for it in specs if specs[it].get("vocab_size", np.inf) <= most and it not in lists]
    inputs = {
        split: np.column_stack(
            [its[it][:, 0] for it in ids]
            + [its[it] for it in numbers]
            + [(its[it] == id_).any(1) for it in lists for id_ in range(1, specs[it]["vocab_size"])]
        )
        for split, its in arrays.items()
    }
    train, valid = (
        lightgbm.Dataset(inputs[it], arrays[it]["label"], categorical_feature=list(range(len(ids))))
        for it in SPLITS[:2]
    )
    settings.pop("most_ids", None)
    settings |= {"objective": "binary", "metric": "auc", "learning_rate": 0.03, "verbose": -1}
    settings |= {"bagging_fraction": 0.8, "bagging_freq": 1, "seed": seed}
    stop = lightgbm.early_stopping(50, verbose=False)
    model = lightgbm.train(settings, train, 3000, [valid], callbacks=[stop])
    found = {it: roc_auc_score(arrays[it]["label"], model.predict(inputs[it])) for it in SPLITS[1:]}
    print(json.dumps(found | {"seconds": time.process_time() - start}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
