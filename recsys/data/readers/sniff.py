"""Telling a delimited file's delimiter, title rows and header from its first lines."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import pyarrow as pa

from recsys.data.cells.chunk import check_names, fold
from recsys.data.cells.numbers import decimal_hint
from recsys.data.cells.times import order_shown
from recsys.data.column_format import DateOrder
from recsys.data.readers.reader import folded
from recsys.data.readers.records import Record, records
from recsys.data.settings import Reading
from recsys.errors import UserError

# Rarer ones first: where two split every line alike, the commoner is inside the cells.
_DELIMITERS = ("\t", "::", ";", ",", "|", "\x01")
_MAX_TITLE_ROWS = 50
_VALUE = re.compile(r"[-+]?[.,]?\d[\d.,:/ TZ+-]*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    """A delimited file's delimiter, column names and first line of data."""

    delimiter: str
    names: list[str]
    header: Record | None
    first_line: int
    """Where the data starts."""
    title_rows: int
    decimal_hint: str | None
    date_orders: dict[str, DateOrder]
    index_width: int
    """How many cells at the start of a row the header leaves without a name."""
    warning: str | None
    """A sentence for the user, where the cells may belong to other names."""


@dataclass(frozen=True)
class _Expected:
    """Folded names that a header may hold."""

    needed: set[str]
    given: list[str]

    def count(self, row: Record) -> int:
        """How many are in the row, or 0 where that is better explained as a coincidence."""
        if not self.needed and not self.given:
            return 0
        cells = set(map(fold, row.cells))
        found = len(cells.intersection([*self.needed, *self.given]))
        convincing = found > len(cells) / 2 or (found > 1 and self.needed and self.needed <= cells)
        return found if convincing or not self.given else 0

    def renames(self, header: Record) -> bool:
        """Whether the given names replace the header's, position by position."""
        cells = list(map(fold, header.cells))
        moved = any(c in self.given and self.given[i : i + 1] != [c] for i, c in enumerate(cells))
        fits = len(cells) == len(self.given) or not self.count(header)
        return bool(self.given) and fits and not moved


def detect_layout(
    path: Path, head: str, reading: Reading, known: Collection[str], optional: Collection[str]
) -> Layout:
    """`known` columns help to find the header. A file with none may lack the `optional` ones."""
    expected = _Expected(set(map(folded, known)) - {""}, list(map(fold, reading.columns)))
    delimiter, rows = _split(head, reading, expected)
    if not rows:
        raise UserError(f"{path} holds no rows.")
    start = _find_start(rows, expected)
    first, body = rows[start], rows[start + 1 :]
    has_header = reading.header
    if has_header is None:
        has_header = bool(expected.count(first)) or _looks_like_header(first, body, reading)
    if not has_header:
        # With no header to mark the start, only a line of one cell is surely a title.
        start = next((i for i, row in enumerate(rows[:start]) if len(row.cells) > 1), start)
        body = rows[start:]
    width = len(first.cells) if has_header else _usual_width(body)
    if has_header and not expected.renames(first):
        names = first.cells
    elif reading.columns:
        names = _given_names(path, reading.columns, optional, width, body)
    else:
        names = [""] * width
    index_width, warning = 0, None
    if has_header and _has_row_names(head, first, body):
        names, width = ["", *names], width + 1
        if [row.cells[0] for row in body[:3]] not in (list("012"), list("123")):
            warning = f"{path} has one name fewer in its header than cells in a row"
            # R quotes them. Otherwise a name may have been lost, and every cell would move.
            if head[body[0].start] != '"':
                raise UserError(f"{warning}. Add the missing name: at the start, for row names.")
            warning += (
                ", so the first cell is taken for a row name. If it isn't one, complete the header."
            )
    if has_header and any(map(str.strip, names)):
        index_width = next(i for i, name in enumerate(names) if name.strip())
    after_header = first.line + 1 + sum(cell.count("\n") for cell in first.cells)
    columns = list(zip(*(row.cells for row in body if len(row.cells) == width), strict=True))
    names = check_names(names, path)
    orders = {name: _date_order(cells) for name, cells in zip(names, columns, strict=False)}
    return Layout(
        delimiter,
        names,
        first if has_header else None,
        first_line=after_header if has_header else rows[start].line if start else 1,
        title_rows=start,
        decimal_hint=decimal_hint(columns),
        date_orders={name: order for name, order in orders.items() if order},
        index_width=index_width,
        warning=warning,
    )


def _date_order(cells: Sequence[str]) -> DateOrder | None:
    if not re.match(r"\s*\d\d?[-/]\d\d?[-/]\d", next(filter(None, cells), "")):
        return None
    return order_shown(pa.array(map(str.strip, cells), pa.string()))


