"""Arrays and parsed rows in files, for what grows with the log."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from recsys.data.encode.fields import Parsed
from recsys.data.encode.interactions import mapped
from recsys.data.encode.vocabulary import read_table
from recsys.data.schema import Field

_PIECE_ROWS = 2**20


def pieces(rows: int) -> Iterator[slice]:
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
    file = scratch / uuid4().hex
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        for table in tables:
            writer.write_table(table)
    return read_table(file, verified=True)


class Spool:
    """Chunks of parsed rows, so that files are parsed only once."""

    def __init__(self, fields: Sequence[Field], scratch: Path) -> None:
        self._fields, self._scratch = fields, scratch
        self._files: list[tuple[Path, list[Field]]] = []

    def __len__(self) -> int:
        return len(self._files)

    def append(self, parsed: Parsed) -> None:
        """Keeps those of the spool's fields that the chunk has."""
        fields = [field for field in self._fields if field in parsed]
        names = [str(place) for place in range(len(fields))]
        batch = pa.record_batch([parsed[field] for field in fields], names=names)
        file = self._scratch / uuid4().hex
        with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        self._files.append((file, fields))

    def chunks(self) -> Iterator[tuple[Parsed, slice]]:
        """Each with the place of its rows among all."""
        start = 0
        for file, fields in self._files:
            with pa.OSFile(str(file)) as stream:
                batch = pa.ipc.open_stream(stream).read_next_batch()
            yield dict(zip(fields, batch.columns, strict=True)), slice(start, start + len(batch))
            start += len(batch)
