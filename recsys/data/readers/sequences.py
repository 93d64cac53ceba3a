"""Lines of a user and then items in time order, as one row for each item."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from recsys.data.arrays import ranges
from recsys.data.cells.chunk import Chunk, Malformed, fold, shorten
from recsys.data.cells.values import listed_items
from recsys.data.readers.lines import TextFile
from recsys.data.readers.reader import LINE_BLOCK_BYTES, ReadWarnings, TextReader
from recsys.data.readers.records import Record, records
from recsys.data.settings import SEQUENCE_COLUMNS, SPLITS, Reading
from recsys.errors import UserError

FIRST_POSITIONS = {part: 1 + place * 10**9 for place, part in enumerate(SPLITS)}
"""Of the file that gives a split: it continues the lines of the earlier splits."""

_SNIFFED_LINES = 300
_MOST_TITLE_ROWS = 20
_MARKS = {"\t": "tabs", "::": "'::'", "|": "bars", ";": "semicolons", ",": "commas", " ": "spaces"}
# A space ends the user where no other mark follows, or where it stands between two codes.
_AFTER_USER = re.compile(
    r'(?:"[^"]*"|\d+(?=:\d)|[^\s,;|]*\d[^\s,;|]*(?= +["\[\w]*\d)|[^\t,;|]+?(?=::|[\t,;|])|\S+)?'
    r"(?: *(::|[\t,;|:])|( ))"
)
_USER = re.compile(r"(user|customer|session|visitor|reviewer|u(?=id))(id|idx)?|id")
_DIGIT = re.compile(r"\d")


def is_table(head: str) -> bool:
    """Whether a header names `user` and `item`, and the rows aren't lists of items."""
    rows = [re.split(r"[\s,;|]+", line.replace('"', "").strip()) for line in _lines(head)]
    names = set(map(fold, rows[0])) if rows else set()
    return {"user", "item"} <= names and (len(names) > 2 or max(map(len, rows)) == 2)


def _lines(head: str) -> list[str]:
    lines = (line.strip(" ") for line in head.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES])
    return [line for line in lines if line.strip() and line[0] != "#"]


