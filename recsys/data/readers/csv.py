"""The reader of CSV, TSV and their kin."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from recsys.data.cells.chunk import MAX_LINE_BYTES, Chunk, Malformed
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import Remarks, TextReader
from recsys.data.readers.records import Record, all_records, is_regular, records
from recsys.data.readers.sniff import detect_layout
from recsys.data.readers.stretch import Stretch
from recsys.data.readers.totals import TAIL_BYTES, size_of_total
from recsys.data.settings import Reading

_STAND_IN = b"\x1f"
_CACHED_BYTES = 2**20


@dataclass
class _EmptyRows:
    """Tells of the rows that are passed over for holding nothing, since later rows move up."""

    path: Path
    remarks: Remarks
    one_column: bool
    """Only then can a blank line be a row."""
    keep: bool
    """They are rows instead."""
    kept: list[int] = field(default_factory=list)
    """The lines of those that no chunk has yet."""
    blank: range = range(0)

    def add(self, line: int, has_cells: bool) -> None:
        if has_cells:
            self.row_follows()
            self._tell(line)
        elif self.one_column:
            self.blank = range(self.blank.start or line, line + 1)

    def row_follows(self) -> None:
        """So the blank lines before it don't just end the file."""
        if self.blank:
            for line in self.blank:
                self._tell(line)
            self.blank = range(0)

    def _tell(self, line: int) -> None:
        if self.keep:
            return self.kept.append(line)
        sentence = f"{self.path}, line {line} holds only empty cells and was passed over."
        self.remarks.add("empty rows", sentence)


