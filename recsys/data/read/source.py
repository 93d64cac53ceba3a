"""Files of any format, or a data frame, as one stream of chunks."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS, Chunk, Malformed, Notation, find_column
from recsys.data.read.delimited import DelimitedReader
from recsys.data.read.files import Listing
from recsys.data.read.json_lines import JsonLinesReader
from recsys.data.read.lines import TextFile
from recsys.data.read.structured import LIBFM_LINE, FrameReader, LibfmReader, ParquetReader
from recsys.data.settings import Reading
from recsys.errors import UserError, suggest

Reader = DelimitedReader | ParquetReader | FrameReader | JsonLinesReader | LibfmReader
# Taken for JSON Lines, such a file gets a message about its comment or Markdown fence.
_JSON_BELOW_A_NOTE = re.compile(r'(?:(?:# |//|```).*\n+)+\{ *"[^\t\n]*\}\n')


class Source:
    """The first file names the columns; the others may hold them in any order."""

    def __init__(self, readers: dict[Path, Reader], reading: Reading) -> None:
        self._readers = readers
        self.reading = reading
        self.path, self.first = next(iter(readers.items()))
        self.names = self.first.names
        self.description = self.first.description
        self.has_delimited_text = any(isinstance(r, DelimitedReader) for r in readers.values())
        self.spellings: dict[str, str] = {}
        """Decimal marks and date orders that cells have shown, by column."""
        self.index_columns: set[str] = set()
        """The columns that the files mark as a mere numbering of their rows."""
        self.warnings: list[str] = []
        """What the last pass over the rows has to tell the user."""

    @classmethod
    def of_files(
        cls,
        listing: Listing,
        reading: Reading,
        known: Collection[str] = (),
        optional: Collection[str] = (),
    ) -> "Source":
        """`known` columns help to find headers. A file with none may lack the `optional` ones."""
        readers: dict[Path, Reader] = {}
        for path in listing.files:
            if reader := _open(path, reading, known, optional):
                known = known if readers else (*known, *reader.names)
                readers[path] = reader
        if not readers:
            raise UserError(f"{listing.files[0]} is empty.")
        return cls(readers, reading)

    @classmethod
    def of_frame(cls, frame: Any, reading: Reading) -> "Source":
        return cls({Path("The data frame"): FrameReader(frame)}, reading)

    def all_names(self) -> dict[str, Path]:
        """Every column of any file, with the first file that has it."""
        names = dict.fromkeys(self.names, self.path)
        for path, reader in self._readers.items():
            names |= {name: path for name in reader.names if not find_column(name, list(names))}
        return names

    def chunks(
        self,
        names: Sequence[str],
        malformed: Malformed,
        advance: Callable[[float], None] = lambda share: None,
        optional: Collection[str] = (),
    ) -> Iterator[Chunk]:
        """The columns `names`, under those names. `advance` hears the share read so far.

        Those that are `optional` are null in a file that lacks them.
        """
        matched = {
            path: _match(names, optional, path, reader) for path, reader in self._readers.items()
        }
        for done, (path, reader) in enumerate(self._readers.items()):
            hint = reader.layout.decimal_hint if isinstance(reader, DelimitedReader) else None
            notation = Notation(self.reading, hint, elsewhere=self.spellings)
            rows = 0
            for chunk in reader.chunks(list(dict.fromkeys(filter(None, matched[path]))), malformed):
                columns = [chunk.table[it] if it else pa.nulls(len(chunk)) for it in matched[path]]
                table = pa.table(columns, names=list(names))
                chunk = replace(chunk, table=table, notation=notation)
                rows += len(chunk)
                advance((done + _share_read(reader, rows)) / len(self._readers))
                for start in range(0, len(chunk), CHUNK_ROWS):
                    yield chunk.slice(start, CHUNK_ROWS)


def _share_read(reader: Reader, rows: int) -> float:
    if isinstance(reader, FrameReader):
        return 1.0
    if isinstance(reader, ParquetReader):
        return rows / max(reader.rows, 1)
    return reader.file.bytes_read / reader.file.path.stat().st_size


def _match(
    names: Sequence[str], optional: Collection[str], path: Path, reader: Reader
) -> list[str | None]:
    matched = []
    for name in names:
        found = find_column(name, reader.names)
        if found is None and name not in optional:
            raise UserError(f"{path} has no column {name!r}. {suggest(name, reader.names)}")
        matched.append(found)
    return matched


def _open(
    path: Path, reading: Reading, known: Collection[str], optional: Collection[str]
) -> Reader | None:
    """A reader chosen by content, since names mislead; None for an empty file."""
    try:
        with path.open("rb") as stream:
            if stream.read(4) == b"PAR1":
                return ParquetReader(path)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None
    file = TextFile(path, reading.encoding)
    head = file.head()
    start = head.lstrip()
    if not start:
        return None
    if reading.delimiter is None:
        if start.startswith("{") and start[1:].lstrip().startswith(('"', "}")):
            return JsonLinesReader(file)
        if _JSON_BELOW_A_NOTE.match(start):
            return JsonLinesReader(file)
        if start.startswith("[") and start[1:].lstrip().startswith("{"):
            raise UserError(f"{path} is a JSON array. Save it as JSON Lines: one object a line.")
        lines = [line for line in start.split("\n", 20)[:20] if line and line[0] != "#"]
        libfm = [match for line in lines if (match := LIBFM_LINE.fullmatch(line))]
        if len(libfm) >= len(lines) / 2 and any(match[2] for match in libfm):
            return LibfmReader(file)
    return DelimitedReader(file, head, reading, known, optional)
