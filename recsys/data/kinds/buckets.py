"""`kind: buckets`."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.arrays import floats
from recsys.data.kinds.base import BinnedKind
from recsys.data.kinds.number import NumberSummary


class Buckets(BinnedKind):
    """The row of a number's quantile bucket."""

    name, reads, keys = "buckets", "number", ("column", "buckets")

    def fit(self, summary: NumberSummary) -> list[float]:
        """The lowest value of each bucket but the first."""
        buckets = self.spec.buckets
        values, counts = np.unique(np.concatenate(summary.sample), return_counts=True)
        if len(values) <= buckets:
            return values[1:].tolist()
        # A very common value, such as zero, would use up many quantiles; count it as one bucket.
        shares = counts.astype(float)
        for _ in range(100):
            shares = np.minimum(shares, shares.sum() / buckets)
        bucket = np.floor((np.cumsum(shares) - shares / 2) / shares.sum() * buckets)
        return values[1:][np.diff(bucket) > 0].tolist()

    def bin_names(self, edges: list[float]) -> list[str]:
        between = (f"{low:.8g} to under {high:.8g}" for low, high in pairwise(edges))
        return [f"under {edges[0]:.8g}", *between, f"from {edges[-1]:.8g}"] if edges else ["any"]

    def rows(self, values: pa.Array, edges: np.ndarray) -> np.ndarray:
        return _rows(floats(values), edges)

    def few_rows(self, values: list[Any], edges: np.ndarray) -> list[int]:
        return _rows(np.array(values), edges).tolist()


def _rows(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(
        np.isnan(values), 0, edges.searchsorted(values.astype(edges.dtype), "right") + 1
    )
