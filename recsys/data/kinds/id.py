"""`kind: id`."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from recsys.data.kinds.base import IdKind, RawIds


class Id(IdKind):
    """One row of a table for the cell's text."""

    name, reads = "id", "id"

    def ids(self, inputs: list[pa.Array]) -> RawIds:
        return RawIds(inputs[0])

    def few_ids(self, rows: Iterable[tuple[Any, ...]]) -> Iterable[str]:
        return [id_ for (id_,) in rows]
