"""A data frame to train on becomes a Parquet file in the cache, and each run keeps a copy."""

import io
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from recsys.data.cache import build_once, cache_dir
from recsys.data.cells.chunk import Malformed
from recsys.data.readers.reader import ReadWarnings
from recsys.data.readers.source import Source
from recsys.data.settings import Reading
from recsys.errors import UserError
from recsys.storage import atomic_write, checksum_of_file, resolve_path, writing
from recsys.storage.moving import download

FRAMES, FRAME_FILE = "frames", "frame.parquet"


def stored_frame(frame: Any) -> Path:
    """Equal frames give one path."""
    if isinstance(frame, str | Path):
        raise UserError(f"data= takes a data frame. For a file, set data=file data.path={frame}")
    if type(frame).__name__ == "LazyFrame":
        raise UserError("data= takes a data frame, and this one is lazy. Call its collect() first.")
    source = Source.of_frame(frame, Reading())
    (chunk,) = source.first.chunks(source.names, Malformed(), ReadWarnings())
    if not len(chunk):
        raise UserError("The data frame has no rows.")
    with tempfile.TemporaryDirectory(prefix="recsys-") as folder, writing(cache_dir()):
        _write(chunk.table, file := Path(folder, FRAME_FILE))

        def fill(entry: Path) -> None:
            shutil.move(file, entry)

        return build_once(cache_dir() / FRAMES / checksum_of_file(file), fill) / FRAME_FILE


def keep_frame(path: str, run: Path) -> Path | None:
    """If `path` is a stored frame: the run's own copy, which is made if need be."""
    if (own := _place_in(run, path)) and (source := resolve_path(path)).is_file():
        if not own.is_file() or own.stat().st_size != source.stat().st_size:
            with atomic_write(own) as draft, writing(own):
                download({source: draft})
        return own
    return None


def kept_frame(path: str, run: Path) -> Path | None:
    """If `path` is a stored frame and the run has a copy: that, wherever the run lies now."""
    return own if (own := _place_in(run, path)) and own.is_file() else None


def _place_in(run: Path, path: str) -> Path | None:
    found = re.search(rf"/({FRAMES}/[0-9a-f]{{16}}/{FRAME_FILE})$", path)
    return run.resolve() / found[1] if found else None


def _write(table: pa.Table, file: Path) -> None:
    """With pandas' note of the categories, without which those of numbers would be numbers."""
    names = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    columns = [{"name": name, "pandas_type": "categorical"} for name in names]
    note = {"pandas": json.dumps({"columns": columns, "index_columns": []})}
    try:
        parquet.write_table(table.replace_schema_metadata(note), file)
    except pa.ArrowNotImplementedError:
        for name in table.column_names:
            try:
                parquet.write_table(table.select([name]), io.BytesIO())
            except pa.ArrowNotImplementedError:
                problem = f"holds {table[name].type}, which Parquet can't store"
                way = "Drop it, or make text of it, as with astype(str)."
                raise UserError(f"The data frame's column {name!r} {problem}. {way}") from None
        raise
