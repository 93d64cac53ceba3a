"""Telling the row of sums that a spreadsheet has under its rows."""

import re
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import BadCells
from recsys.data.cells.numbers import numbers
from recsys.data.column_format import ColumnFormat
from recsys.data.readers.records import records
from recsys.data.readers.sniff import Layout

_TITLE = re.compile(
    r"(?i)\W*(?:(?:grand |sub)?tota+l(?:s|e| g.n.ral| general| geral)?|sum|summ?[ae]|som+[ae]"
    r"|gesamt\w*|итого|合计|合計)\W*"
)
TAIL_BYTES = 2**18
_MOST_COLUMNS = 50


def size_of_total(tail: bytes, layout: Layout) -> int:
    """The bytes that the last row takes if it holds sums of the rows above it, and else 0."""
    start = tail.rstrip(b' \n"' + layout.delimiter.encode()).rfind(b"\n") + 1
    last = next(records(tail[start:].decode(errors="ignore"), layout.delimiter), None)
    if last is None or len(last.cells) != len(layout.names):
        return 0
    is_titled = any(map(_TITLE.fullmatch, last.cells[: layout.index_width + 2]))
    if not is_titled and last.cells[0].strip():
        return 0
    found = records(tail[:start].decode(errors="ignore"), layout.delimiter)
    rows = [row.cells for row in found if len(row.cells) == len(last.cells)]
    rows = [cells for cells in rows if not any(map(_TITLE.fullmatch, cells[:3]))]
    filled = (column for column in zip(*rows, last.cells, strict=True) if column[-1])
    for column in islice(filled, _MOST_COLUMNS):
        with suppress(BadCells):
            read = numbers(pa.array(column), ColumnFormat(file_decimal=layout.decimal_hint))
            values = np.nan_to_num(read.to_numpy(zero_copy_only=False))
            above, total = values[:-1], values[-1]
            # Under a title, the sum may also be of rows before the tail.
            exceeds = is_titled and total > np.abs(above).sum()
            enough = np.count_nonzero(above) >= (2 if is_titled else 10)
            if enough and total and (exceeds or np.isclose(total, above.sum())):
                return len(tail) - start
    return 0
