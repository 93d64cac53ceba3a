"""Arrays and tables in files, for what grows with the log."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from recsys.data.array_files import mapped, open_arrow, write_arrow

_PIECE_ROWS = 2**20


def pieces(rows: int) -> Iterator[slice]:
    """Slices of bounded size that cover so many rows."""
    return (slice(at, min(at + _PIECE_ROWS, rows)) for at in range(0, rows, _PIECE_ROWS))


def array_on_disk(arrays: Iterable[np.ndarray], dtype: DTypeLike, scratch: Path) -> np.ndarray:
    """One after another, flat and read-only."""
    with (file := scratch / uuid4().hex).open("wb") as stream:
        for array in arrays:
            stream.write(np.ascontiguousarray(array, dtype).data)
    return mapped(file, np.dtype(dtype))


def flags_on_disk(rows: int, scratch: Path) -> np.ndarray:
    """All false, to be set."""
    return np.asarray(np.memmap(scratch / uuid4().hex, bool, "w+", shape=rows + 1))[:rows]


def table_on_disk(tables: Iterable[pa.Table], schema: pa.Schema, scratch: Path) -> pa.Table:
    """The tables end to end, written to a scratch file and mapped."""
    return open_arrow(write_arrow(scratch / uuid4().hex, schema, tables)).read_all()
