"""Arrow tables and NumPy arrays in files, which are mapped and not loaded."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.storage import Address
from recsys.storage.moving import arrow_file


def write_arrow(path: Path, schema: pa.Schema, rows: Iterable[pa.RecordBatch | pa.Table]) -> Path:
    """Write an Arrow file, on a disk or in a store."""
    with path.open("wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        for some in rows:
            writer.write(some)
    return path


def write_table(table: pa.Table, file: Path) -> None:
    """Write one table as an Arrow file."""
    write_arrow(file, table.schema, [table])


def open_arrow(path: Path) -> pa.ipc.RecordBatchFileReader:
    """Open an Arrow file. On a disk it is mapped, so only the columns that are used are read."""
    return pa.ipc.open_file(
        arrow_file(path) if isinstance(path, Address) else pa.memory_map(bytes(path))
    )


def read_table(file: Path) -> pa.Table:
    """Map an Arrow file that has no checksum, and read all of it to check its form."""
    table = open_arrow(file).read_all()
    table.validate(full=True)
    return table


def mapped(file: Path, dtype: np.dtype) -> np.ndarray:
    """A file of bare values as a read-only array."""
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)
