"""Refusing a list that arrives with another separator than the one that it was trained with."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags
from recsys.data.cells.chunk import BadCells, Chunk
from recsys.data.cells.values import OTHER_SEPARATOR
from recsys.data.column_format import ColumnFormat
from recsys.data.encoder.transforms import Transforms
from recsys.errors import UserError


def require_separators(fitted: Transforms, chunk: Chunk) -> None:
    """Text such as `red,big` is refused if it is no known id, and two of its pieces are."""
    for name, spec in fitted.schema.id_features.items():
        field = next(iter(spec.how.fields), None)
        if not field or field.kind != "list" or field.column not in chunk.table.column_names:
            continue
        cells, table = chunk.column(field.column), fitted.schema.table_of(name)
        # Lists that were stored as such are split at every mark that no item held.
        stored = fitted.schema.formats.get(field.column, ColumnFormat()).separators is not None
        is_text = cells.type in (pa.string(), pa.large_string())
        if stored or not is_text or not fitted.may_lack_ids(table):
            continue
        split = pc.match_substring_regex(cells, rf"^\s*[\[{{(]|{re.escape(field.separator)}")
        marked = pc.match_substring_regex(cells, OTHER_SEPARATOR.pattern)
        for cell in pc.unique(cells.filter(pc.and_not(marked, split))).to_pylist():
            pieces = OTHER_SEPARATOR.split(cell, maxsplit=16)
            whole, *rows = fitted.rows_of_few(table, map(str.strip, [cell, *pieces]))
            if not whole and len(rows) - rows.count(0) > 1:
                error = BadCells(
                    flags(pc.equal(cells, cell)),
                    f"looks like several ids, but this column's separator is {field.separator!r}. "
                    "Use that, or a list in square brackets.",
                )
                error.column = field.column
                raise UserError(error.message(chunk))