def _has_row_names(head: str, header: Record, body: list[Record]) -> bool:
    """R starts each row with a name that the header lacks: a number, or quoted text.

    Rows with a stray delimiter must not pass for that, since every cell would move.
    """
    longer = [row for row in body if len(row.cells) == len(header.cells) + 1]
    if len(longer) <= 0.9 * len(body) or not any(row.cells[-1].strip() for row in longer):
        return False
    names = [row.cells[0] for row in longer]
    distinct = len(set(names)) == len(names)
    if not all(re.fullmatch("[0-9]{1,18}", name) for name in names):
        return distinct and all(head[row.start] == '"' for row in (header, *longer))
    # Frames that were joined end to end count their rows anew.
    counting = sum(int(b) == int(a) + 1 for a, b in pairwise(names)) > len(names) / 2
    return counting or (distinct and (len(names) > 1 or int(names[0]) < 2))


def _split(head: str, reading: Reading, expected: _Expected) -> tuple[str, list[Record]]:
    def rows_with(delimiter: str) -> list[Record]:
        found = islice(records(head, delimiter, more=True), 300)
        return [row for row in found if not row.unfinished]

    def score(delimiter: str) -> tuple[float, ...]:
        """Expected names found, evenness, and then what breaks ties."""
        rows = splits[delimiter]
        width = _usual_width(rows)
        named = max((expected.count(row) for row in rows[:_MAX_TITLE_ROWS]), default=0)
        if width == 1:
            return named, 0
        start = _find_start(rows, expected)
        even = sum(len(row.cells) == width for row in rows[start:]) / len(rows[start:])
        # Pipes mostly separate the ids of a list, and commas may be decimal marks.
        rank = {",": 1, ";": 1, "|": 0}.get(delimiter, 2)
        return named, round(even, 1), rank, _values(rows[-1]), -start

    if reading.delimiter is not None:
        delimiter = "\t" if reading.delimiter in ("\\t", "tab") else reading.delimiter
        return delimiter, rows_with(delimiter)
    candidates = dict.fromkeys([*(mark for mark in _DELIMITERS if mark in head), ","])
    if len(candidates) == 1 and " " not in head:
        return ",", rows_with(",")
    splits = {mark: rows_with(mark) for mark in (*candidates, " ")}
    scores = {mark: score(mark) for mark in splits}
    best = max(candidates, key=scores.__getitem__)
    if scores[" "][0] > scores[best][0] + 1 or (scores[best] == (0, 0) and scores[" "][1] == 1):
        best = " "
    return best, splits[best]


def _usual_width(rows: list[Record]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _values(row: Record) -> int:
    return sum(map(bool, map(_VALUE.fullmatch, map(str.strip, row.cells))))


def _filled(row: Record) -> int:
    return sum(map(bool, map(str.strip, row.cells)))


def _find_start(rows: list[Record], expected: _Expected) -> int:
    """The first row that isn't a title: titles and notes fill few of a table's cells."""
    width = _usual_width(rows)
    filled = list(map(_filled, rows))
    usual = sorted(filled)[len(rows) // 2]
    top = rows[:_MAX_TITLE_ROWS]
    full = [i for i, row in enumerate(top) if len(row.cells) >= width - 1 and filled[i] > usual / 2]
    # A title may hold a year, but no header comes after much data, whatever a cell happens to say.
    named, data_rows = [0] * len(top), 0
    for i, row in enumerate(top):
        if data_rows > 3:
            break
        if not data_rows or not _values(row):
            named[i] = expected.count(row)
        data_rows += i in full and _values(row) > 0
    if max(named):
        return max(range(len(top)), key=lambda i: (named[i], filled[i], -i))
    return full[0] if full else 0


def _looks_like_header(first: Record, body: list[Record], reading: Reading) -> bool:
    cells = [cell.strip() for cell in first.cells]
    body = [row for row in body if row.cells[1:] != first.cells[1:]] or body
    votes = []
    for i, cell in enumerate(cells):
        below = [row.cells[i].strip() for row in body if i < len(row.cells)]
        below = [value for value in below if value and value not in reading.missing]
        if not cell or cell in reading.missing or not below:
            continue
        if sum(bool(_VALUE.fullmatch(value)) for value in below) > 0.9 * len(below):
            votes.append(not _VALUE.fullmatch(cell))
        elif cell in below:
            votes.append(False)
    if reading.columns:
        # The user expects no header, so one odd cell must not cost them a row.
        return len(votes) > 1 and all(votes)
    if votes:
        return sum(votes) > len(votes) / 2
    return not any(_VALUE.fullmatch(cell) for cell in cells)


def _given_names(
    path: Path, columns: tuple[str, ...], optional: Collection[str], width: int, body: list[Record]
) -> list[str]:
    needed = [name for name in columns if name not in optional]
    trailing = width == len(columns) + 1 and not any(
        row.cells[-1].strip() for row in body if row.cells
    )
    if width == len(columns) or trailing:
        return list(columns)
    if width == len(needed):
        return needed
    raise UserError(
        f"{path} has {width} cells in a row, but {len(columns)} column names are given for it: "
        f"{', '.join(columns[:50])}."
    )
