"""The reader of CSV, TSV and their kin."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from recsys.data.cells.chunk import MAX_LINE_BYTES, Chunk, Malformed
from recsys.data.readers.file_range import FileRange
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import ReadWarnings, TextReader
from recsys.data.readers.records import Record, all_records, is_regular, records
from recsys.data.readers.sniff import detect_layout
from recsys.data.readers.totals import TAIL_BYTES, size_of_total
from recsys.data.settings import Reading

_STAND_IN = b"\x1f"
_CACHED_BYTES = 2**20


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
            f"{'a' if header else 'no'} header"
            + (f", {titles} title row{'s' * (titles > 1)} skipped" if titles else "")
        )

    def index_columns(self) -> list[str]:
        return [*self.names[: self.layout.index_width], *super().index_columns()]

    def interpretation(self) -> str:
        return repr(self.layout)

    def stretches(self, size: int) -> list[FileRange]:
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

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        if self.layout.warning and not (self.file.stretch and self.file.stretch.start):
            remarks.add("files with a short header", self.layout.warning)
        blank: list[int] = []
        read_irregular = partial(self._read_irregular, names, malformed, remarks, blank)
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
                malformed.report(partial(self._total_error, line + block.count(b"\n")))
            table = self._read_regular(block, names) if block and not blank else None
            if table is not None:
                rest = b""
                yield Chunk(table, partial(self._locate, block, line))
            else:
                chunk, rest, rest_line = read_irregular(block, line, len(rest) <= MAX_LINE_BYTES)
                yield chunk
        if rest:
            yield read_irregular(rest, rest_line, more=False)[0]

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
        names: list[str],
        malformed: Malformed,
        remarks: ReadWarnings,
        blank: list[int],
        block: bytes,
        line: int,
        more: bool,
    ) -> tuple[Chunk, bytes, int]:
        """The block's rows, and the text and line of a last record that runs on.

        In a file of one column, `blank` lines wait there: they are empty rows if a row follows.
        """
        text = block.decode()
        rest, rest_line = b"", 0
        rows: dict[int, list[str]] = {}
        for record in all_records(text, self.layout.delimiter, line, more):
            is_empty = record.is_empty
            if is_empty and _is_blank(record, text):
                blank += [record.line] if len(self.names) == 1 else []
                continue
            for empty in [*blank, record.line] if is_empty else blank:
                if malformed.keeps_empty:
                    rows[empty] = []
                else:
                    problem = "holds only empty cells and was passed over."
                    remarks.add("empty rows", f"{self.file.path}, line {empty} {problem}")
            blank.clear()
            if record.unfinished:
                rest, rest_line = text[record.start :].encode(), record.line
            elif is_empty or self._is_header(record):
                continue
            elif self._fits(record):
                rows[record.line] = record.cells
            else:
                malformed.report(partial(self._error, record))
        columns, places = {}, {name: i for i, name in enumerate(self.names)}
        for name in names:
            i = places[name]
            cells = [(row[i] or None) if i < len(row) else None for row in rows.values()]
            columns[name] = pa.array(cells, pa.string())
        return Chunk(pa.table(columns), partial(self.locate, np.array(list(rows)))), rest, rest_line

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
            return bool(self.layout.header) and self.names[-1] == f"column{len(self.names)}"
        return extra == 0

    def _error(self, record: Record) -> str:
        count, width = len(record.cells), len(self.names)
        if count == 1 and record.cells[0].startswith(("```", "~~~")):
            return f"{self.file.path}, line {record.line}: a Markdown fence. Remove this line."
        where = f"{self.file.path}, line {record.line}, column "
        where += repr(self.names[count]) if count < width else str(width + 1)
        if record.open_quote:
            return f"{where}: a quote opens here and isn't closed at the end of a cell."
        advice = f" Quote cells that hold {self.layout.delimiter!r}." if count > width else ""
        return f"{where}: the row has {count} cell{'s' * (count > 1)}, not {width}.{advice}"

    def _total_error(self, line: int) -> str:
        problem = "holds the totals of the rows above it. Remove it, and any subtotals."
        return f"{self.file.path}, line {line} {problem}"

    def _locate(self, block: bytes, line: int, row: int) -> str:
        found = records(block.decode(), self.layout.delimiter, line)
        return f"{self.file.path}, line {next(islice(found, row, None)).line}"


def _is_blank(record: Record, text: str) -> bool:
    """Whether an empty record shows no cell, by a quote or a delimiter."""
    shown = text[record.start : text.index("\n", record.start)]
    return '"' not in shown and (len(record.cells) == 1 or not shown.strip(" "))
