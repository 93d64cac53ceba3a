"""FAISS's inverted lists over the item vectors, which shortlist items for the exact ranking."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recsys.errors import UserError
from recsys.serving.export import INDEX
from recsys.serving.search import ItemVectors, Shortlist

RECALL_AT = 10
WANTED_RECALL = 0.95


def require_faiss() -> Any:
    """Import FAISS, or say how to install it."""
    try:
        import faiss
    except ImportError:
        raise UserError("An approximate index needs FAISS. Run: pip install faiss-cpu") from None
    return faiss


def write_index(folder: Path, items: ItemVectors, users: np.ndarray) -> dict[str, Any]:
    """Write the items' index, and return its facts.

    Half of the `users` choose how many lists a search reads, and the others measure that.
    """
    faiss = require_faiss()
    count, width = items.vectors.shape
    lists = max(1, min(round(math.sqrt(count)), count // 40))
    index = faiss.index_factory(width, f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
    index.train(items.vectors)
    index.add(items.vectors)
    nothing = np.zeros(0, np.int64)
    exact = [items.best(user, RECALL_AT, nothing)[1] for user in users]
    indexed = replace(items, shortlist=partial(_shortlist, index))

    def recall(chosen: slice) -> float:
        """By score, so that an item counts as found if one that ties with it is."""
        pairs = zip(users[chosen], exact[chosen], strict=True)
        hits = [indexed.best(user, RECALL_AT, nothing)[1] >= best[-1] for user, best in pairs]
        return float(np.concatenate(hits).mean())

    while index.nprobe < lists and recall(slice(0, None, 2)) < WANTED_RECALL:
        index.nprobe = min(lists, math.ceil(1.4 * index.nprobe))
    faiss.write_index(index, str(folder / INDEX))
    measured = slice(min(1, len(users) - 1), None, 2)
    facts = {"lists": lists, "probes": index.nprobe, "users": len(users[measured])}
    return facts | {"recall": recall(measured)}


def read_index(folder: Path) -> Shortlist:
    """Map an export's index, and return its search."""
    faiss = require_faiss()
    flags = faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY
    return partial(_shortlist, faiss.read_index(str(folder / INDEX), flags))


def describe_index(facts: dict[str, Any]) -> str:
    """Say in a sentence how much an index reads and finds."""
    return (
        f"FAISS reads {facts['probes']:,} of {facts['lists']:,} lists of items, and finds "
        f"{facts['recall']:.1%} of the exact top {RECALL_AT}, over {facts['users']:,} users."
    )


def _shortlist(index: Any, query: np.ndarray, count: int) -> np.ndarray:
    found = index.search(query[None], min(count, index.ntotal))[1][0]
    return found[found >= 0]
