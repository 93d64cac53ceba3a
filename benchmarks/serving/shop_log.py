"""A generated shop's log for `benchmarks.serving.latency`, and requests that look like its rows."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

START = 1_700_000_000
CATEGORIES, BRANDS = 200, 2000


def _ids(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def write_shop(folder: Path, rows: int, users: int, items: int, history: bool) -> list[str]:
    """Every user has a row, and likes one category. Returns the settings that read the files."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    user = random.permutation(rows) % users
    liked = random.random(rows) < 0.5
    item = random.integers(items, size=rows)
    item = np.where(liked, (item - item % CATEGORIES + user % CATEGORIES) % items, item)
    log = {
        "user": _ids("u", user),
        "item": _ids("i", item),
        "time": START + np.arange(rows),
        "device": _ids("d", random.integers(3, size=rows)),
        "position": random.integers(1, 30, rows),
        "clicked": random.random(rows) < 0.1 + 0.3 * liked,
    }
    catalog = {
        "item": _ids("i", np.arange(items)),
        "category": _ids("c", np.arange(items) % CATEGORIES),
        "brand": _ids("b", random.integers(BRANDS, size=items)),
        "price": random.lognormal(3, 1, items).round(2),
    }
    parquet.write_table(pa.table(log), folder / "log.parquet")
    parquet.write_table(pa.table(catalog), folder / "items.parquet")
    return [
        *("data=file", f"data.path={folder}/log.parquet", "data.label=clicked", "data.infer=false"),
        *("data.user=user", "data.item=item", "data.time=time", "data.min_count=1"),
        *("data.ids=[device,category,brand]", "data.numbers=[position,price]"),
        f"data.joins=[{{path:{folder}/items.parquet,key:item}}]",
        "data.features.hour={kind:hour,column:time}",
        *["data.features.last_clicks={kind:history,max_length:50}"] * history,
        *("data.valid_fraction=0", "data.test_fraction=0", "device=cpu"),
    ]


def requests(count: int, candidates: int, users: int, items: int) -> list[dict[str, Any]]:
    """As bodies of POST /score."""
    random = np.random.default_rng(1)
    return [
        {
            "context": {"user": f"u{random.integers(users)}", "time": 2 * START, "device": "d1"},
            "rows": [
                {"item": f"i{item}", "position": place % 30}
                for place, item in enumerate(random.integers(items, size=candidates))
            ],
        }
        for _ in range(count)
    ]


def with_histories(bodies: list[dict[str, Any]], items: int) -> list[dict[str, Any]]:
    """Each context also gives 50 last clicks, in place of the stored ones."""
    clicks = np.random.default_rng(3).integers(items, size=(len(bodies), 50))
    return [
        body | {"context": body["context"] | {"last_clicks": [f"i{item}" for item in its]}}
        for body, its in zip(bodies, clicks, strict=True)
    ]


def events(count: int, size: int, after: int, users: int, items: int) -> list[dict[str, Any]]:
    """As bodies of POST /events, which follow a log of `after` rows."""
    random, rows = np.random.default_rng(2), []
    drawn = random.integers([users, items, 30, 4], size=(count * size, 4)).tolist()
    for time, (user, item, position, outcome) in enumerate(drawn, START + after):
        ids = {"user": f"u{user}", "item": f"i{item}", "device": "d1"}
        rows.append(ids | {"time": time, "position": position, "clicked": int(outcome == 0)})
    return [{"rows": rows[start : start + size]} for start in range(0, len(rows), size)]


def as_columns(body: dict[str, Any], shared: bool) -> list[dict[str, Any]]:
    """The arguments of `Scorer.score`: with a context if `shared`, else all in columns."""
    columns = {name: [row[name] for row in body["rows"]] for name in body["rows"][0]}
    if shared:
        return [columns, body["context"]]
    return [columns | {name: [it] * len(body["rows"]) for name, it in body["context"].items()}]
