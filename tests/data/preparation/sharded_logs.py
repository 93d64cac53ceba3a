"""A log that is long enough for several shards, and preparing it."""

import numpy as np

from recsys.data import Dataset, DataSettings, Feature, PrepareSettings, prepare

HERE = PrepareSettings(workers=1)
ROWS = 600
HISTORIES = {
    "user": "user",
    "item": "item",
    "time": "when",
    "split": "time",
    "features": {
        "past": Feature("history", max_length=5, positives_only=True),
        "band": Feature("buckets", "price", buckets=4),
        "pair": Feature("cross", columns=("user", "item")),
        "place": Feature("vector", "place"),
    },
}


def log(seed=0, rows=ROWS):
    random = np.random.default_rng(seed)
    return {
        "user": [f"u{n}" for n in random.integers(40, size=rows)],
        "item": [f"i{n}" for n in random.zipf(1.3, rows) % 150],
        "when": (1_700_000_000 + random.integers(300, size=rows) * 3600).tolist(),
        "price": [None if n % 7 == 0 else n / 4 for n in random.integers(999, size=rows).tolist()],
        "tags": ["|".join(f"t{n}" for n in random.integers(30, size=i % 4)) for i in range(rows)],
        "place": [f"{a} {b}" for a, b in random.integers(9, size=(rows, 2))],
        "y": random.integers(2, size=rows).tolist(),
    }


def made(path, where=HERE, previous=None, **settings):
    settings = DataSettings(str(path), **{"label": "y", "unknown_rate": 0} | settings)
    return Dataset(prepare(settings, previous=previous, progress=False, where=where))
