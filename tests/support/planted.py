"""A small log in which each label needs one ability of a model."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

USERS, ITEMS, TASTES = 120, 48, 6


def planted_rows(rows, seed):
    random = np.random.default_rng(seed)
    user, item, a, b = (random.integers(0, n, rows) for n in (USERS, ITEMS, 10, 10))
    past = [random.integers(0, ITEMS, random.integers(0, 6)) for _ in range(rows)]
    x = random.normal(size=rows)
    return {
        "user": [f"{u:04}" for u in user],
        "item": [f"i{i}" for i in item],
        "a": [f"a{i}" for i in a],
        "b": [f"b{i}" for i in b],
        "past": [[f"i{i}" for i in ids] for ids in past],
        "x": x,
        "additive": (a % 2 + b % 2 + x > 1).astype(int),
        # Neither id alone says anything about this one.
        "pair": (a + b) % 2,
        "recalled": [
            int((p % TASTES == i % TASTES).any()) for p, i in zip(past, item, strict=True)
        ],
        "amount": 500 + 100 * x * (2 * (a % 2) - 1),
        # The item again, for retrieval: always one of the user's taste.
        "liked": [f"i{i - i % TASTES + u % TASTES}" for u, i in zip(user, item, strict=True)],
        "time": seed * 10**6 + np.arange(rows),
    }


def write_log(folder, name, rows, seed=0):
    path = folder / f"{name}.parquet"
    pq.write_table(pa.table(planted_rows(rows, seed)), path)
    return path


def write_data_config(folder, name, **changes):
    """A `data` option over `train`, `valid` and `test` files that lie in `folder`."""
    settings = {
        "_target_": "recsys.data.DataSettings",
        "path": str(folder / "train.parquet"),
        "valid_path": str(folder / "valid.parquet"),
        "test_path": str(folder / "test.parquet"),
        "infer": False,
        "user": "user",
        "item": "item",
        "ids": ["user", "item", "a", "b"],
        "numbers": ["x"],
        "features": {"past": {"kind": "history", "column": "past", "of": "item"}},
        **changes,
    }
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path