class DelimitedReader(TextReader):
    """Reads a file whose cells are split by a delimiter."""

    def __init__(
        self,
        file: TextFile,
        head: str,
        reading: Reading,
        known: Collection[str],
        optional: Collection[str],
    ) -> None:
        super().__init__(file)
        self.layout = detect_layout(file.path, head, reading, known, optional)
        self.names = self.layout.names
        self.decimal_hint, self.date_orders = self.layout.decimal_hint, self.layout.date_orders
        header = self.layout.header
        self._header_line = (
            head[header.start :].partition("\n")[0].encode() + b"\n" if header else None
        )
        titles = self.layout.title_rows
        self.description = (
            f"text split by {self.layout.delimiter!r}, "
            f"{'a' if self.layout.has_header else 'no'} header"
            + (f", {titles} title row{'s' * (titles > 1)} skipped" if titles else "")
        )

    def index_columns(self) -> list[str]:
        return [*self.names[: self.layout.index_width], *super().index_columns()]

    def interpretation(self) -> str:
        return repr(self.layout)

    def stretches(self, size: int) -> list[Stretch]:
        if len(self.names) == 1:  # A blank line then counts by what follows it.
            return []
        delimiter, rest = self.layout.delimiter, b""

        def ends_a_row(line: int, block: bytes) -> bool:
            """Not inside a quoted cell, as `chunks` will see it."""
            nonlocal rest
            block, more, rest = rest + self._below_header(line, block), len(rest), b""
            mark = delimiter.encode()
            if b'"' in block and not (len(mark) == 1 and is_regular(block, mark)):
                text = block.decode()
                (last,) = deque(all_records(text, delimiter, 1, more <= MAX_LINE_BYTES), 1)
                rest = text[last.start :].encode() if last.unfinished else b""
            return bool(block) and not rest

        found = self.file.stretches(size, ends_a_row)
        return [
            it._replace(rows=it.rows - max(0, self.layout.first_line - it.first)) for it in found
        ]

    def _below_header(self, line: int, block: bytes) -> bytes:
        above = self.layout.first_line - line
        return b"".join(block.split(b"\n", above)[above:]) if above > 0 else block

    def chunks(self, names: list[str], malformed: Malformed, remarks: Remarks) -> Iterator[Chunk]:
        if self.layout.doubt and not (self.file.stretch and self.file.stretch.start):
            remarks.add("files with a short header", self.layout.doubt)
        empty = _EmptyRows(self.file.path, remarks, len(self.names) == 1, malformed.keeps_empty)
        rest, rest_line, tail = b"", 0, b""
        for line, block in self.file.blocks():
            block, line = self._below_header(line, block), max(line, self.layout.first_line)
            if rest:
                block, line = rest + block, rest_line
            if not block:
                continue
            tail = (tail + block[-TAIL_BYTES:])[-TAIL_BYTES:]
            if 0 < (size := size_of_total(tail, self.layout)) <= len(block):
                block = block[:-size]
                malformed.report(partial(self._total_complaint, line + block.count(b"\n")))
            table = self._read_regular(block, names) if block and not empty.blank else None
            if table is not None:
                rest = b""
                yield Chunk(table, partial(self._locate, block, line))
            else:
                more = len(rest) <= MAX_LINE_BYTES
                chunk, rest, rest_line = self._read_irregular(
                    block, line, names, malformed, empty, more
                )
                yield chunk
        if rest:
            yield self._read_irregular(rest, rest_line, names, malformed, empty, more=False)[0]

    def _read_regular(self, block: bytes, names: list[str]) -> pa.Table | None:
        # Files joined end to end repeat their header.
        if self._header_line and self._header_line in block:
            return None
        if len(self.names) == 1 and b"\n\n" in b"\n" + block:
            return None
        delimiter = self.layout.delimiter.encode()
        if len(delimiter) > 1:
            if b'"' in block or _STAND_IN in block:
                return None
            block, delimiter = block.replace(delimiter, _STAND_IN), _STAND_IN
        if not is_regular(block, delimiter):
            return None
        parsing = csv.ParseOptions(delimiter=delimiter.decode(), newlines_in_values=b'"' in block)
        converting = csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=names,
            check_utf8=False,
            null_values=[""],
            strings_can_be_null=True,
        )
        # Arrow is over twice as fast on what fits the CPU's cache, but a row must fit too.
        whole = len(block) + 1
        for size in dict.fromkeys([min(max(_CACHED_BYTES, 2**12 * len(names)), whole), whole]):
            reading = csv.ReadOptions(column_names=self.names, block_size=size, use_threads=False)
            with suppress(pa.ArrowInvalid):
                table = csv.read_csv(pa.BufferReader(block), reading, parsing, converting)
                return table.combine_chunks()
        return None

    def _read_irregular(
        self,
        block: bytes,
        line: int,
        names: list[str],
        malformed: Malformed,
        empty: _EmptyRows,
        more: bool,
    ) -> tuple[Chunk, bytes, int]:
        """The block's rows, and the text and line of a last record that runs on."""
        text = block.decode()
        rest, rest_line = b"", 0
        rows: list[list[str]] = []
        lines = []
        for record in all_records(text, self.layout.delimiter, line, more):
            if record.is_empty:
                shown = text[record.start : text.index("\n", record.start)]
                has_cells = '"' in shown or (len(record.cells) > 1 and bool(shown.strip(" ")))
                empty.add(record.line, has_cells)
            else:
                empty.row_follows()
            while empty.kept:
                rows.append([])
                lines.append(empty.kept.pop(0))
            if record.is_empty:
                continue
            if record.unfinished:
                rest, rest_line = text[record.start :].encode(), record.line
            elif self._is_header(record):
                continue
            elif self._fits(record):
                rows.append(record.cells)
                lines.append(record.line)
            else:
                malformed.report(partial(self._complaint, record))
        columns, places = {}, {name: i for i, name in enumerate(self.names)}
        for name in names:
            i = places[name]
            cells = [(row[i] or None) if i < len(row) else None for row in rows]
            columns[name] = pa.array(cells, pa.string())
        chunk = Chunk(pa.table(columns), lambda row: f"{self.file.path}, line {lines[row]}")
        return chunk, rest, rest_line

    def _is_header(self, record: Record) -> bool:
        header = self.layout.header
        if header is None or record.cells[1:] != header.cells[1:]:
            return False
        return "".join(record.cells[:1]).lstrip("\ufeff") == header.cells[0]

    def _fits(self, record: Record) -> bool:
        """A delimiter at the end of the row, or of the header alone, is no fault."""
        extra = len(record.cells) - len(self.names)
        if record.open_quote:
            return False
        if extra == 1:
            return not record.cells[-1].strip()
        if extra == -1:
            return self.layout.has_header and self.names[-1] == f"column{len(self.names)}"
        return extra == 0

    def _complaint(self, record: Record) -> str:
        count, width = len(record.cells), len(self.names)
        if count == 1 and record.cells[0].startswith(("```", "~~~")):
            return f"{self.file.path}, line {record.line}: a Markdown fence. Remove this line."
        where = f"{self.file.path}, line {record.line}, column "
        where += repr(self.names[count]) if count < width else str(width + 1)
        if record.open_quote:
            return f"{where}: a quote opens here and isn't closed at the end of a cell."
        advice = f" Quote cells that hold {self.layout.delimiter!r}." if count > width else ""
        return f"{where}: the row has {count} cell{'s' * (count > 1)}, not {width}.{advice}"

    def _total_complaint(self, line: int) -> str:
        problem = "holds the totals of the rows above it. Remove it, and any subtotals."
        return f"{self.file.path}, line {line} {problem}"

    def _locate(self, block: bytes, line: int, row: int) -> str:
        found = records(block.decode(), self.layout.delimiter, line)
        return f"{self.file.path}, line {next(islice(found, row, None)).line}"
