"""The key under which each counter counts a row."""

from collections.abc import Mapping
from itertools import compress
from operator import mul
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from recsys.data.encoder.fields import Parsed
from recsys.data.engine import quick_hash
from recsys.data.field import Field
from recsys.data.schema import Schema
from recsys.data.shuffle import random_bits

KEY_BITS = 56
"""The bits above these say whose counter a key is."""
NOBODY = np.uint64(0)
_EMPTY = xxh3_64_intdigest(b"")


class CounterKeys:
    """Gives rows a key for each counter, from their ids."""

    def __init__(self, schema: Schema) -> None:
        by = [spec.how.fields for spec in schema.counters.values()]
        self.fields: list[Field] = list(dict.fromkeys(field for its in by for field in its))
        self._uses = np.array([[field in its for its in by] for field in self.fields])
        factors = random_bits(0, np.arange(1, self._uses.size + 1)) | np.uint64(1)
        self._factors = factors.reshape(self._uses.shape) * self._uses
        self._marks = np.arange(len(by), dtype=np.uint64) << np.uint64(KEY_BITS)

    def of_parsed(self, parsed: Parsed) -> np.ndarray:
        """uint64 [rows, counters], with 0 where an id is missing."""
        ids = (parsed[field] for field in self.fields)
        hashes = [quick_hash(it.dictionary).take(it.indices.to_numpy()) for it in ids]
        return self._combined(np.array(hashes).T)

    def of_values(self, values: Mapping[Field, list[Any]], count: int) -> np.ndarray:
        """`of_parsed` for a request's ids, of which one may stand for all rows."""
        hashes = np.empty((len(self.fields), count), np.uint64)
        for field, its in zip(self.fields, hashes, strict=True):
            ids = map(str.encode, values.get(field) or [""])
            its[:] = np.fromiter(map(xxh3_64_intdigest, ids), np.uint64)
        return self._combined(hashes.T)

    def of_row(self, values: Mapping[Field, list[Any]]) -> list[int]:
        """`of_values` for one row."""
        ids = [values.get(field, [""])[0] for field in self.fields]
        hashes, keys = [xxh3_64_intdigest(it.encode()) for it in ids], []
        for counter, factors in enumerate(self._factors.T.tolist()):
            key = sum(map(mul, hashes, factors)) % 2**64 >> 64 - KEY_BITS | counter << KEY_BITS
            keys.append(key if all(compress(ids, factors)) else 0)
        return keys

    def _combined(self, hashes: np.ndarray) -> np.ndarray:
        keys = hashes @ self._factors >> np.uint64(64 - KEY_BITS) | self._marks
        keys[(hashes == _EMPTY) @ self._uses] = NOBODY
        return keys
