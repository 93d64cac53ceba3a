"""One way of reading one column."""

from typing import Literal, NamedTuple

from recsys.data.declarations import Label

FieldKind = Literal["id", "list", "text", "weights", "number", "vector", "time", "times", "label"]
LIST_FIELDS = ("list", "text", "weights", "vector", "times")
"""The kinds of field that are parsed as lists."""


class Field(NamedTuple):
    """One way of reading one column."""

    kind: FieldKind
    column: str
    separator: str = ""
    label: Label | None = None
    weighs: str = ""
    """For weights and times: the column of their ids."""
    spelled_as: str = ""
    """Another column, whose format its ids or times follow."""
    width: int = 0
    """Of a vector."""
