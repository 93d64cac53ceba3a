"""A data frame to train on becomes a Parquet file in the cache, which a run can read again."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from pyarrow import parquet

from recsys.data.cache import build_once, cache_dir
from recsys.data.cells.chunk import Malformed
from recsys.data.read.reader import Remarks
from recsys.data.read.source import Source
from recsys.data.settings import Reading
from recsys.errors import UserError
from recsys.storage import checksum_of_file, writing

FRAMES, FRAME_FILE = "frames", "frame.parquet"


def stored_frame(frame: Any) -> Path:
    """Equal frames give one path."""
    if isinstance(frame, str | Path):
        raise UserError(f"data= takes a data frame. For a file, set data=file data.path={frame}")
    source = Source.of_frame(frame, Reading())
    (chunk,) = source.first.chunks(source.names, Malformed(), Remarks())
    if not len(chunk):
        raise UserError("The data frame has no rows.")
    with tempfile.TemporaryDirectory(prefix="recsys-") as folder, writing(cache_dir()):
        parquet.write_table(chunk.table, file := Path(folder, FRAME_FILE))

        def fill(entry: Path) -> None:
            shutil.move(file, entry)

        return build_once(cache_dir() / FRAMES / checksum_of_file(file), fill) / FRAME_FILE
