"""Ids that a vocabulary keeps however rare they are, because a file has vectors for them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from recsys.data.cache import content_digest
from recsys.data.cells.chunk import BadCells
from recsys.data.cells.values import spell_ids
from recsys.data.column_format import ColumnFormat
from recsys.data.settings import Reading
from recsys.errors import UserError
from recsys.storage.copies import local_file


@dataclass(frozen=True)
class IdColumn:
    """Of a Parquet file."""

    path: Path
    column: str

    def digest(self) -> list[str]:
        return [content_digest([self.path]), self.column]

    def ids(self, reading: Reading) -> pa.Array:
        try:
            with parquet.ParquetFile(local_file(self.path)) as file:
                raw = file.read([self.column])[self.column].combine_chunks()
            ids = pc.unique(spell_ids(raw, ColumnFormat(reading=reading)))
        except BadCells as error:
            raise UserError(f"{self.path}: {raw[int(error.bad.argmax())]} {error}") from None
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{self.path} can't be read as vectors: {error}") from None
        return ids.filter(pc.not_equal(ids, ""))


PinnedOf = Callable[[str], list[IdColumn]]
"""From a table's name."""
