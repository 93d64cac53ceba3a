"""Raw cells as lists of numbers of one length."""

import numpy as np
import pyarrow as pa

from recsys.data.arrays import list_lengths, offsets_of
from recsys.data.cells.chunk import refuse
from recsys.data.cells.numbers import numbers
from recsys.data.cells.respelling import with_separator
from recsys.data.cells.values import lists
from recsys.data.column_format import ColumnFormat


def number_lists(cells: pa.Array, separator: str, form: ColumnFormat) -> pa.Array:
    """Each cell as a list of numbers, of any length."""
    cells = with_separator(cells, separator, form)
    return lists(cells, separator, form, lambda items: numbers(items, form))


def vectors(cells: pa.Array, separator: str, width: int, form: ColumnFormat) -> pa.Array:
    """Lists of float32. That of a missing vector, or of one whose numbers all are, is empty."""
    found = number_lists(cells, separator, form)
    lengths = list_lengths(found)
    if (uneven := (lengths != width) & (lengths > 0)).any():
        refuse(uneven, f"has a length of {lengths[uneven][0]:,}, and its vectors have {width:,}.")
    values = found.flatten().to_numpy(zero_copy_only=False).astype(np.float32).reshape(-1, width)
    gaps = np.zeros(len(found), np.int64)
    gaps[lengths > 0] = np.isnan(values).sum(axis=1)
    refuse((gaps > 0) & (gaps < width), "is a vector with a missing number.")
    values = values[gaps[lengths > 0] == 0] if gaps.any() else values
    return pa.LargeListArray.from_arrays(offsets_of(lengths - gaps), values.ravel())
