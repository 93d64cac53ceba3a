"""`kind: cross`."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.declarations import Feature
from recsys.data.field import Field
from recsys.data.kinds.base import ID_KEYS, IdKind, RawIds
from recsys.errors import require

BETWEEN = "\x1f"


class Cross(IdKind):
    """One id for a combination of columns."""

    name, reads, keys = "cross", "id", ("columns", *ID_KEYS)

    def __init__(self, spec: Feature) -> None:
        super().__init__(spec)
        require(len(spec.columns) > 1, "columns", spec.columns, "name two or more columns")
        self.fields = [Field("id", column) for column in spec.columns]

    def ids(self, inputs: list[pa.Array]) -> RawIds:
        columns = [column.dictionary_decode() for column in inputs]
        return RawIds(pc.binary_join_element_wise(*columns, BETWEEN).dictionary_encode())

    def few_ids(self, rows: Iterable[tuple[Any, ...]]) -> Iterable[str]:
        return map(BETWEEN.join, rows)
