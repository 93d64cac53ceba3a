"""Single rows of a table that FBGEMM keeps in unified memory, behind a cache on the GPU."""

from typing import Any

import torch
from torch import Tensor


class CachedWeights:
    """A row that is in the cache is read and written there, and any other in unified memory.

    That is what FBGEMM's own kernels do. The cache writes a row back when it evicts it.
    """

    def __init__(self, module: Any, feature: int, weights: Tensor) -> None:
        """`weights` is the unified memory of the table that serves `feature`."""
        self._module, self._weights = module, weights
        self._first = module.cache_hash_size_cumsum[feature]

    def take(self, rows: Tensor) -> Tensor:
        slots, cached = self._find(rows)
        # Rows that the cache holds all read row 0, which spares the bus.
        uncached = self._weights[rows.masked_fill(cached, 0)]
        return torch.where(cached[:, None], self._cache[slots.clamp(min=0)], uncached)

    def put(self, rows: Tensor, values: Tensor) -> None:
        if len(rows):
            slots, cached = self._find(rows)
            _put_where(cached, self._cache, slots, values)
            _put_where(~cached, self._weights, rows, values)

    @property
    def _cache(self) -> Tensor:
        return self._module.lxu_cache_weights[:, : self._weights.shape[1]]

    def _find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        slots = torch.ops.fbgemm.lxu_cache_lookup(
            rows + self._first, self._module.lxu_cache_state, self._module.total_cache_hash_size
        )
        return slots.long(), slots >= 0


def _put_where(chosen: Tensor, array: Tensor, rows: Tensor, values: Tensor) -> None:
    """`array[rows[chosen]] = values[chosen]`, without the wait that a mask costs.

    The other rows repeat one chosen write; with none, they write row 0 back as it is.
    """
    one = chosen.byte().argmax(0, keepdim=True)
    spare_row = torch.where(chosen[one], rows[one], 0)
    spare_value = torch.where(chosen[one, None], values[one], array[:1])
    array[torch.where(chosen, rows, spare_row)] = torch.where(chosen[:, None], values, spare_value)
