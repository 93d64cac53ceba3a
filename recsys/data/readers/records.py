"""Splitting delimited text into cells, one record at a time.

Arrow reads regular text much faster. This is for what Arrow would refuse or misread, and for
naming the line of a bad cell.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_UNFINISHED = re.compile(rf' *"{_INSIDE_QUOTES}\Z')


class Record(NamedTuple):
    """One row of delimited text, split into cells."""

    line: int
    cells: list[str]
    start: int
    open_quote: bool = False
    """The cell after `cells` opens a quote that isn't closed properly."""
    unfinished: bool = False
    """A quoted cell runs on past the end of the text."""

    @property
    def is_empty(self) -> bool:
        return not (self.open_quote or self.unfinished or any(map(str.strip, self.cells)))


def records(text: str, delimiter: str, line: int = 1, more: bool = False) -> Iterator[Record]:
    """The records that hold something. `text` ends in LF; `more` says that the file goes on."""
    return (record for record in all_records(text, delimiter, line, more) if not record.is_empty)


def all_records(text: str, delimiter: str, line: int, more: bool) -> Iterator[Record]:
    """Split delimited text into records. `more` says that the text goes on."""
    padding = "" if delimiter == " " else " *"
    ends = rf"(?={re.escape(delimiter)}|\n)"
    cell = re.compile(rf'{padding}"({_INSIDE_QUOTES})"{padding}{ends}|(.*?){ends}')
    # Files with these delimiters are mostly written with no quoting at all.
    lenient = delimiter in ("\t", "::")
    start = 0
    while start < len(text):
        end = text.index("\n", start)
        if text.find('"', start, end) < 0:
            yield Record(line, text[start:end].split(delimiter), start)
            start, line = end + 1, line + 1
            continue
        cells: list[str] = []
        position, open_quote = start, False
        while match := cell.match(text, position):
            quoted, plain = match.groups()
            if quoted is None and plain.lstrip(" ").startswith('"'):
                if more and _UNFINISHED.match(text, position):
                    yield Record(line, cells, start, unfinished=True)
                    return
                if open_quote := plain.count('"') % 2 == 1 and not lenient:
                    break
            cells.append(plain if quoted is None else quoted.replace('""', '"'))
            position = match.end()
            if text[position] == "\n":
                break
            position += len(delimiter)
        yield Record(line, cells, start, open_quote)
        end = text.index("\n", position)
        start, line = end + 1, line + text.count("\n", start, end + 1)


def is_regular(block: bytes, delimiter: bytes) -> bool:
    """Whether Arrow would split `block` as `records` does, given a delimiter of one byte."""
    mark = re.escape(delimiter)
    blank = rb'[%b \t"]+\n' % mark
    if re.match(blank, block) or re.search(rb"\n" + blank, block):
        return False
    if b'"' not in block:
        return True
    quoted_cell = rb'(?<![^%b\n])"%b"(?=[%b\n])' % (mark, _INSIDE_QUOTES.encode(), mark)
    inner_quote = rb'(?<=[^%b\n ])"' % mark
    return re.fullmatch(rb'(?:[^"]++|%b|%b)*+' % (quoted_cell, inner_quote), block) is not None
