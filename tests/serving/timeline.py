"""A small log in order of time, and the exports that the tests of live events share."""

import json

import numpy as np

from recsys.cli import main

START, KNOWN = 1_700_000_000, 400
SMALL = ["device=cpu", "backend=portable", "embedding_dim=4", "trainer.batch_size=64"]


def _log():
    """Pairs of rows share a moment. The rows after the `KNOWN` ones have new users and items."""
    random, rows = np.random.default_rng(0), []
    for n in range(KNOWN + 60):
        user, item = random.integers([12, 50] if n < KNOWN else [15, 54]).tolist()
        stars = int(random.integers(1, 5)) + item % 2
        ids = {"user": f"u{user}", "item": f"i{item}"}
        rows.append(ids | {"when": START + n // 2 * 60, "price": item + 0.5, "stars": stars})
    return rows


LOG = _log()
LATER = LOG[KNOWN:]
ITEMS = [{"item": f"i{n}", "section": f"s{n % 3}", "grams": n * 1.5} for n in range(50)]


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def settings(folder):
    return [
        *("data=file", "data.user=user", "data.item=item", "data.time=when", "data.infer=false"),
        *("data.ids=[user,item,section]", "data.numbers=[price,grams]", "data.min_count=1"),
        f"data.joins=[{{path:{write(folder / 'items.jsonl', ITEMS)},key:item}}]",
        *SMALL,
    ]


def trained(tmp_path_factory, name):
    """The export of `ranker`, of the same run `tested` on the later rows, or of `towers`."""
    folder = tmp_path_factory.getbasetemp() / f"timeline-{name}"
    if not folder.exists():
        folder.mkdir()
        more = ["data.label=stars", "data.label_at_least=4", "data.label_delay=90s"]
        more = ["model=two_tower"] if name == "towers" else more
        if name == "tested":
            more.append(f"data.test_path={write(folder / 'later.jsonl', LATER)}")
        arguments = [
            *(*settings(folder), f"data.path={write(folder / 'log.jsonl', LOG[:KNOWN])}", *more),
            *("data.valid_fraction=0", "data.features.past={kind:history,max_length:5}"),
            *["data.test_fraction=0"] * (name != "tested"),
            *("trainer.max_steps=6", f"run_dir={folder}/run"),
        ]
        published = [f"export.path={folder}/export"] * (name != "towers")
        assert main(["train", *arguments, *published]) == 0
        indexed = ["export", f"{folder}/run", f"{folder}/export", "--device", "cpu", "--faiss"]
        assert published or main(indexed) == 0
    return folder / "export"