class SequencesReader(TextReader):
    """`position` counts a user's items, on over all of that user's lines."""

    def __init__(self, file: TextFile, head: str, reading: Reading) -> None:
        super().__init__(file)
        self.names = list(SEQUENCE_COLUMNS.values())
        self.first_position = FIRST_POSITIONS["train"]
        self.counts: Counter[str] = Counter()
        """Each user's items so far. The files of one pass share it."""
        self._missing = {"", *reading.missing}
        given = "\t" if reading.delimiter in ("\\t", "tab") else reading.delimiter
        self._delimiter = given or _delimiter_of(head)
        rows = list(islice(self._records(head, 1), _SNIFFED_LINES))
        self._start, self._header = _start_of(rows, reading.header)
        self._index_width = 0
        if self._header is not None:
            self._index_width = int(fold(self._header[0]) in ("", "unnamed:0"))
            self._require_items(self._header[self._index_width + 1 :])
        self._separator = None
        body = [self._ids(row) for row in rows if row.line >= self._start]
        self._separator = None if given else _separator_of([ids for ids in body if ids])
        marks = filter(None, (self._delimiter, self._separator))
        words = " and ".join(_MARKS.get(mark, repr(mark)) for mark in marks)
        self.description = f"sequences split by {words}"

    def chunks(
        self, names: list[str], malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[Chunk]:
        for first, block in self.file.blocks(LINE_BLOCK_BYTES):
            users, items, lines, starts, lengths = [], [], [], [], []
            for line, (user, *its) in self._sequences(block.decode(), first, malformed, remarks):
                # Spellings that will be one id must be counted as one.
                key = re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", user))
                users.append(user)
                items += its
                lines.append(line)
                starts.append(self.first_position + self.counts[key])
                lengths.append(len(its))
                self.counts[key] += len(its)
            if items:
                owners = np.repeat(np.arange(len(users)), lengths)
                positions = ranges(np.array(starts), np.array(lengths))
                table = pa.table([pa.array(users).take(owners), items, positions], names=self.names)
                yield Chunk(table.select(names), partial(self.locate, np.array(lines)[owners]))

    def _sequences(
        self, text: str, first: int, malformed: Malformed, remarks: ReadWarnings
    ) -> Iterator[tuple[int, list[str]]]:
        for row in self._records(text, first):
            if row.cells == self._header:
                continue
            where = f"{self.file.path}, line {row.line}"
            if row.line < self._start:
                title = shorten(self._delimiter.join(row.cells))
                advice = "If it is a user's line, set data.header=false."
                remarks.add("titles", f"{where}: {title} is taken for a title. {advice}")
            elif row.open_quote:
                malformed.report(partial("{}: a quote isn't closed.".format, where))
            elif len(ids := self._ids(row)) > 1:
                yield row.line, ids
            elif ids:
                remarks.add("lines with no item", f"{where}: user {shorten(ids[0])} has no item.")

    def _records(self, text: str, line: int) -> Iterator[Record]:
        if self._delimiter == " ":
            text = text.replace("\t", " ").replace("\u00a0", " ")
        for row in records(text, self._delimiter, line):
            cells = [cell.strip() for cell in row.cells if cell or self._delimiter != " "]
            if not (cells and re.match(r"#(?!\S*\d)", cells[0])):
                yield row._replace(cells=cells)

    def _ids(self, row: Record) -> list[str]:
        """The user, then the items. A spreadsheet fills short lines up with missing values."""
        ids = row.cells[self._index_width :]
        while len(ids) > 1 and ids[-1] in self._missing:
            ids.pop()
        if len(ids) < 2:
            return ids
        user, *items = ids
        if items[0].startswith("[") and items[-1].endswith("]"):
            items = listed_items(self._delimiter.join(items)[1:-1])
        elif self._separator:
            mark = self._separator.strip() or None
            items = [item for cell in items for item in cell.removesuffix(mark or "").split(mark)]
        return [user.removesuffix(":"), *items]

    def _require_items(self, names: list[str]) -> None:
        """Ratings and times must not pass for items."""
        if len({_DIGIT.sub("", fold(name)) for name in names} - {"", "..."}) > 1:
            raise UserError(
                f"{self.file.path} has the columns {shorten(', '.join(self._header or ()))}, but "
                "under data.format=sequences a line holds only a user and items. For a table, "
                "leave data.format out and set data.user, data.item and data.time."
            )


def _delimiter_of(head: str) -> str:
    """What follows the user on most lines."""
    found = filter(None, map(_AFTER_USER.match, _lines(head)))
    marks = Counter(match[1] or match[2] for match in found)
    return max(marks, key=marks.__getitem__, default=" ")


def _separator_of(lines: list[list[str]]) -> str | None:
    """What stands between the items, where a line holds them all in one cell."""
    if any(len(ids) > 2 for ids in lines):
        return None
    cells = [ids[1] for ids in lines if len(ids) == 2]
    # With a line for each event the users repeat, and a cell such as `Toy Story` is one item.
    if len({ids[0] for ids in lines}) < len(lines):
        pieces = (piece for cell in cells for piece in re.split(r"[\s,;|]+", cell))
        if not all(map(_DIGIT.search, pieces)):
            return None
    return next((mark for mark in _MARKS if any(mark in cell for cell in cells)), None)


def _start_of(rows: list[Record], has_header: bool | None) -> tuple[int, list[str] | None]:
    """The first line of data, and the header's cells if there is one."""
    if has_header is False or not rows:
        return 1, None
    top = [row for row in rows[:_MOST_TITLE_ROWS] if row.cells]
    for row in top:
        if _USER.fullmatch(fold(next(filter(None, row.cells), "")).rstrip(":")):
            return row.line + 1, row.cells
        if _is_coded(row):
            break
    if has_header:
        return rows[0].line + 1, rows[0].cells
    # Above lines of nothing but codes, words are no ids.
    start = next((i for i, row in enumerate(top) if _is_coded(row)), 0)
    if start and all(map(_is_coded, rows[start:])) and len(rows) > 2 * start:
        return rows[start].line, None
    return 1, None


def _is_coded(row: Record) -> bool:
    words = " ".join(row.cells).split()[:2]
    return len(words) > 0 and all(map(_DIGIT.search, words))
