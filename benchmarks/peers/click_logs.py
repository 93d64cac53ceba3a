"""The labelled logs, and their encoded rows as the arrays that FuxiCTR reads."""

import json
import os
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv

from recsys.config import build_option, compose
from recsys.data import Dataset, DataSettings, prepare
from recsys.data.settings import SPLITS

_NAMED = {
    "adult": "data=adult",
    "census_income": "data=census_income data.labels.never_married=null",
    "criteo": "data=criteo",
    "movielens": "data=movielens",
    "movietweetings": "data=file data.path={}/movietweetings/ratings.dat "
    "data.columns=[user,movie,rating,time] data.label=rating data.label_at_least=8 data.user=user "
    "data.item=movie data.time=time",
    "kuairand": "data=file data.path={}/kuairand/log.parquet data.label=is_click data.user=user_id "
    "data.item=video_id data.time=time_ms data.ignore=[is_like,long_view]",
    "movietweetings_plain": "data=movietweetings data.counters=none",
}
_DRAWN = {
    "movielens_sampled": ["user", "movie"],
    "retail_sampled": ["customer", "item", "country", "month", "weekday", "hour"],
}
"""Logs of ids alone, with drawn negatives."""
LOGS = [*_NAMED, *_DRAWN]


def settings_of(log: str, folder: Path) -> list[str]:
    """The arguments of `recsys train` that name a log. One is first written into `folder`."""
    if log in _NAMED:
        return [it.format(os.environ["RECSYS_DATA_DIR"]) for it in _NAMED[log].split()]
    path = folder / f"{log}.csv"
    if not path.exists():
        rows = _movielens_sampled() if log == "movielens_sampled" else _retail_sampled()
        pyarrow.csv.write_csv(rows, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return [
        "data=file",
        f"data.path={json.dumps(str(path))}",
        "data.label=rated",
        "data.split=random",
        f"data.ids=[{','.join(_DRAWN[log])}]",
    ]


def _retail_sampled() -> pa.Table:
    """Every fifth purchase, and each twice more with an item drawn evenly, as BARS has Frappe."""
    rows: Any = duckdb.execute(
        "SELECT CustomerID::INT customer, StockCode item, Country country, month(InvoiceDate) "
        '"month", dayofweek(InvoiceDate) weekday, hour(InvoiceDate) "hour" '
        "FROM read_csv(?, types={StockCode: VARCHAR}) WHERE CustomerID NOT NULL ORDER BY ALL",
        [f"{os.environ['RECSYS_DATA_DIR']}/online-retail/*.csv.gz"],
    ).to_arrow_table()
    rows = rows.take(np.tile(np.arange(0, len(rows), 5), 3))
    items, count = rows["item"].to_numpy().copy(), len(rows) // 3
    items[count:] = np.random.default_rng(0).choice(np.unique(items), 2 * count)
    rated = pa.array(np.repeat([1, 0, 0], count))
    return rows.set_column(1, "item", pa.array(items)).append_column("rated", rated)


def _movielens_sampled() -> pa.Table:
    """Each rating, and for each one a movie drawn evenly from those that its user never rated."""
    ratings = pyarrow.csv.read_csv(build_option("data", "movielens").located().path)
    users, movies = (ratings[name].to_numpy() for name in ("userId", "movieId"))
    random, catalog, drawn = np.random.default_rng(0), np.unique(movies), np.empty_like(movies)
    for user in np.unique(users):
        own = users == user
        drawn[own] = random.choice(np.setdiff1d(catalog, movies[own]), own.sum(), replace=False)
    columns = {"user": np.tile(users, 2), "movie": np.concatenate([movies, drawn])}
    return pa.table(columns | {"rated": np.repeat([1, 0], len(users))})


def write_arrays(settings: list[str], folder: Path) -> None:
    """The rows, ids and numbers that our side trains on. An id is its row plus 1, as 0 pads."""
    data = compose(settings).data
    assert isinstance(data, DataSettings)
    dataset = Dataset(prepare(data, progress=False))
    features, heights = dataset.features, {t.name: t.rows for t in dataset.features.tables}
    batches = {p: dataset.loader(p, dataset.rows(p), shuffle=False).batch(0) for p in SPLITS}
    arrays = {part: {"label": batch.labels[:, 0].numpy()} for part, batch in batches.items()}
    specs: dict[str, dict[str, Any]] = {}
    for place, feature in enumerate(features.ids):
        name, bags = f"id{place}", {p: batch.ids[feature.name] for p, batch in batches.items()}
        longest = max(int(bag.lengths().max()) for bag in bags.values())
        specs[name] = {
            "type": "categorical",
            "vocab_size": heights[feature.table] + 1,
            "padding_idx": 0,
        }
        if longest > 1:
            specs[name] |= {"type": "sequence", "max_len": longest}
            specs[name] |= {"feature_encoder": "layers.MaskedSumPooling()"}
        for part, bag in bags.items():
            padded = np.zeros((dataset.rows(part), longest), np.int64)
            padded[np.arange(longest) < bag.lengths().numpy()[:, None]] = bag.values().numpy() + 1
            arrays[part][name] = padded
    for place in range(len(features.numbers)):
        specs[f"number{place}"] = {"type": "numeric"}
        for part, batch in batches.items():
            arrays[part][f"number{place}"] = batch.numbers[:, place].numpy()
    folder.mkdir(parents=True, exist_ok=True)
    for part in SPLITS:
        np.savez(folder / f"{part}.npz", **arrays[part])  # type: ignore[arg-type]
    described = {"dataset_id": "log", "labels": ["label"], "features": [specs]}
    (folder / "features.json").write_text(json.dumps(described))
