"""The items whose vectors lie closest to one vector.

Scores are summed in float64 and compared as float32, and of equal ones the earlier item comes
first. That is the rule of recall and of `recsys recommend`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from recsys.errors import UserError
from recsys.serving.export import NORMS, VECTORS

_RESCORED_AT_ONCE = 2**16
_MOST_SPARE = 4096
"""A shortlist's room for items that are left out. Where that is too little, all are searched."""

Shortlist = Callable[[np.ndarray, int], np.ndarray]
"""From a vector and a count to the positions of about the best so many items."""


@dataclass(frozen=True)
class ItemVectors:
    """All items' vectors, and the search for the best of them."""

    vectors: np.ndarray
    """float32 [items, width], in the catalog's order."""
    norms: np.ndarray
    shortlist: Shortlist | None = None

    @classmethod
    def of(cls, vectors: np.ndarray) -> "ItemVectors":
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        require_finite(norms, "item")
        return cls(vectors, norms)

    @classmethod
    def load(cls, folder: Path, shortlist: Shortlist | None) -> "ItemVectors":
        vectors, norms = (np.load(folder / name, mmap_mode="r") for name in (VECTORS, NORMS))
        return cls(np.asarray(vectors), np.asarray(norms), shortlist)

    def save(self, folder: Path) -> None:
        np.save(folder / VECTORS, self.vectors)
        np.save(folder / NORMS, self.norms)

    def best(
        self, query: np.ndarray, k: int, left_out: np.ndarray, cosine: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to `k` positions and their float32 dot products, or cosines."""
        if cosine:
            query = query.astype(np.float64) / (np.linalg.norm(query.astype(np.float64)) or 1)
        chosen = np.zeros(0, np.int64)
        least, most = self._norm_range
        if self.shortlist and not (cosine and least < 0.999 * most):
            found = self.shortlist(query.astype(np.float32), k + min(len(left_out), _MOST_SPARE))
            chosen = np.setdiff1d(found, left_out)
        if len(chosen) < k:
            chosen = self._contenders(query.astype(np.float32), k, left_out, cosine)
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

    def _contenders(
        self, query: np.ndarray, k: int, left_out: np.ndarray, cosine: bool
    ) -> np.ndarray:
        """Ascending: all that float32's rounding may have kept out of the best `k`."""
        rough = self.vectors @ query
        if cosine:
            rough /= np.maximum(self.norms, 1e-30)
        rough[left_out] = -np.inf
        longest = 2.0 if cosine else self._norm_range[1]
        error = (len(query) + 1) * np.finfo(np.float32).eps * np.linalg.norm(query) * longest
        last = np.partition(rough, -k)[-k] if k < len(rough) else -np.inf
        return np.flatnonzero((rough >= last - 2 * error) & (rough > -np.inf))

    @cached_property
    def _norm_range(self) -> tuple[float, float]:
        return float(self.norms.min(initial=np.inf)), float(self.norms.max(initial=0))


def require_finite(values: np.ndarray, role: str) -> None:
    """Refuse a user's or an item's vectors if they are not finite."""
    if not np.isfinite(values).all():
        raise UserError(
            f"The model's {role} vectors are not finite, so items can't be ranked. Start a new run "
            "with a lower optimizer.lr or dense_optimizer.lr."
        )
