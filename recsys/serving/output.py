"""Files that rank 0 writes, and that appear whole or not at all."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from recsys import distributed
from recsys.data.readers.files import find_files
from recsys.errors import UserError
from recsys.storage import AtomicWrite, writing
from recsys.storage.ownership import require_our_table, sign

T = TypeVar("T")


def on_writer(path: Path, work: Callable[..., T], *args: Any) -> T:
    """Run `work` on rank 0; a failure to write is one message on all ranks, which must all call."""

    def guarded() -> T:
        with writing(path):
            return work(*args)

    return distributed.on_rank_zero(guarded)


@contextmanager
def staged(path: Path, replacing: bool = False) -> Iterator[Path]:
    """A path for rank 0 to write to, which becomes `path` on success. All ranks must call."""
    staging = distributed.on_rank_zero(lambda: AtomicWrite.of(path.resolve()))
    try:
        yield staging.path
        distributed.on_rank_zero(lambda: staging.publish(replacing))
    finally:
        if distributed.rank() == 0:
            staging.discard()


def check_table_path(path: Path, source: str | Path | None = None) -> None:
    """Refuse an output that is no .csv or .parquet file, or is one of the inputs."""
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise UserError(f"--output {path}: must name a file that ends in .csv or .parquet.")
    if source is not None and path.exists():
        inputs, output = find_files(str(source), "file").files, path.stat()
        if any(os.path.samestat(output, it.stat()) for it in inputs):
            problem = "is the input file, or one of them. Choose a name outside the input."
            raise UserError(f"--output {path}: {problem}")


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write one or more tables as a CSV or Parquet file. All ranks must call, with as many."""
    writer: Any = None
    schema: Any = None

    def append(table: pa.Table) -> None:
        nonlocal writer, schema
        if writer is None:
            writer, schema = _open(staging, path.suffix, table.schema), table.schema
            require_our_table(path, schema)
        try:
            writer.write_table(table.cast(schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(f"Could not write a kept column to {path}: {error}") from None

    with staged(path) as staging:
        try:
            for table in tables:
                on_writer(path, append, table)
            on_writer(path, lambda: writer.close())
            on_writer(path, sign, staging)
        finally:
            if writer is not None:
                with suppress(OSError, pa.ArrowInvalid):
                    writer.close()


def _open(path: Path, suffix: str, schema: pa.Schema) -> Any:
    if suffix.lower() == ".parquet":
        return pyarrow.parquet.ParquetWriter(path, schema)
    for field in schema:
        if pa.types.is_nested(field.type):
            raise UserError(f"CSV can't hold the lists in column {field.name!r}. Write .parquet.")
    return pyarrow.csv.CSVWriter(path, schema)
