"""How a column is written. It is settled before parsing, once, for training and for scoring."""

from dataclasses import dataclass
from typing import Literal

from recsys.data.settings import Reading

DateOrder = Literal["day first", "month first"]
Bare = Literal["whole", "fractions"]


@dataclass(frozen=True)
class ColumnFormat:
    """All that parsing needs to know beside the cells."""

    decimal: str | None = None
    """`point` or `comma`."""
    mixed_decimals: bool = False
    """Whether the training files' other columns have the other mark."""
    date_order: DateOrder | None = None
    time: str | None = None
    """For times that are numbers: a format of digits, `spreadsheet`, or a unit [`since 1970`]."""
    booleans: tuple[str, ...] = ()
    """For ids that are booleans: how false and true are spelt."""
    iso_times: bool = False
    """Whether the ids are ISO times."""
    digits: int = 0
    """For ids with leading zeros: their width."""
    places: int = 0
    """For ids with trailing zeros: their decimal places."""
    enclosed: bool = False
    """Whether lists may stand in braces or round brackets."""
    separators: str | None = None
    """For lists that were stored as such: the separators that no item holds."""
    padding: str | None = None
    """The id that fills lists up to one length."""
    may_be_absent: bool = False
    """Whether some JSON lines of the training log lacked the key."""
    words_are_missing: bool = False
    """Whether it is read as a number only where a cell is one."""

    # A schema stores none of these. `Chunk.format_of` adds them.
    reading: Reading = Reading()  # noqa: RUF009
    file_decimal: str | None = None
    """The decimal mark that the file's first rows suggest."""
    bare: Bare | None = None
    """Whether the text stands for typed numbers, as that of JSON's unquoted ones does."""
    stands_alone: bool = True
    """Whether the cells are whole files, which may show another decimal mark or order of dates."""

    @property
    def fixed_decimal(self) -> str | None:
        """The decimal mark that the column's type leaves, or else the one that is set."""
        is_typed = self.bare == "fractions" and self.reading.by_value
        return "point" if is_typed else self.reading.decimal

    @property
    def likely_decimal(self) -> str | None:
        """For cells such as `1.250`: the mark of training, unless the file has another."""
        return self.decimal if self.mixed_decimals else self.file_decimal or self.decimal
