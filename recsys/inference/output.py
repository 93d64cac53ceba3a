"""Files that rank 0 writes, and that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from recsys import comm
from recsys.errors import UserError

T = TypeVar("T")


def on_writer(path: Path, work: Callable[..., T], *args: Any) -> T:
    """Run `work` on rank 0; a failure to write is one message on all ranks, which must all call."""

    def guarded() -> T:
        try:
            return work(*args)
        except OSError as error:
            raise UserError(f"Can't write {path}: {error.strerror or error}.") from None

    return comm.on_rank_zero(guarded)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path to write a file or folder to, which becomes `path` on success. All ranks must call."""
    path = path.resolve()

    def begin() -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f".{path.name[:100]}.", dir=path.parent))

    scratch = on_writer(path, begin)
    try:
        yield scratch / path.name
        on_writer(path, os.replace, scratch / path.name, path)
    finally:
        if comm.rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise UserError(f"--output {path}: must name a file that ends in .csv or .parquet.")


@contextmanager
def table_writer(path: Path) -> Iterator[Callable[[Callable[[], pa.Table]], None]]:
    """Yields `write(make)`, which appends rank 0's `make()` to a CSV or Parquet file.

    All ranks must call both, and `write` at least once.
    """
    writer: Any = None
    schema: Any = None

    def append(make: Callable[[], pa.Table]) -> None:
        nonlocal writer, schema
        table = make()
        if writer is None:
            writer, schema = _open(partial_path, table.schema), table.schema
        try:
            writer.write_table(table.cast(schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(f"Can't write a kept column to {path}: {error}") from None

    with staged(path) as partial_path:
        try:
            yield lambda make: on_writer(path, append, make)
            on_writer(path, lambda: writer.close())
        finally:
            if writer is not None:
                with suppress(OSError, pa.ArrowInvalid):
                    writer.close()


def _open(path: Path, schema: pa.Schema) -> Any:
    if path.suffix.lower() == ".parquet":
        return pyarrow.parquet.ParquetWriter(path, schema)
    for field in schema:
        if pa.types.is_nested(field.type):
            raise UserError(f"CSV can't hold the lists in column {field.name!r}. Write .parquet.")
    return pyarrow.csv.CSVWriter(path, schema)
