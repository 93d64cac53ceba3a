"""A feature kind that the package doesn't have."""

import numpy as np

from recsys.data.arrays import floats
from recsys.data.kinds.base import BinnedKind


class Side(BinnedKind):
    """Whether a number lies above the training split's median."""

    name, reads = "side", "number"

    def fit(self, summary):
        return [float(np.median(np.concatenate(summary.sample)))]

    def bin_names(self, edges):
        return [f"up to {edges[0]}", "above"]

    def rows(self, values, edges):
        return np.array(self.few_rows(floats(values), edges))

    def few_rows(self, values, edges):
        return [0 if np.isnan(it) else 1 + int(it > edges[0]) for it in values]
