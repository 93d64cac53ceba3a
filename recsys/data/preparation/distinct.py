"""About how many distinct ids a growing table will meet, in constant memory."""

import numpy as np

from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.key_index import keys_of
from recsys.data.schema import Schema

_KEPT = 4096


class DistinctIds:
    """From the smallest keys (Bar-Yossef et al., 2002): exact up to 4,096, then within 5%."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.smallest = {table: np.zeros(0, np.uint64) for table in schema.growing}

    def add(self, parsed: Parsed) -> None:
        for name, how in self._schema.looked_up.items():
            if (table := self._schema.table_of(name)) in self.smallest:
                ids = how.ids([parsed[it] for it in how.fields]).ids
                self.extend(table, keys_of(ids.dictionary).view(np.uint64))

    def extend(self, table: str, keys: np.ndarray) -> None:
        self.smallest[table] = np.union1d(self.smallest[table], keys)[:_KEPT]

    def counts(self) -> dict[str, int]:
        return {
            table: len(keys) if len(keys) < _KEPT else (_KEPT - 1) * 2**64 // int(keys[-1])
            for table, keys in self.smallest.items()
        }
