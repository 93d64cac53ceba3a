"""A part of one file that can be read without the rest."""

from typing import NamedTuple


class FileRange(NamedTuple):
    """A range of a file, with the line or row at which it starts."""

    start: int
    """In bytes of a text file, or in row groups."""
    stop: int
    first: int
    """The line, counted from 1, or the row, counted from 0, at `start`."""
    rows: int
    """Of a text file, if each line is one."""
    encoding: str | None = None
    """That of the whole file, where it isn't plain ASCII."""
