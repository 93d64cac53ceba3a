"""The items whose vectors lie closest to one vector.

Scores are summed in float64 and compared as float32, and of equal ones the earlier item comes
first. That is the rule of recall and of `recsys recommend`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from recsys.errors import UserError
from recsys.serving.deltas import Changed
from recsys.serving.export import INDEX, NORMS, VECTORS

_RECALL_AT, _WANTED_RECALL = 10, 0.95
_RESCORED_AT_ONCE = 2**16
_GATHERED_SHARE = 5
"""Below one in so many, copying the allowed vectors is quicker than multiplying all."""
_MOST_SPARE = 4096
"""A shortlist's room for items that are left out. Where that is too little, all are searched."""


@dataclass(frozen=True)
class ItemVectors:
    """All items' vectors, and the search for the best of them."""

    vectors: np.ndarray
    """float32 [items, width], in the catalog's order."""
    norms: np.ndarray
    index: Any = None
    """FAISS's inverted lists, which shortlist items for the exact ranking."""

    @classmethod
    def of(cls, vectors: np.ndarray) -> "ItemVectors":
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        require_finite(norms, "item")
        return cls(vectors, norms)

    @classmethod
    def load(cls, folder: Path, indexed: bool) -> "ItemVectors":
        vectors, norms = (np.load(folder / name, mmap_mode="r") for name in (VECTORS, NORMS))
        index = None
        if indexed:
            faiss = require_faiss()
            index = faiss.read_index(
                str(folder / INDEX), faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY
            )
        return cls(np.asarray(vectors), np.asarray(norms), index)

    @classmethod
    def save(cls, folder: Path, count: int, chunks: Iterable[np.ndarray]) -> None:
        """Write the vectors of so many items, holding one chunk of them at a time."""
        norms: list[np.ndarray] = []
        with (folder / VECTORS).open("wb") as file:
            for chunk in chunks:
                if not norms:
                    header = npy.header_data_from_array_1_0(np.ascontiguousarray(chunk))
                    npy.write_array_header_1_0(file, header | {"shape": (count, chunk.shape[1])})
                norms.append(cls.of(chunk).norms)
                file.write(chunk.tobytes())
        np.save(folder / NORMS, np.concatenate(norms))

    def save_index(self, folder: Path, users: np.ndarray) -> dict[str, Any]:
        """Write an index, and return its facts.

        Half of the `users` choose how many lists a search reads, and the others measure that.
        """
        faiss = require_faiss()
        count, width = self.vectors.shape
        lists = max(1, min(round(math.sqrt(count)), count // 40))
        index = faiss.index_factory(width, f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
        index.train(self.vectors)
        index.add(self.vectors)
        nothing, indexed = np.zeros(0, np.int64), replace(self, index=index)
        exact = [(user, self.best(user, _RECALL_AT, nothing)[1][-1]) for user in users]

        def recall(some: list[tuple[np.ndarray, float]]) -> float:
            """By score, so that an item counts as found if one that ties with it is."""
            hits = [indexed.best(user, _RECALL_AT, nothing)[1] >= least for user, least in some]
            return float(np.concatenate(hits).mean())

        while index.nprobe < lists and recall(exact[::2]) < _WANTED_RECALL:
            index.nprobe = min(lists, math.ceil(1.4 * index.nprobe))
        faiss.write_index(index, str(folder / INDEX))
        rest = exact[1::2] or exact
        return {"lists": lists, "probes": index.nprobe, "users": len(rest), "recall": recall(rest)}

    def best(
        self,
        query: np.ndarray,
        k: int,
        left_out: np.ndarray,
        allowed: np.ndarray | None = None,
        cosine: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to `k` positions and their float32 dot products, or cosines.

        `allowed` is bool [items]. Those that are `left_out` aren't found either way.
        """
        if allowed is not None:
            allowed = allowed.copy()
            allowed[left_out], left_out = False, left_out[:0]
        if cosine:
            query = query.astype(np.float64) / (np.linalg.norm(query.astype(np.float64)) or 1)
        chosen = np.zeros(0, np.int64)
        least, most = self._norm_range
        if self.index is not None and not (cosine and least < 0.999 * most):
            count = min(k + min(len(left_out), _MOST_SPARE), len(self.vectors))
            found = self._shortlist(query.astype(np.float32), count, allowed)
            chosen = np.setdiff1d(found[found >= 0], left_out)
        if len(chosen) < k:
            chosen = self._contenders(query.astype(np.float32), k, left_out, allowed, cosine)
        scores = np.empty(len(chosen), np.float32)
        for start in range(0, len(chosen), _RESCORED_AT_ONCE):
            some = self.vectors[chosen[start : start + _RESCORED_AT_ONCE]].astype(np.float64)
            lengths = np.linalg.norm(some, axis=1).clip(1e-30) if cosine else 1
            scores[start : start + len(some)] = some @ query.astype(np.float64) / lengths
        order = np.argsort(-scores, kind="stable")[:k]
        return chosen[order], scores[order]

    def along(self, vector: np.ndarray) -> np.ndarray:
        """The positions whose cosine with `vector` is 1, but for rounding."""
        return np.flatnonzero(
            self.vectors @ vector >= 0.99999 * np.linalg.norm(vector) * self.norms
        )

    def _shortlist(self, query: np.ndarray, count: int, allowed: np.ndarray | None) -> np.ndarray:
        """The fewer are `allowed`, the more lists are read.

        It is empty where those would hold more items than are allowed, as exact search is quicker.
        """
        if allowed is None:
            return self.index.search(query[None], count)[1][0]
        share = max(int(np.count_nonzero(allowed)), 1) / len(allowed)
        if (probes := round(self.index.nprobe / share)) >= share * self.index.nlist:
            return np.zeros(0, np.int64)
        faiss, bits = require_faiss(), np.packbits(allowed, bitorder="little")
        selector = faiss.IDSelectorBitmap(bits)
        options = faiss.SearchParametersIVF(sel=selector, nprobe=probes)
        return self.index.search(query[None], count, params=options)[1][0]

    def _contenders(
        self,
        query: np.ndarray,
        k: int,
        left_out: np.ndarray,
        allowed: np.ndarray | None,
        cosine: bool,
    ) -> np.ndarray:
        """Ascending: all that float32's rounding may have kept out of the best `k`."""
        among: Any = slice(None) if allowed is None else np.flatnonzero(allowed)
        if allowed is not None and _GATHERED_SHARE * len(among) < len(allowed):
            rough = self.vectors.take(among, 0) @ query
        else:
            rough = (self.vectors @ query)[among]
        if cosine:
            rough /= np.maximum(self.norms[among], 1e-30)
        rough[left_out] = -np.inf
        longest = 2.0 if cosine else self._norm_range[1]
        error = (len(query) + 1) * np.finfo(np.float32).eps * np.linalg.norm(query) * longest
        last = np.partition(rough, -k)[-k] if k < len(rough) else -np.inf
        found = np.flatnonzero((rough >= last - 2 * error) & (rough > -np.inf))
        return found if allowed is None else among[found]

    @cached_property
    def _norm_range(self) -> tuple[float, float]:
        return float(self.norms.min(initial=np.inf)), float(self.norms.max(initial=0))


@dataclass(frozen=True)
class CurrentVectors:
    """An export's item vectors, and those of the items that were added or changed since.

    The newer ones are searched exactly, beside any index of the stored ones.
    """

    stored: ItemVectors
    positions: np.ndarray
    """Of the `newer` vectors in the catalog, ascending."""
    newer: ItemVectors

    @classmethod
    def of(cls, stored: ItemVectors) -> "CurrentVectors":
        return cls(stored, np.zeros(0, np.int64), ItemVectors.of(stored.vectors[:0]))

    def changed(self, positions: np.ndarray, vectors: np.ndarray) -> "CurrentVectors":
        # One item with an absurd value must not stop all recommendations.
        vectors = np.where(
            np.isfinite(np.einsum("ij,ij->i", vectors, vectors))[:, None], vectors, 0
        )
        stored = self.stored.vectors
        differs = (positions >= len(stored)) | np.isin(positions, self.positions)
        differs |= ~np.isclose(stored.take(positions, 0, mode="clip"), vectors, 1e-6, 1e-7).all(1)
        if not differs.any():
            return self
        new = Changed(positions[differs], vectors[differs])
        positions, vectors = Changed(self.positions, self.newer.vectors).then(new)
        return CurrentVectors(self.stored, positions, ItemVectors.of(vectors))

    def __len__(self) -> int:
        return max(len(self.stored.vectors), int(self.positions.max(initial=-1)) + 1)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """float32 [positions, width]. An item that has no vector yet gets zeros."""
        found = self.stored.vectors.take(positions, 0, mode="clip")
        found[positions >= len(self.stored.vectors)] = 0
        if len(self.positions):
            places = self.positions.searchsorted(positions)
            is_newer = self.positions.take(places, mode="clip") == positions
            found[is_newer] = self.newer.vectors[places[is_newer]]
        return found

    @cached_property
    def whole(self) -> np.ndarray:
        """float32 [items, width], read-only."""
        vectors = self.stored.vectors.view()
        if len(self.positions):
            vectors = np.pad(vectors, ((0, len(self) - len(vectors)), (0, 0)))
            vectors[self.positions] = self.newer.vectors
        vectors.flags.writeable = False
        return vectors

    def along(self, vector: np.ndarray) -> np.ndarray:
        stored = np.setdiff1d(self.stored.along(vector), self.positions)
        return np.append(stored, self.positions[self.newer.along(vector)])

    def best(
        self,
        query: np.ndarray,
        k: int,
        left_out: np.ndarray,
        allowed: np.ndarray | None = None,
        cosine: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `ItemVectors.best`. Items beyond the end of `allowed` aren't allowed."""
        outdated, stored = np.append(left_out, self.positions), len(self.stored.vectors)
        old = new = None
        if allowed is not None:
            allowed = np.append(allowed, np.zeros(max(len(self) - len(allowed), 0), bool))
            old, new = allowed[:stored], allowed[self.positions]
        found = self.stored.best(query, k, outdated[outdated < stored], old, cosine)
        if not len(self.positions):
            return found
        left_out = np.flatnonzero(np.isin(self.positions, left_out))
        more = self.newer.best(query, k, left_out, new, cosine)
        items, scores = np.append(found[0], self.positions[more[0]]), np.append(found[1], more[1])
        order = np.lexsort((items, -scores))[:k]
        return items[order], scores[order]


def require_faiss() -> Any:
    """Import FAISS, or say how to install it."""
    try:
        import faiss
    except ImportError:
        raise UserError("An approximate index needs FAISS. Run: pip install faiss-cpu") from None
    return faiss


def describe_index(facts: dict[str, Any]) -> str:
    """Say in a sentence how much an index reads and finds."""
    return (
        f"FAISS reads {facts['probes']:,} of {facts['lists']:,} lists of items, and finds "
        f"{facts['recall']:.1%} of the exact top {_RECALL_AT}, over {facts['users']:,} users."
    )


def require_finite(values: np.ndarray, role: str) -> None:
    """Refuse a user's or an item's vectors if they are not finite."""
    if not np.isfinite(values).all():
        raise UserError(
            f"The model's {role} vectors are not finite, so items can't be ranked. Start a new run "
            "with a lower optimizer.lr or dense_optimizer.lr."
        )
