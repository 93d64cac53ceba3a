"""The exports that the server's tests share, made once in each process."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recsys import Scorer
from recsys.cli import main

RELEASED = Path(__file__).parents[1] / "released" / "shop"
CONTEXT = {"user": "013", "shown_at": "2024-03-20 00:04:51", "marché": "été", "zone": 105}
ROWS = [
    {"item": "i6", "price": 30.6, "tags": ["b", "e"]},
    {"item": "i28", "price": 20.82, "tags": ["c"]},
    {"item": "new", "price": None, "tags": []},
]
BODY = {"context": CONTEXT, "rows": ROWS}


def exported(tmp_path_factory, name):
    """`ranking` and `warm` are DINs, `towers` retrieves, and `tasks` has two labels."""
    folder = tmp_path_factory.getbasetemp() / f"served-{name}"
    if not folder.exists():
        export(_train_tasks(tmp_path_factory.mktemp(name)) if name == "tasks" else name, folder)
    return folder


def export(run, folder, *flags):
    assert main(["export", str(RELEASED / run), str(folder), "--device", "cpu", *flags]) == 0


def copy_of(tmp_path_factory, name, folder):
    return shutil.copytree(exported(tmp_path_factory, name), folder)


def scores_of(folder):
    return Scorer.load(folder).score(ROWS, context=CONTEXT).tolist()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def _train_tasks(folder):
    random, rows = np.random.default_rng(0), 200
    log = {
        "user": random.integers(9, size=rows),
        "item": [f"i{n}" for n in random.integers(9, size=rows)],
        "day": [f"{day}/01/2024" for day in random.integers(13, 29, size=rows)],
        "tags": [["a", "b"][:n] for n in random.integers(1, 3, size=rows)],
        "price": random.normal(size=rows),
        "clicked": random.integers(2, size=rows),
        "minutes": random.random(rows),
    }
    log["strengths"] = [random.random(len(tags)).tolist() for tags in log["tags"]]
    pq.write_table(pa.table(log), folder / "log.parquet")
    data = [
        *("data=file", f"data.path={folder}/log.parquet", "data.infer=false", "data.time=day"),
        *("data.user=user", "data.item=item", "data.ids=[user,item]", "data.numbers=[price]"),
        *("data.features.tags.kind=list", "data.features.tags.weights=strengths"),
        *("data.labels.clicked.kind=binary", "data.labels.minutes.kind=regression"),
    ]
    small = ["device=cpu", "backend=portable", "embedding_dim=4", "trainer.batch_size=32"]
    short = ["model=mmoe", "trainer.max_steps=3", f"run_dir={folder}/run"]
    assert main(["train", *data, *small, *short]) == 0
    return folder / "run"
